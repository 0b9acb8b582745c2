// How a pool's memory is divided as models come and go, and as its budgets change.

#include "bigtorch/detail/memory/pool.h"

namespace bigtorch::detail {

Pool::Change::Change(Pool& pool) : pool_(pool) {
  if (pool.changed_by_ == std::this_thread::get_id())
    fail("a MemoryPool cannot be changed from the progress callback of a load into it");
  lock_ = std::unique_lock(pool.change_);
  pool.changed_by_ = std::this_thread::get_id();
}

Pool::Pool(const MaxMemory& budgets, std::int64_t staging, bool is_shared)
    : is_shared_(is_shared),
      ledger_(std::make_shared<Ledger>(budgets)),
      scratch_(ledger_),
      readers_(ledger_, staging),
      budgets_(budgets) {}

Pool::Pool(const MaxMemory& budgets) : Pool(budgets, staging_within(budgets), /*is_shared=*/true) {}

// The window opens at once, before resident weights can take the last huge pages. Direct reads into
// small pages are slower.
Pool::Pool(const Residency& plan) : Pool(plan.budgets, plan.staging, /*is_shared=*/false) {
  for (const auto& [device, demand] : plan.demands)
    own_bytes_[device] = plan.bytes.at(device) - demand.fixed;
  apply(plan.budgets, plan.layouts);
}

Pool::~Pool() {
  while (!devices_.empty()) devices_.erase(devices_.begin());
}

PoolDevice& Pool::on(Placement device) {
  const std::lock_guard lock(mutex_);
  return find_or_add(device);
}

PoolDevice& Pool::find_or_add(Placement device) {
  if (const auto found = devices_.find(device); found != devices_.end()) return found->second;
  Residents* ram = device.is_cpu() ? nullptr : &find_or_add(Placement::cpu()).residents;
  return devices_.try_emplace(device, device.device(), ledger_, readers_, ram).first->second;
}

void Pool::join(const Change& /*change*/, const Account& account) {
  const std::lock_guard no_ops(gate_);
  const std::lock_guard lock(mutex_);
  std::list<Account> added{account};
  if (is_shared_) divide(budgets_, lay_out_all(budgets_, account.demands));
  accounts_.splice(accounts_.end(), added);
}

void Pool::set_budgets(const Change& /*change*/, const MaxMemory& budgets) {
  const std::lock_guard no_ops(gate_);
  const std::lock_guard lock(mutex_);
  divide(budgets, lay_out_all(budgets, {}));
}

bool Pool::has_room_for(const Demands& demands, const DeviceBytes& freed) {
  const std::lock_guard lock(mutex_);
  Demands net = demands;
  for (const auto& [device, bytes] : freed) net[device].fixed -= bytes;
  try {
    (void)lay_out_all(budgets_, net);
    return true;
  } catch (const BudgetError&) {
    return false;
  }
}

DeviceBytes Pool::give_up(const Change& /*change*/, const StreamedModel* model,
                          const DeviceBytes& bytes) {
  const std::lock_guard lock(mutex_);
  DeviceBytes left;
  for (auto& [device, demand] : std::ranges::find(accounts_, model, &Account::model)->demands) {
    if (bytes.contains(device)) demand.fixed -= std::min(demand.fixed, bytes.at(device));
    left[device] = demand.fixed;
  }
  return left;
}

void Pool::leave(const StreamedModel* model) noexcept {
  const std::lock_guard lock(mutex_);
  const auto account = std::ranges::find(accounts_, model, &Account::model);
  if (account == accounts_.end()) return;
  const bool is_last = accounts_.size() == 1;
  for (auto& [device, place] : devices_) {
    const auto demand = account->demands.find(device);
    const bool frees = demand != account->demands.end() && budgets_.contains(device);
    place.window.forget(model, /*closes=*/is_last);
    place.residents.forget(model, frees ? demand->second.fixed : 0);
  }
  scratch_.forget(model);
  if (is_last) scratch_.drop_idle();
  account->tally->add_to(departed_);
  accounts_.erase(account);
}

MaxMemory Pool::budgets() {
  const std::lock_guard lock(mutex_);
  return budgets_;
}

MaxMemory Pool::budgets_left() {
  const std::lock_guard lock(mutex_);
  DeviceBytes fixed = fixed_bytes();
  MaxMemory left;
  for (const auto& [device, budget] : budgets_) left.set(device, budget - fixed[device]);
  return left;
}

Pool::Snapshot Pool::snapshot() {
  const std::lock_guard lock(mutex_);
  Snapshot result{{}, departed_, budgets_, {}, fixed_bytes()};
  for (const Account& account : accounts_) result.models.push_back(account.tally);
  for (auto& [device, place] : devices_) {
    result.layouts[device] = {place.window.capacity(), layouts_[device].scratch,
                              place.residents.capacity() - place.residents.free()};
  }
  return result;
}

void Pool::reset_counters() {
  const std::lock_guard lock(mutex_);
  for (const Account& account : accounts_) account.tally->reset();
  departed_ = {};
  ledger_->reset_peaks();
}

DeviceBytes Pool::fixed_bytes() const {
  DeviceBytes fixed;
  for (const Account& account : accounts_) {
    for (const auto& [device, demand] : account.demands) fixed[device] += demand.fixed;
  }
  return fixed;
}

Layouts Pool::lay_out_all(const MaxMemory& budgets, const Demands& newcomer) const {
  std::map<Placement, std::vector<const Demand*>> by_device;
  for (const auto& [device, demand] : newcomer) by_device[device].push_back(&demand);
  for (const Account& account : accounts_) {
    for (const auto& [device, demand] : account.demands) by_device[device].push_back(&demand);
  }
  Layouts layouts;
  for (const auto& [device, demands] : by_device)
    layouts[device] = lay_out(demands, device, budgets);
  return layouts;
}

void Pool::divide(const MaxMemory& budgets, const Layouts& layouts) {
  for (auto& [device, place] : devices_) place.window.clear();
  const auto resize = [&](const MaxMemory& to_budgets, const Layouts& to_layouts) {
    readers_.set_staging_bytes(staging_within(to_budgets));
    apply(to_budgets, to_layouts);
  };
  try {
    resize(budgets, layouts);
  } catch (const BudgetError&) {
    // The device had no memory for a larger window.
    resize(MaxMemory(budgets_), Layouts(layouts_));
    throw;
  }
}

/// All that shrinks does so before anything grows.
void Pool::apply(const MaxMemory& budgets, const Layouts& layouts) {
  Layouts all = layouts;
  scratch_.drop_idle();
  for (const auto& [device, layout] : layouts) (void)find_or_add(device);
  for (auto& [device, place] : devices_) {
    if (place.window.capacity() != all[device].window) place.window.resize(0);
    place.residents.set_capacity(all[device].residents);
  }
  ledger_->set_budgets(budgets);
  for (auto& [device, place] : devices_) {
    scratch_.set_room(device, all[device].scratch);
    place.window.resize(all[device].window);
  }
  budgets_ = budgets;
  layouts_ = std::move(all);
}

}  // namespace bigtorch::detail
