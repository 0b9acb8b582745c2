#pragma once

// Note [Keeping ranks in step]
// An all-gather whose ranks give different sizes may hang, crash or mix their bytes, so no size may
// depend on what one rank is about to do. Each call begins with a message of a size that all ranks
// know from their common past: a header, and room for as many bytes as followed the same call the
// last time. The headers tell every rank whether all make the same call, so they all throw or none
// does, and they are still in step afterwards. Only bytes that did not fit need a second message.

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "bigtorch/ranks/ranks.h"

namespace bigtorch::detail {

/// A hash of a sequence of values, which is the same on every host.
class Digest {
 public:
  Digest& add(std::string_view bytes) { return mix(std::hash<std::string_view>()(bytes)); }

  Digest& add(at::IntArrayRef numbers) {
    return add(std::string_view(reinterpret_cast<const char*>(numbers.data()),
                                numbers.size() * sizeof(std::int64_t)));
  }

  Digest& mix(std::uint64_t hash) {
    value_ = (value_ ^ (value_ >> 29) ^ hash) * 0x9E3779B97F4A7C15 + 1;
    return *this;
  }

  [[nodiscard]] std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0;
};

/// One call that all ranks make together.
struct JointCall {
  /// The kind of call, such as a product with one weight. It predicts the size of the next call.
  std::uint64_t topic = 0;
  /// A hash of all else that the ranks must have in common.
  std::uint64_t signature = 0;
  /// What this rank does, for an error: "multiplies 'head.weight' by an input of shape [1, 8]".
  std::function<std::string()> describe{};
  /// A contiguous tensor on any device, whose size the signature fixes. It may be undefined.
  at::Tensor payload{};
  /// A matrix that all ranks must have within rounding, whose shape the signature fixes too.
  at::Tensor input{};
};

/// The state behind a Ranks. Threads that call it take turns.
class Channel {
 public:
  Channel(int rank, int size, Ranks::AllGather all_gather);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Returns the payloads of all ranks, stacked. Throws RanksError on all ranks or on none.
  at::Tensor exchange(const JointCall& call);

  /// Takes the place of the next call, which throws with that cause on the other ranks.
  void report_failure(const std::string& cause) noexcept;

  /// The same for the next call and all after it.
  void close(const std::string& cause) noexcept;

  /// A number for a load that all ranks have agreed on.
  [[nodiscard]] std::uint64_t count_load();

 private:
  enum class Kind : std::uint64_t { kCall, kFailure, kEnd };

  struct Header {
    Kind kind = Kind::kCall;
    std::uint64_t signature = 0;
    std::uint64_t input_hash = 0;
    std::uint64_t payload_bytes = 0;
  };

  struct Received {
    std::vector<Header> headers;
    /// [ranks, room] bytes.
    at::Tensor room;
  };

  // These need the mutex.
  [[nodiscard]] at::Tensor gather(const at::Tensor& bytes);
  [[nodiscard]] Received begin(const Header& header, const at::Tensor& payload);
  [[nodiscard]] std::string explain(const std::vector<Header>& headers, std::string own);
  void compare_inputs(const JointCall& call, const at::Tensor& input);

  void announce(Kind kind, const std::string& cause) noexcept;

  const int rank_;
  const int size_;
  const Ranks::AllGather all_gather_;
  /// Guards all below, which is the same on every rank until the engine fails.
  std::mutex mutex_;
  std::uint64_t loads_ = 0;
  std::uint64_t last_topic_ = 0;
  std::unordered_map<std::uint64_t, std::int64_t> room_after_;
  /// Why no more calls can be made.
  std::optional<std::string> refusal_;
  bool has_ended_ = false;
};

}  // namespace bigtorch::detail
