#include <ATen/ops/zeros.h>

#include <limits>
#include <utility>

#include "bigtorch/checkpoint/save.h"
#include "bigtorch/detail/weight/write.h"
#include "formats/composite/composite.h"
#include "formats/gguf/header.h"
#include "kernels/layouts.h"
#include "weight/quantizer.h"

namespace bigtorch {
namespace detail {
namespace {

/// GgufMetadata forgets the widths of numbers. They are written as llama.cpp has them wherever they
/// fit: 32 bits wide, and unsigned except in arrays.
class GgufEncoder {
 public:
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

  template <class T>
  void put(T number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void put(const std::string& text) {
    put(std::uint64_t{text.size()});
    bytes_ += text;
  }

  void put_value(bool flag) { put_as<std::uint8_t>(GgufKind::kBool, flag); }
  void put_value(const std::string& text) { put_as<std::string>(GgufKind::kText, text); }
  void put_value(const std::vector<std::string>& texts) {
    put_as<std::string>(GgufKind::kText, texts);
  }

  void put_value(std::int64_t number) {
    if (fits<std::uint32_t>(number)) return put_as<std::uint32_t>(GgufKind::kU32, number);
    if (fits<std::int32_t>(number)) return put_as<std::int32_t>(GgufKind::kI32, number);
    put_as<std::int64_t>(GgufKind::kI64, number);
  }

  void put_value(const std::vector<std::int64_t>& numbers) {
    if (std::all_of(numbers.begin(), numbers.end(), fits<std::int32_t>))
      return put_as<std::int32_t>(GgufKind::kI32, numbers);
    put_as<std::int64_t>(GgufKind::kI64, numbers);
  }

  void put_value(double number) {
    is_float(number) ? put_as<float>(GgufKind::kF32, number)
                     : put_as<double>(GgufKind::kF64, number);
  }

  void put_value(const std::vector<double>& numbers) {
    if (std::all_of(numbers.begin(), numbers.end(), is_float))
      return put_as<float>(GgufKind::kF32, numbers);
    put_as<double>(GgufKind::kF64, numbers);
  }

 private:
  template <class T>
  static bool fits(std::int64_t number) {
    return std::in_range<T>(number);
  }

  static bool is_float(double number) {
    return !std::isfinite(number) || static_cast<float>(number) == number;
  }

  template <class Stored, class T>
  void put_as(GgufKind kind, const T& value) {
    put(kind);
    put(static_cast<Stored>(value));
  }

  template <class Stored, class T>
  void put_as(GgufKind kind, const std::vector<T>& values) {
    put(GgufKind::kArray);
    put(kind);
    put(std::uint64_t{values.size()});
    for (const T& value : values) put(static_cast<Stored>(value));
  }

  std::string bytes_;
};

/// The caller's keys, less those that describe how another file was stored.
std::map<std::string, GgufValue> gguf_values_to_write(const GgufMetadata& metadata,
                                                      const std::optional<Quantizer>& quantizer) {
  std::map<std::string, GgufValue> values = metadata.values();
  std::erase_if(values, [](const auto& item) {
    return item.first.starts_with("split.") || item.first.starts_with("quantize.") ||
           item.first == "general.alignment" || item.first == "general.file_type";
  });
  // The specification requires these. Under this architecture, tensors load by their own names.
  values.emplace("general.architecture", std::string("unknown"));
  if (quantizer) {
    values["general.quantization_version"] = std::int64_t{2};
    // llama.cpp's MOSTLY_Q8_0 and MOSTLY_Q4_K_S.
    values["general.file_type"] = std::int64_t{quantizer->type().number == kernels::kQ8_0 ? 7 : 14};
  }
  return values;
}

std::uint32_t gguf_type_of(const std::string& name, at::ScalarType dtype) {
  for (const auto& [number, candidate] : kGgufDtypes) {
    if (candidate == dtype) return number;
  }
  fail("GGUF cannot hold '", name, "', of dtype ", dtype_name(dtype));
}

/// Puts the tensor's record, and returns its data.
Outgoing put_gguf_record(GgufEncoder& header, const std::string& name, const LazyTensor& tensor,
                         const std::optional<Quantizer>& quantizer, std::int64_t offset) {
  const std::optional<Blocks> blocks = quantizer ? quantizer->blocks(tensor, name) : std::nullopt;
  header.put(name);
  header.put(static_cast<std::uint32_t>(tensor.dim()));
  std::for_each(tensor.sizes().rbegin(), tensor.sizes().rend(),
                [&](std::int64_t size) { header.put(size); });
  header.put(blocks ? blocks->type.number : gguf_type_of(name, tensor.scalar_type()));
  header.put(offset);
  const LazyTensor& data = blocks ? blocks->bytes : tensor;
  return {name, {data, data.scalar_type()}};
}

}  // namespace
}  // namespace detail

void save_gguf(const LazyTensors& tensors, const std::filesystem::path& file,
               const GgufOptions& options) {
  using detail::kGgufDefaultAlignment;
  std::optional<detail::Quantizer> quantizer;
  if (!options.quantize.empty()) quantizer.emplace(options.quantize);
  if (quantizer) detail::refuse_to_cast_codes(tensors);
  const auto values = detail::gguf_values_to_write(options.metadata, quantizer);
  detail::GgufEncoder header;
  header.put(std::array{'G', 'G', 'U', 'F'});
  header.put(std::uint32_t{3});
  header.put(std::uint64_t{tensors.size()});
  header.put(std::uint64_t{values.size()});
  for (const auto& [key, value] : values) {
    header.put(key);
    std::visit([&](const auto& held) { header.put_value(held); }, value);
  }
  const LazyTensor zeros(at::zeros({kGgufDefaultAlignment}, at::kByte));
  std::vector<detail::Outgoing> data;
  std::int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    data.push_back(detail::put_gguf_record(header, name, tensor, quantizer, offset));
    const std::int64_t end = offset + data.back().bytes();
    offset = detail::round_up(end, kGgufDefaultAlignment);
    data.push_back({name, {zeros.narrow(0, 0, offset - end), at::kByte}});
  }
  while (header.bytes().size() % kGgufDefaultAlignment != 0) header.put('\0');

  const detail::FolderUpdate update(file.parent_path());
  detail::OutputFile output = update.create(file.filename());
  output.append(header.bytes());
  detail::TensorWriter(options.progress, offset).append(output, data);
  output.sync();
  update.publish(file.filename());
  update.barrier();
}

}  // namespace bigtorch
