#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/detail/memory/member.h"
#include "bigtorch/detail/memory/promote.h"

namespace bigtorch::detail {

/// A model on its way into a pool. No other joins that pool meanwhile, and those in it keep
/// running.
class Newcomer {
 public:
  Newcomer(std::shared_ptr<Pool> pool, const ModuleTree& tree, Residency& plan)
      : member_(std::make_shared<Member>(std::move(pool))),
        change_(*member_->pool),
        tree_(tree),
        plan_(plan),
        streamed_(tree.size()) {}

  [[nodiscard]] const std::shared_ptr<Member>& member() const { return member_; }
  [[nodiscard]] const Pool::Change& change() const { return change_; }

  /// Null for a weight that is not streamed.
  [[nodiscard]] StreamedWeight* streamed(int owner) const { return streamed_[owner]; }

  /// `stored` is by node. Throws BudgetError if the pool has no room for what cannot leave.
  void join(const std::vector<StoredPtr>& stored, std::string name) {
    Pool& pool = *member_->pool;
    ModelTally& tally = *member_->tally;
    tally.name = std::move(name);
    tally.ledger = pool.ledger();
    tally.shares_ledger = pool.is_shared();
    StreamedModel& model = member_->model;
    for (const WeightCost& cost : plan_.streamed) {
      const std::string& weight = tree_[cost.node].name;
      const std::int64_t bytes = stored[cost.node]->bytes();
      model.weights.push_back({weight, with_short_rows(*stored[cost.node]), bytes, cost,
                               cost.device.device(), cost.follows_use,
                               cost.is_movable && cost.device.is_accelerator(), &model,
                               &tally.weights.emplace_back(weight)});
      model.bytes += tree_[cost.node].bytes();
      streamed_[cost.node] = &model.weights.back();
    }
    pool.join(change_, {&model, plan_.demands, member_->tally});
  }

  /// Finds room for the movable weights that start resident, and asks for them to be read.
  void add_requests(std::vector<ReadRequest>& requests) {
    if (member_->pool->is_shared()) place_in_free_room();
    const bool all_fit = std::ranges::none_of(
        plan_.streamed, [&](const auto& cost) { return plan_.placement[cost.node].is_disk(); });
    for (const StreamedWeight& weight : member_->model.weights) {
      const Placement place = plan_.placement[weight.cost.node];
      if (!weight.cost.is_movable || place.is_disk()) continue;
      Residents& residents = member_->pool->on(place).residents;
      const std::size_t before = arrivals_.size();
      for (const WeightRows& rows : pieces_of(weight, /*by_expert=*/!all_fit)) {
        if (auto claim = residents.try_claim(rows.resident_bytes(residents.device())))
          arrivals_.emplace_back(rows, residents, std::move(*claim)).add_requests(requests);
      }
      if (arrivals_.size() == before) plan_.put(tree_, weight.cost.node, Placement::disk());
    }
  }

  /// Takes the tensors that were read for those requests, and starts to read ahead.
  void settle_in(std::vector<at::Tensor>::const_iterator tensor) {
    for (Arrival& arrival : arrivals_) arrival.finish(tensor);
    std::int64_t on_disk = 0;
    for (const StreamedWeight& weight : member_->model.weights)
      on_disk += plan_.placement[weight.cost.node].is_disk() ? tree_[weight.cost.node].bytes() : 0;
    if (plan_.streamed.empty()) return;
    member_->model.uses_page_cache = less_headroom(available_ram()) > on_disk;
    for (const auto& [device, demand] : plan_.demands) {
      if (!demand.streamed.empty()) member_->pool->on(device).window.open(member_->model);
    }
  }

 private:
  /// A newcomer displaces nothing before it has been used. Accelerators come first, and then RAM.
  void place_in_free_room() {
    Costs left;
    for (const auto& [device, demand] : plan_.demands) {
      std::ranges::copy_if(demand.streamed, std::back_inserter(left), &WeightCost::is_movable);
      Costs candidates;
      move_where(left, candidates, [&, place = device](const auto& cost) {
        return place.is_cpu() || cost.device == place;
      });
      for (const WeightCost& cost :
           take_evenly(candidates, member_->pool->on(device).residents.free()))
        plan_.put(tree_, cost.node, device);
      left.insert(left.end(), candidates.begin(), candidates.end());
    }
  }

  /// A rank keeps only its share. Each expert of a stack must be able to leave by itself.
  [[nodiscard]] static std::vector<WeightRows> pieces_of(const StreamedWeight& weight,
                                                         bool by_expert) {
    if (weight.cost.shares) {
      std::vector<WeightRows> shares;
      for (const RowRange& rows : weight.cost.shares->own) shares.push_back({&weight, rows});
      return shares;
    }
    const WeightRows whole = WeightRows::all_of(weight);
    if (!by_expert || !weight.cost.by_row || weight.cost.use != Use::kExpert) return {whole};
    std::vector<WeightRows> experts(weight.stored.sizes[0]);
    for (std::int64_t i = 0; i < std::ssize(experts); ++i)
      experts[i] = WeightRows::expert_of(weight, i);
    const bool can_part = experts.back().rows.end == whole.rows.end &&
                          std::ranges::all_of(experts, &WeightRows::can_stay);
    return can_part ? experts : std::vector{whole};
  }

  const std::shared_ptr<Member> member_;
  const Pool::Change change_;
  const ModuleTree& tree_;
  Residency& plan_;
  /// By node.
  std::vector<StreamedWeight*> streamed_;
  std::deque<Arrival> arrivals_;
};

}  // namespace bigtorch::detail
