#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/error.h"

namespace at {
class Tensor;
}

namespace bigtorch {
namespace detail {
class Channel;
}

/// The ranks disagree, or another rank has failed or ended.
class BIGTORCH_API RanksError : public Error {
 public:
  using Error::Error;
};

/// The processes that run one model together, each with a share of its matrices. Get one from
/// mpi_ranks or c10d_ranks, and give it to the `ranks` option. This is a cheap handle, and the
/// models keep it alive. All ranks must make the same calls on it, and on its models, in one order.
class BIGTORCH_API Ranks {
 public:
  /// Takes this rank's bytes, and returns those of all ranks, one after another in the order of the
  /// ranks. Both are contiguous uint8 tensors of one dimension, on any device. Every rank gives the
  /// same number of bytes, which is a multiple of 8. One thread at a time calls it.
  using AllGather = std::function<at::Tensor(const at::Tensor& bytes)>;

  /// Makes ranks over a transport other than MPI and c10d. Nothing else may use the group behind
  /// `all_gather` while a model runs.
  Ranks(int rank, int size, AllGather all_gather);

  /// This process's number, from 0.
  [[nodiscard]] int rank() const;
  /// The number of processes.
  [[nodiscard]] int size() const;

  /// Returns the value of each rank, with which they can agree on a seed or the like.
  [[nodiscard]] std::vector<std::int64_t> all_gather(std::int64_t value) const;

  /// Says that this rank makes no more calls, and waits until the others have heard it. A rank that
  /// makes another call gets a RanksError, which gives the `cause`, instead of waiting for ever.
  void close(const std::string& cause = {}) const;

  /// For the library's own use.
  [[nodiscard]] const std::shared_ptr<detail::Channel>& state() const { return channel_; }

 private:
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace bigtorch
