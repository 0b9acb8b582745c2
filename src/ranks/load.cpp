#include "bigtorch/detail/ranks/load.h"

#include <ATen/ops/tensor.h>
#include <unistd.h>

#include <array>

#include "ranks/divide.h"
#include "ranks/fingerprint.h"

namespace bigtorch::detail {
namespace {

/// To compare all of a large model, each rank would have to read all of it.
constexpr double kComparedBytes = 32 * kMiB;

/// Returns the numbers of each rank. All must give as many.
std::vector<std::vector<std::int64_t>> exchange_numbers(Channel& channel, std::string_view step,
                                                        const std::vector<std::int64_t>& numbers,
                                                        const std::string& account) {
  const Unintercepted plain;
  const at::Tensor all = channel.exchange({.topic = Digest().add(step).value(),
                                           .describe = [&] { return account; },
                                           .payload = at::tensor(numbers, at::kLong)});
  std::vector<std::vector<std::int64_t>> result;
  for (const at::Tensor& row : all.unbind()) {
    const auto* first = row.const_data_ptr<std::int64_t>();
    result.emplace_back(first, first + row.numel());
  }
  return result;
}

/// For each tensor, a hash of all that shares and results depend on but its values, and then one of
/// its values. What the model itself computed may differ by rounding, and shows in later inputs.
std::vector<std::int64_t> fingerprints(const ModuleTree& tree,
                                       const std::vector<PendingWeight>& weights,
                                       const std::vector<Divisible>& divisible) {
  double bytes = 1;
  for (const PendingWeight& weight : weights)
    bytes += weight.is_new ? static_cast<double>(weight.stored->bytes()) : 0;
  std::vector<Digest> forms(tree.size());
  for (const Divisible& each : divisible)
    forms[each.owner].add({each.matrices, each.rows, each.unit});
  std::vector<std::int64_t> hashes;
  for (const int owner : tree.owners()) {
    const PendingWeight& weight = weights[owner];
    Digest& form = forms[owner].add(tree[owner].name).add(tree[owner].sizes);
    form.add(dtype_name(weight.dtype)).add(dtype_name(weight.visible_dtype()));
    if (weight.stored && weight.stored->codec) form.add(weight.stored->codec->format());
    Digest values;
    if (weight.is_new) add_stored_bytes(values, *weight.stored, kComparedBytes / bytes);
    hashes.push_back(static_cast<std::int64_t>(form.value()));
    hashes.push_back(static_cast<std::int64_t>(values.value()));
  }
  return hashes;
}

void require_same_weights(Channel& channel, const ModuleTree& tree,
                          const std::vector<std::int64_t>& own) {
  const std::vector<int> owners = tree.owners();
  std::vector<std::int64_t> numbers = own;
  // A model may have no tensors.
  numbers.push_back(0);
  const auto all = exchange_numbers(channel, "weights", numbers,
                                    text("loads a model of ", owners.size(), " tensors"));
  for (const std::size_t kind : {0, 1}) {
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      for (std::size_t i = kind; i < own.size(); i += 2) {
        if (all[rank][i] == all[0][i]) continue;
        fail<RanksError>("the ranks disagree: rank ", rank, " has ",
                         kind == 0 ? "another name, shape, dtype or quantisation for '"
                                   : "other values in its checkpoint for '",
                         tree[owners[i / 2]].name,
                         "' than rank 0. All ranks must load the same model from the same "
                         "checkpoint, with the same dtypes");
      }
    }
  }
}

std::int64_t hash_of_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return static_cast<std::int64_t>(Digest().add(std::string_view(name.data())).value());
}

/// Returns the memory of each rank that shares should follow: that of its accelerators, or of its
/// CPU if it has none, and both if the model would not fit otherwise.
std::vector<std::int64_t> exchange_room(Channel& channel, MaxMemory& budgets, bool are_default,
                                        std::int64_t model_bytes) {
  constexpr std::int64_t kMostRoom = std::int64_t{1} << 50;
  std::int64_t own_gpus = 0;
  std::int64_t own_ram = 0;
  for (const auto& [device, bytes] : budgets.empty() ? budgets_or_default({}) : budgets) {
    if (!device.is_disk())
      (device.is_cpu() ? own_ram : own_gpus) += std::min<std::int64_t>(bytes, kMostRoom);
  }
  const auto all = exchange_numbers(
      channel, "budgets", {hash_of_host_name(), are_default ? 1 : 0, own_gpus, own_ram}, "plans");
  std::vector<std::int64_t> near;
  std::vector<std::int64_t> total;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const auto [host, is_default, gpus, free] =
        std::tie(all[rank][0], all[rank][1], all[rank][2], all[rank][3]);
    const std::int64_t neighbours =
        std::ranges::count(all, host, [](const auto& numbers) { return numbers[0]; });
    const std::int64_t ram = is_default != 0 ? free / neighbours : free;
    if (rank == channel.rank() && is_default != 0 && !budgets.empty())
      budgets.set(Placement::cpu(), ram);
    near.push_back(std::max<std::int64_t>(gpus > 0 ? gpus : ram, 1));
    total.push_back(std::max<std::int64_t>(gpus + ram, 1));
  }
  return std::reduce(near.begin(), near.end()) >= model_bytes ? near : total;
}

}  // namespace

void fail_together(const Ranks& ranks, c10::function_ref<void()> load) {
  try {
    load();
  } catch (const RanksError&) {
    throw;
  } catch (const std::exception& error) {
    ranks.state()->report_failure(error.what());
    throw;
  } catch (...) {
    ranks.state()->report_failure("its load threw an exception");
    throw;
  }
}

void share_weights(const Ranks& ranks, const ModuleTree& tree, const LoadOptions& options,
                   std::vector<PendingWeight>& weights, MaxMemory& budgets) {
  if (ranks.size() == 1) return;
  Channel& channel = *ranks.state();
  std::vector<Divisible> divisible;
  for (const int owner : tree.owners()) {
    if (auto each = as_divisible(tree, owner, weights[owner], ranks.size(), options.expert_modules))
      divisible.push_back(std::move(*each));
  }
  keep_small_ones_whole(divisible);
  require_same_weights(channel, tree, fingerprints(tree, weights, divisible));

  std::int64_t bytes = 0;
  for (const Divisible& each : divisible) bytes += each.stored.bytes();
  const std::vector<std::int64_t> room =
      exchange_room(channel, budgets, options.max_memory.empty() && !options.pool, bytes);
  const std::uint64_t load = channel.count_load();
  for (Divisible& each : divisible) {
    const auto shares = std::make_shared<Shares>();
    shares->channel = ranks.state();
    shares->id = Digest().mix(load).mix(each.owner).value();
    shares->bounds = bounds_of_shares(each, room);
    shares->stored = std::move(each.stored);
    for (std::int64_t first = 0; first < each.matrices * each.rows; first += each.rows) {
      shares->own.push_back(
          {first + shares->bounds[ranks.rank()], first + shares->bounds[ranks.rank() + 1]});
    }
    PendingWeight& weight = weights[each.owner];
    weight.shares = shares;
    // A shared pool may drop any share, which is then quantised again if it cannot be spilled.
    weight.in_file |= weight.is_quantized_here && options.pool && options.offload_folder.empty();
  }
}

void await_loads(const Ranks& ranks) {
  ranks.state()->exchange(
      {.topic = Digest().add("loaded").value(), .describe = [] { return "has read its weights"; }});
}

}  // namespace bigtorch::detail
