#pragma once

// The keys and values of the text so far, for a batch of texts.

#include <torch/types.h>

#include <limits>
#include <vector>

namespace generate {

/// The window of a layer that attends to every earlier position.
inline constexpr std::int64_t kWholeContext = std::numeric_limits<std::int32_t>::max();

/// Each is [batch, heads, slots, head size].
struct KeysAndValues {
  torch::Tensor keys;
  torch::Tensor values;
};

/// Each row of a batch has the same number of slots. A shorter text has padding in its first slots,
/// so all texts end in the same slot, and there are no gaps.
class Cache {
 public:
  /// A layer's memory grows by this many slots at a time, so most steps only write their own.
  static constexpr std::int64_t kSlotsAhead = 128;
  /// A layer with a sliding window keeps enough for a text to be cut back by this many tokens.
  static constexpr std::int64_t kMostCut = 64;

  /// The slots in use. A model adds its new tokens to this at the end of its forward.
  std::int64_t length = 0;

  /// The position in its own text of each of `count` new tokens, as int64 [batch, count]. It is 0
  /// for padding, and has one row if no text has padding.
  [[nodiscard]] torch::Tensor positions(std::int64_t count, torch::Device device) const;

  /// Whether each old slot and each of `count` new ones holds a token and not padding, as bool
  /// [batch, length + count]. It has one row if no text has padding.
  [[nodiscard]] torch::Tensor is_token(std::int64_t count, torch::Device device) const;
  [[nodiscard]] bool has_padding() const;

  /// Writes `fresh` after the slots in use. Returns views of the slots that the new tokens attend
  /// to: the last `window - 1` old ones, and their own.
  KeysAndValues append(std::size_t layer, const KeysAndValues& fresh,
                       std::int64_t window = kWholeContext);

  /// The same for a model that writes its `count` new slots itself. `like` has the batch, the
  /// heads, the dtype and the device.
  KeysAndValues reserve(std::size_t layer, const KeysAndValues& like, std::int64_t count,
                        std::int64_t window = kWholeContext);

  /// Keeps the texts in `rows`, moves each so that it has its entry of `padding` before it, and
  /// cuts them all off after `new_length` slots. Padding past that slot applies to the next tokens.
  /// Nothing is copied if the rows and their padding stay as they are.
  void rearrange(const std::vector<std::int64_t>& rows, const std::vector<std::int64_t>& padding,
                 std::int64_t new_length);

  /// The bytes that are allocated.
  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct Layer {
    KeysAndValues memory{};
    /// The slot at which the memory starts. It is above 0 once a sliding window has moved on.
    std::int64_t first = 0;
  };

  /// Each slot's position in its text, which is negative for padding.
  [[nodiscard]] torch::Tensor offsets(std::int64_t from, std::int64_t to,
                                      torch::Device device) const;

  std::vector<Layer> layers_;
  std::vector<std::int64_t> padding_;
};

}  // namespace generate
