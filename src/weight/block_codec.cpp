#include "weight/block_codec.h"

#include <map>

#include "bigtorch/detail/weight/decoded_source.h"
#include "weight/cpu_kernels.h"
#include "weight/cuda_kernels.h"

namespace bigtorch::detail {
namespace {

class BlockCodec final : public Codec {
 public:
  BlockCodec(const BlockType& type, std::int64_t interleaved)
      : type_(type), interleaved_(interleaved) {}

  [[nodiscard]] const BlockType& type() const { return type_; }
  [[nodiscard]] std::string_view format() const override { return type_.name; }
  [[nodiscard]] bool rows_stand_alone() const override { return interleaved_ == 0; }

  [[nodiscard]] RowRange rows_needed(std::size_t /*part*/, RowRange rows) const override {
    if (interleaved_ == 0) return rows;
    return {round_down(rows.begin, interleaved_), round_up(rows.end, interleaved_)};
  }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    if (out.is_cpu() && out.scalar_type() == at::kFloat)
      return kernels::decode(rows_of(stored), out.data_ptr<float>(), on_torch_threads);
    if (!decode_on_gpu(rows_of(stored), out)) decode_in_steps(stored, out);
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& input,
                                    const StoredRows& stored) const override {
    return input.is_cpu() ? multiply_on_cpu(input, rows_of(stored))
                          : multiply_on_gpu(input, rows_of(stored));
  }

 private:
  [[nodiscard]] kernels::BlockRows rows_of(const StoredRows& stored) const {
    return {.type = type_.number,
            .data = stored.parts[0].const_data_ptr<std::uint8_t>(),
            .count = stored.rows.size(),
            .length = stored.parts[0].size(1) / type_.bytes * type_.values,
            .order = {stored.rows.begin - rows_needed(0, stored.rows).begin, interleaved_}};
  }

  /// For any dtype and device: the CPU decodes a few rows at a time, and LibTorch copies them.
  void decode_in_steps(const StoredRows& stored, const at::Tensor& out) const {
    const std::int64_t step = std::min((1 << 18) / out.size(1) + 1, stored.rows.size());
    const at::Tensor values = at::empty({step, out.size(1)}, at::kFloat);
    for (std::int64_t begin = stored.rows.begin; begin < stored.rows.end; begin += step) {
      const RowRange rows{begin, std::min(begin + step, stored.rows.end)};
      const at::Tensor some = values.narrow(0, 0, rows.size());
      decode({rows, {narrow(stored, rows).parts[0].cpu()}}, some);
      check_cast(some, out.scalar_type(), text("a weight in ", type_.name));
      out.narrow(0, begin - stored.rows.begin, rows.size()).copy_(some);
    }
  }

  BlockType type_;
  std::int64_t interleaved_;
};

/// Weights of one type share a codec, which tells packed_weight() that it can join their blocks.
std::shared_ptr<const BlockCodec> shared_block_codec(std::uint32_t number) {
#define BIGTORCH_CODEC(Layout, number)   \
  {number, std::make_shared<BlockCodec>( \
               BlockType{number, #Layout, kernels::Layout::kValues, kernels::Layout::kBytes}, 0)},
  static const std::map<std::uint32_t, std::shared_ptr<const BlockCodec>> codecs{
      BIGTORCH_BLOCK_TYPES(BIGTORCH_CODEC)};
#undef BIGTORCH_CODEC
  const auto found = codecs.find(number);
  return found != codecs.end() ? found->second : nullptr;
}

}  // namespace

std::optional<BlockType> find_block_type(std::uint32_t number) {
  const auto codec = shared_block_codec(number);
  return codec ? std::optional(codec->type()) : std::nullopt;
}

LazyTensor decoded(const Blocks& blocks, at::IntArrayRef sizes, const std::string& name,
                   std::int64_t interleaved) {
  return values_of(
             {.sizes = {sizes.begin(), sizes.end()},
              .row_length = sizes.back(),
              .parts = {{blocks.bytes, at::kByte}},
              .codec = interleaved == 0 ? shared_block_codec(blocks.type.number)
                                        : std::make_shared<BlockCodec>(blocks.type, interleaved)},
             name)
      .source;
}

}  // namespace bigtorch::detail
