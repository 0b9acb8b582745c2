#pragma once

#include <memory>
#include <vector>

#include "bigtorch/detail/memory/convoy.h"
#include "bigtorch/detail/memory/pool.h"

namespace bigtorch::detail {

/// One load's part in a pool. The model's weights keep it alive, and it leaves with the last.
struct Member {
  explicit Member(std::shared_ptr<Pool> pool) : pool(std::move(pool)) {}
  ~Member() {
    leases.clear();
    pool->leave(&model);
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  /// Stops counting these of its fixed bytes, which another load is about to replace or take over.
  void give_up(const Pool::Change& change, const DeviceBytes& bytes) {
    leases.clear();
    for (const auto& [device, left] : pool->give_up(change, &model, bytes))
      leases.push_back(pool->ledger()->lease(device, left));
  }

  const std::shared_ptr<Pool> pool;
  const std::shared_ptr<ModelTally> tally = std::make_shared<ModelTally>();
  StreamedModel model;
  Convoy convoy;
  /// For the weights that cannot leave.
  std::vector<Lease> leases;
  /// As in LoadOptions.
  bool multiply_on_cpu = false;
};

}  // namespace bigtorch::detail
