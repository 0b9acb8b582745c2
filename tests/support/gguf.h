#pragma once

#include "kernels/layouts.h"
#include "support/files.h"

namespace bigtorch {

using detail::kernels::kQ4_0, detail::kernels::kQ4_K, detail::kernels::kQ5_1,
    detail::kernels::kQ6_K, detail::kernels::kQ8_0;

#define BIGTORCH_TYPE_NUMBER(Layout, number) number,
inline const std::vector<std::uint32_t> kBlockTypes{BIGTORCH_BLOCK_TYPES(BIGTORCH_TYPE_NUMBER)};
#undef BIGTORCH_TYPE_NUMBER

/// Random blocks whose scales are small enough to make the weights of a model.
inline std::string random_blocks(std::uint32_t type, std::int64_t values) {
  std::string bytes;
  detail::kernels::with_layout(type, [&]<class Layout>(Layout /*layout*/) {
    const std::int64_t count = values / Layout::kValues;
    const at::Tensor blocks = torch::randint(256, {count, Layout::kBytes}, at::kByte);
    // This is the byte of an fp16 number that holds its exponent.
    for (const int at : {Layout::kScaleAt, Layout::kOffsetAt}) {
      if (at >= 0) blocks.select(1, at + 1).fill_(Layout::kValues == 32 ? 0x14 : 0x04);
    }
    if (Layout::kScaleIsExponent) blocks.select(1, 0).random_(118, 122);
    bytes.assign(static_cast<const char*>(blocks.data_ptr()), blocks.nbytes());
  });
  return bytes;
}

/// Writes GGUF files, sound or not, by the format's specification.
class GgufBuilder {
 public:
  template <class T>
  static std::string raw(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
  static std::string counted(const std::string& text) { return raw(text.size()) + text; }

  GgufBuilder& value(const std::string& key, std::uint32_t kind, const std::string& bytes) {
    ++keys_;
    values_ += counted(key) + raw(kind) + bytes;
    return *this;
  }
  GgufBuilder& value(const std::string& key, std::uint32_t number) {
    return value(key, 4, raw(number));
  }
  GgufBuilder& value(const std::string& key, const std::string& text) {
    return value(key, 8, counted(text));
  }

  /// Without `bytes`, the tensor gets random blocks.
  GgufBuilder& tensor(const std::string& name, std::uint32_t type, at::IntArrayRef sizes,
                      const std::optional<std::string>& bytes = {},
                      std::optional<std::uint64_t> offset = {}) {
    ++tensors_;
    records_ += counted(name) + raw(static_cast<std::uint32_t>(sizes.size()));
    for (std::size_t i = sizes.size(); i > 0; --i) records_ += raw(sizes[i - 1]);
    records_ += raw(type) + raw(offset.value_or(data_.size()));
    data_ += padded(bytes ? *bytes : random_blocks(type, c10::multiply_integers(sizes)));
    return *this;
  }
  GgufBuilder& tensor(const std::string& name, const at::Tensor& floats) {
    return tensor(name, 0, floats.sizes(),
                  std::string(static_cast<const char*>(floats.data_ptr()), floats.nbytes()));
  }

  [[nodiscard]] std::string bytes(std::uint32_t version = 3) const {
    return padded("GGUF" + raw(version) + raw(tensors_) + raw(keys_) + values_ + records_) + data_;
  }

  [[nodiscard]] fs::path write(const TempFolder& folder) const {
    return folder.write("model.gguf", bytes());
  }

 private:
  static std::string padded(std::string bytes) {
    bytes.resize((bytes.size() + 31) / 32 * 32);
    return bytes;
  }

  std::uint64_t keys_ = 0;
  std::uint64_t tensors_ = 0;
  std::string values_;
  std::string records_;
  std::string data_;
};

}  // namespace bigtorch
