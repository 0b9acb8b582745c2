#pragma once

// Note [Composite weights]
//
// Some files store one weight as several tensors: quantised codes with their scales, or
// weight_norm's direction with its length. The main tensor often has the weight's name or shape, so
// it would load without complaint and give wrong values. Such groups are recognised under the
// file's own names, and each piece of their tensors gets a mark. Rules copy pieces, so the marks
// survive every rename, split and concatenation. A quantised weight whose scheme is known is then
// replaced by its values, unless the model or the caller wants the codes.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bigtorch/error.h"

namespace bigtorch::detail {

struct CompositeWeight {
  enum class Kind : std::uint8_t { kQuantised, kReparametrised };

  Kind kind = Kind::kQuantised;
  /// Such as "GPTQ or AWQ", or "weight_norm".
  std::string scheme{};
  /// The name of the weight that the tensors stand for.
  std::string name{};
  /// The file's keys. The first is the main tensor, which means nothing without the others.
  std::vector<std::string> keys{};
  /// Why its values cannot be computed, if that was tried.
  std::string obstacle{};

  /// A clause for an error message.
  [[nodiscard]] std::string describe() const {
    return text("'", name, kind == Kind::kQuantised ? "' is quantised (" : "' is reparametrised (",
                scheme, ") and stored as ", join(keys),
                obstacle.empty() ? "" : ". It is not decoded, since " + obstacle);
  }
};

/// The mark on a piece. `weight` is null for an ordinary tensor.
struct CompositePart {
  std::shared_ptr<const CompositeWeight> weight{};
  /// Which of the weight's keys the piece came from.
  std::size_t key = 0;
};

}  // namespace bigtorch::detail
