#include "weight/block_codec.h"

#include "weight/cpu_kernels.h"

namespace bigtorch::detail {
namespace {

class BlockCodec final : public Codec {
 public:
  BlockCodec(const BlockType& type, std::int64_t row_length, std::int64_t interleaved)
      : type_(type), row_length_(row_length), interleaved_(interleaved) {}

  [[nodiscard]] std::string_view format() const override { return type_.name; }
  [[nodiscard]] bool rows_stand_alone() const override { return interleaved_ == 0; }

  [[nodiscard]] RowRange rows_needed(std::size_t /*part*/, RowRange rows) const override {
    if (interleaved_ == 0) return rows;
    return {rows.begin / interleaved_ * interleaved_,
            (rows.end + interleaved_ - 1) / interleaved_ * interleaved_};
  }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    if (out.is_cpu() && out.scalar_type() == at::kFloat)
      return kernels::decode(rows_of(stored), out.data_ptr<float>(), on_torch_threads);
    decode_in_steps(stored, out);
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& input,
                                    const StoredRows& stored) const override {
    return input.is_cpu() ? multiply_on_cpu(input, rows_of(stored)) : at::Tensor();
  }

 private:
  [[nodiscard]] kernels::BlockRows rows_of(const StoredRows& stored) const {
    return {.type = type_.number,
            .data = stored.parts[0].const_data_ptr<std::uint8_t>(),
            .count = stored.rows.size(),
            .length = row_length_,
            .order = {stored.rows.begin - rows_needed(0, stored.rows).begin, interleaved_}};
  }

  /// For any dtype and device: the CPU decodes a few rows at a time, and LibTorch copies them.
  void decode_in_steps(const StoredRows& stored, const at::Tensor& out) const {
    const std::int64_t step = std::min((1 << 18) / row_length_ + 1, stored.rows.size());

    const at::Tensor values = at::empty({step, row_length_}, at::kFloat);
    for (std::int64_t begin = stored.rows.begin; begin < stored.rows.end; begin += step) {
      const RowRange rows{begin, std::min(begin + step, stored.rows.end)};
      const at::Tensor some = values.narrow(0, 0, rows.size());
      decode({rows, {narrow(stored, rows).parts[0].cpu()}}, some);
      out.narrow(0, begin - stored.rows.begin, rows.size()).copy_(some);
    }
  }

  BlockType type_;
  std::int64_t row_length_;
  std::int64_t interleaved_;
};

}  // namespace

std::optional<BlockType> find_block_type(std::uint32_t number) {
#define BIGTORCH_DESCRIBE(Layout, number) \
  BlockType{number, #Layout, kernels::Layout::kValues, kernels::Layout::kBytes},
  for (const BlockType& type : {BIGTORCH_BLOCK_TYPES(BIGTORCH_DESCRIBE)}) {
    if (type.number == number) return type;
  }
#undef BIGTORCH_DESCRIBE
  return std::nullopt;
}

PackedMatrix block_matrix(const BlockType& type, LazyTensor bytes, std::int64_t interleaved) {
  const std::int64_t rows = bytes.sizes()[0];
  const std::int64_t row_length = bytes.sizes()[1] / type.bytes * type.values;
  return {.parts = {std::move(bytes)},
          .codec = std::make_shared<BlockCodec>(type, row_length, interleaved),
          .rows = rows,
          .row_length = row_length};
}

}  // namespace bigtorch::detail
