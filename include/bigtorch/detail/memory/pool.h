#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "bigtorch/detail/memory/gate.h"
#include "bigtorch/detail/memory/scratch.h"
#include "bigtorch/detail/memory/window.h"
#include "bigtorch/detail/plan/residency.h"

namespace bigtorch::detail {

/// What a pool has on one device.
struct PoolDevice {
  /// `ram` is null for the CPU itself.
  PoolDevice(c10::Device device, const std::shared_ptr<Ledger>& ledger, Readers& readers,
             Residents* ram)
      : residents(device, ledger), ram(ram), window(readers, residents, ram) {}

  Residents residents;
  /// Where rows may wait that do not deserve an accelerator's memory.
  Residents* const ram;
  Window window;
};

/// The budgets, memory and threads of one load, or of all that were given one MemoryPool. Whatever
/// they allocate is first leased from its ledger, which enforces the budgets.
class Pool {
 public:
  /// What the pool knows of one of its models.
  struct Account {
    const StreamedModel* model = nullptr;
    Demands demands{};
    std::shared_ptr<ModelTally> tally{};
  };

  /// While it lives, no other thread loads into the pool or changes its budgets.
  class Change {
   public:
    explicit Change(Pool& pool);
    ~Change() { pool_.changed_by_ = std::thread::id(); }
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;

   private:
    Pool& pool_;
    std::unique_lock<std::mutex> lock_;
  };

  /// A pool for any number of models.
  explicit Pool(const MaxMemory& budgets);
  /// A pool for one model, divided as its plan says.
  explicit Pool(const Residency& plan);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  [[nodiscard]] bool is_shared() const { return is_shared_; }
  [[nodiscard]] const std::shared_ptr<Ledger>& ledger() const { return ledger_; }
  [[nodiscard]] Readers& readers() { return readers_; }
  [[nodiscard]] Scratch& scratch() { return scratch_; }

  /// It lasts as long as the pool.
  [[nodiscard]] PoolDevice& on(Placement device);

  /// While this is held, no window, scratch memory or room for residents gets smaller.
  [[nodiscard]] std::shared_lock<OpGate> hold_steady() {
    return is_shared_ ? std::shared_lock(gate_) : std::shared_lock<OpGate>();
  }

  /// The calls below that take a Change need one, and throw BudgetError without changing anything.
  void join(const Change&, const Account& account);
  void set_budgets(const Change&, const MaxMemory& budgets);

  /// Whether join() would succeed, if these fixed bytes of other models were gone.
  [[nodiscard]] bool has_room_for(const Demands& demands, const DeviceBytes& freed = {});

  /// Lowers what a model has fixed on a device. Returns what it has on each device then.
  DeviceBytes give_up(const Change&, const StreamedModel* model, const DeviceBytes& bytes);

  /// No op may be using the model's weights.
  void leave(const StreamedModel* model) noexcept;

  [[nodiscard]] MaxMemory budgets();

  /// The budgets, less the weights that cannot leave.
  [[nodiscard]] MaxMemory budgets_left();

  /// What goes with the last of its models, beside their fixed weights. It is nothing for a shared
  /// pool, whose other models would take that memory.
  [[nodiscard]] const DeviceBytes& own_bytes() const { return own_bytes_; }

  /// The state of the pool, for counters and summaries.
  struct Snapshot {
    std::vector<std::shared_ptr<ModelTally>> models;
    /// The counts of the models that have left.
    Counters departed;
    MaxMemory budgets;
    Layouts layouts;
    DeviceBytes fixed;
  };
  [[nodiscard]] Snapshot snapshot();
  void reset_counters();

 private:
  Pool(const MaxMemory& budgets, std::int64_t staging, bool is_shared);

  // These need the mutex.
  [[nodiscard]] PoolDevice& find_or_add(Placement device);
  [[nodiscard]] DeviceBytes fixed_bytes() const;
  [[nodiscard]] Layouts lay_out_all(const MaxMemory& budgets, const Demands& newcomer) const;
  void divide(const MaxMemory& budgets, const Layouts& layouts);
  void apply(const MaxMemory& budgets, const Layouts& layouts);

  const bool is_shared_;
  DeviceBytes own_bytes_;
  const std::shared_ptr<Ledger> ledger_;
  std::mutex change_;
  std::atomic<std::thread::id> changed_by_;
  OpGate gate_;
  Scratch scratch_;
  Readers readers_;
  /// Guards all below. It is taken after the gate.
  std::mutex mutex_;
  MaxMemory budgets_;
  Layouts layouts_;
  std::list<Account> accounts_;
  Counters departed_;
  /// Accelerators come before the CPU, whose residents their windows may hold.
  std::map<Placement, PoolDevice> devices_;
};

}  // namespace bigtorch::detail
