#include "weight/quantizer.h"

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/detail/weight/packed.h"
#include "bigtorch/detail/weight/quantize.h"
#include "kernels/layouts.h"
#include "kernels/quantize.h"

namespace bigtorch::detail {
namespace {

BlockType block_type_of(std::uint32_t number) {
  return find_block_type(number).value_or(BlockType());
}

/// A codec in reverse: its stored part is fp32 values, and it "decodes" them into blocks. As a
/// DecodedSource it then quantises on the reader threads, in bounded memory.
class QuantizingCodec final : public Codec {
 public:
  QuantizingCodec(const BlockType& type, std::string name) : type_(type), name_(std::move(name)) {}

  [[nodiscard]] std::string_view format() const override { return {}; }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    const at::Tensor& values = stored.parts[0];
    const auto quantize =
        type_.number == kernels::kQ8_0 ? kernels::quantize_q8_0 : kernels::quantize_q4_k;
    if (!quantize(values.const_data_ptr<float>(), values.numel(), out.data_ptr<std::uint8_t>())) {
      fail<CheckpointError>("'", name_, "' cannot be quantised: it holds a NaN, an infinity, or a ",
                            "value too large for ", type_.name);
    }
  }

 private:
  BlockType type_;
  std::string name_;
};

}  // namespace

Quantizer::Quantizer(std::string method) {
  method = lower_case(method);
  if (method != "q8_0" && method != "q4_k")
    fail("cannot quantise to '", method, "': the choices are q8_0 and q4_k");
  type_ = block_type_of(method == "q8_0" ? kernels::kQ8_0 : kernels::kQ4_K);
}

std::optional<Blocks> Quantizer::blocks(const LazyTensor& tensor, const std::string& name) const {
  const at::ScalarType dtype = tensor.scalar_type();
  const bool holds_values = c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
  if (!holds_values || tensor.dim() < 2 || tensor.dim() > 3 || tensor.nbytes() == 0)
    return std::nullopt;
  const std::int64_t length = tensor.sizes().back();
  const BlockType type = length % type_.values == 0 ? type_ : block_type_of(kernels::kQ8_0);
  if (length % type.values != 0) return std::nullopt;
  const LazyTensor rows = tensor.dim() == 3 ? tensor.merge_first_dims() : tensor;
  const std::int64_t row_bytes = length / type.values * type.bytes;
  const StoredWeight bytes{.sizes = {rows.sizes()[0], row_bytes},
                           .dtype = at::kByte,
                           .row_length = row_bytes,
                           .parts = {{rows, at::kFloat}},
                           .codec = std::make_shared<QuantizingCodec>(type, name)};
  return Blocks{type, values_of(bytes, name).source};
}

std::optional<LazyTensor> quantized(const LazyTensor& tensor, const std::string& method,
                                    const std::string& name) {
  const std::optional<Blocks> blocks = Quantizer(method).blocks(tensor, name);
  // A model that takes codes and scales as they are needs its scales exact.
  const auto is_part = [](const Piece& piece) { return piece.part.weight != nullptr; };
  if (!blocks || packed_weight(tensor) ||
      std::any_of(tensor.pieces().begin(), tensor.pieces().end(), is_part))
    return std::nullopt;
  return decoded(*blocks, tensor.sizes(), name);
}

}  // namespace bigtorch::detail
