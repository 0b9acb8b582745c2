// N is the number of a weight's rows, and K their length.
//
// Layouts are named before a weight takes them. g++ 12 destroys the members of a nested aggregate
// twice when a later initialiser throws.

#include "formats/composite/schemes.h"

#include <ATen/ops/arange.h>

#include <numeric>

#include "formats/composite/rearranged.h"

namespace bigtorch::detail {
namespace {

constexpr std::string_view kCompressedTensors = "compressed-tensors";

/// The same bytes as a matrix of `rows` rows.
LazyTensor as_matrix(LazyTensor tensor, at::ScalarType dtype, std::int64_t rows) {
  const Shape sizes{rows, tensor.nbytes() / dtype_byte_size(dtype) / rows};
  if (tensor.sizes() == at::IntArrayRef(sizes) && tensor.scalar_type() == dtype) return tensor;
  // Scattered bytes, such as the chunks of a distributed checkpoint, are gathered when read.
  while (tensor.dim() > 2) tensor = tensor.merge_first_dims();
  if (tensor.verbatim() == nullptr) {
    tensor = computed_tensor(tensor, tensor.scalar_type(), tensor.sizes(),
                             [tensor](RowRange wanted) { return read_rows_here(tensor, wanted); });
  }
  const Piece& piece = tensor.pieces()[0];
  return {dtype, {.file = piece.file, .offset = piece.offset, .sizes = sizes}};
}

std::vector<float> floats_of(const at::Tensor& tensor) {
  const at::Tensor floats = tensor.to(at::kFloat);
  return {floats.data_ptr<float>(), floats.data_ptr<float>() + floats.numel()};
}

/// What each byte is worth as a `dtype`.
std::vector<float> table_of_dtype(at::ScalarType dtype) {
  return floats_of(at::arange(256, at::kInt).to(at::kByte).view(dtype));
}

/// Integers that are stored with half their range added.
std::vector<float> table_of_integers(std::int64_t bits) {
  return floats_of(at::arange(1 << bits, at::kInt).sub(1 << (bits - 1)));
}

void require_float_scales(const LazyTensor& scales) {
  const at::ScalarType dtype = scales.scalar_type();
  if (dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16)
    SchemeInput::undecodable("scales of ", dtype_name(dtype), " are not supported");
}

/// The blocks that give a weight of `sizes` the scales under `key`. Since blocks at the edges are
/// smaller, shapes alone tell only those that span a row, a column or the whole matrix.
ScaleBlocks fit_blocks(const SchemeInput& input, at::IntArrayRef sizes, const std::string& key,
                       at::IntArrayRef scale_sizes) {
  const bool is_single = c10::multiply_integers(scale_sizes) == 1;
  if (sizes.size() < 2 || (scale_sizes.size() > sizes.size() && !is_single))
    input.undecodable("scales of shape ", scale_sizes, " for ", sizes, " are not supported");
  Shape grid(scale_sizes.begin(), scale_sizes.end());
  grid.resize(sizes.size(), 1);
  // The first dimensions count matrices with scales of their own, such as experts.
  std::size_t outer = 0;
  while (outer + 2 < sizes.size() && grid[outer] == sizes[outer]) ++outer;
  const auto rows_of = [&](at::IntArrayRef shape) {
    return c10::multiply_integers(shape.slice(outer, shape.size() - outer - 1));
  };
  const std::int64_t rows = rows_of(sizes);
  const std::int64_t columns = sizes.back();
  const auto fits = [&](std::int64_t block_rows, std::int64_t block_columns) {
    return divide_up(rows, block_rows) == rows_of(grid) &&
           divide_up(columns, block_columns) == grid.back() &&
           (outer + 2 == sizes.size() || rows_of(grid) == 1);
  };
  auto named = input.config.blocks;
  if (named.empty()) named = {{0, 0}, {1, 0}, {0, 1}};
  std::optional<ScaleBlocks> found;
  for (const auto& [height, width] : named) {
    const ScaleBlocks blocks{height == 0 ? rows : std::min(height, rows),
                             width == 0 ? columns : std::min(width, columns), rows};
    if (!fits(blocks.rows, blocks.columns)) continue;
    if (found && (found->rows != blocks.rows || found->columns != blocks.columns))
      input.undecodable("several block sizes of its config fit it");
    found = blocks;
  }
  if (found) return *found;
  if (input.config.blocks.empty() &&
      fits(divide_up(rows, rows_of(grid)), divide_up(columns, grid.back()))) {
    input.undecodable("the size of its blocks cannot be told without a config.json beside the ",
                      "checkpoint that has a quantization_config with a weight_block_size");
  }
  input.damaged("'", key, "' has the shape ", scale_sizes, ", which does not fit values of shape ",
                sizes, input.config.blocks.empty() ? "" : " in the blocks that config.json names");
}

/// The number of rows that the scales have as one matrix.
std::int64_t rows_of_scales(const LazyTensor& scales, const ScaledLayout& layout) {
  return c10::multiply_integers(scales.sizes()) /
         divide_up(layout.sizes.back(), layout.blocks.columns);
}

/// With activation order, a tensor under `key` says which group each column is in.
void take_groups(SchemeInput& input, const std::string& key, ScaledWeight& weight) {
  if (!input.config.needs_groups && !input.tensors.contains(key)) return;
  const std::int64_t length = weight.layout.sizes.back();
  const std::int64_t count = weight.scales.sizes()[1];
  const LazyTensor stored = input.take(key, at::kInt, {length});
  const at::Tensor groups = read_here(stored);
  const std::int64_t size = weight.layout.blocks.columns;
  bool in_order = divide_up(length, size) == count;
  const auto* group = groups.const_data_ptr<std::int32_t>();
  for (std::int64_t column = 0; column < length; ++column, ++group) {
    if (*group < 0 || *group >= count)
      input.damaged("'", key, "' has the group index ", *group, ", but there are ", count,
                    " groups");
    in_order = in_order && *group == column / size;
  }
  if (!in_order) weight.groups = as_matrix(stored, at::kInt, 1);
}

/// The key of the one scale of fp8 or int8 codes. Despite its name, "scale_inv" multiplies too.
std::string key_of_scale(const SchemeInput& input) {
  const std::string& codes = input.name;
  for (const std::string& key : input.found.keys) {
    for (const char* ending : {"_scale", "_scale_inv", ".scale"}) {
      if (key == codes + ending) return key;
    }
    for (const char* own_name : {"scale_weight", "qscale_weight", "scale", "scales"}) {
      if (key == key_beside(codes, own_name)) return key;
    }
  }
  input.undecodable("nothing says whether '", input.found.keys[1], "' multiplies or divides it");
}

/// fp8 or int8 codes in the shape of the values.
ScaledWeight describe_bytes(SchemeInput& input) {
  const LazyTensor codes = input.take(input.name);
  const at::ScalarType dtype = codes.scalar_type();
  // Other methods keep two 4-bit codes in an int8, or shuffle them for a kernel.
  if (dtype == at::kChar) input.require_method({kCompressedTensors});
  input.require_method({"", "fp8", "fbgemm_fp8", "modelopt", kCompressedTensors});
  const std::string key = key_of_scale(input);
  const LazyTensor scales = input.take(key);
  const bool are_exponents = scales.scalar_type() == at::kFloat8_e8m0fnu ||
                             (scales.scalar_type() == at::kByte && input.config.method == "fp8");
  if (!are_exponents) require_float_scales(scales);
  const ScaledLayout layout{dtype_name(dtype) + " scaled", Shape(codes.sizes()),
                            table_of_dtype(dtype),
                            fit_blocks(input, codes.sizes(), key, scales.sizes())};
  const std::int64_t rows = rows_of_scales(scales, layout);
  ScaledWeight weight{layout, as_matrix(codes, at::kByte, codes.nbytes() / codes.sizes().back()),
                      as_matrix(scales, are_exponents ? at::kByte : scales.scalar_type(), rows)};
  const std::string zeros = input.name + "_zero_point";
  if (input.config.needs_zeros || input.tensors.contains(zeros))
    weight.zeros = as_matrix(input.take(zeros, dtype, scales.sizes()), at::kByte, rows);
  take_groups(input, input.name + "_g_idx", weight);
  return weight;
}

/// compressed-tensors' "pack-quantized": integers of any width, packed along K.
ScaledWeight describe_packed_integers(SchemeInput& input) {
  input.require_method({kCompressedTensors});
  const LazyTensor codes = input.take(input.found.name);
  input.name = key_beside(input.name, "weight");
  const LazyTensor scales = input.take(input.name + "_scale");
  require_float_scales(scales);
  const LazyTensor stored_shape = input.take(input.name + "_shape");
  if (codes.dim() < 2 || stored_shape.sizes() != at::IntArrayRef(codes.dim()))
    input.damaged("'", input.name, "_shape' does not have a size for each of its dimensions");
  const at::Tensor shape = read_here(stored_shape).to(at::kLong);
  const Shape sizes(shape.data_ptr<std::int64_t>(), shape.data_ptr<std::int64_t>() + codes.dim());
  const std::int64_t words = codes.sizes().back();
  int bits = 0;
  for (const std::int64_t named : input.config.bits) {
    if (named > 8 || sizes.back() < 1 || sizes.back() > 32 * words) continue;
    if (divide_up(sizes.back() * named, 32) != words) continue;
    if (bits != 0 && bits != named) input.undecodable("several num_bits of its config fit it");
    bits = static_cast<int>(named);
  }
  if (bits == 0 || !std::equal(sizes.begin(), sizes.end() - 1, codes.sizes().begin())) {
    input.damaged("its shape ", codes.sizes(), " does not hold the values of shape ",
                  at::IntArrayRef(sizes), " with the num_bits that config.json names");
  }
  const ScaledLayout layout{text("int", bits, " scaled"), sizes, table_of_integers(bits),
                            fit_blocks(input, sizes, input.name + "_scale", scales.sizes())};
  const std::int64_t rows = rows_of_scales(scales, layout);
  ScaledWeight weight{layout, as_matrix(codes, at::kByte, codes.nbytes() / (4 * words)),
                      as_matrix(scales, scales.scalar_type(), rows)};
  const std::string zeros = input.name + "_zero_point";
  if (input.config.needs_zeros || input.tensors.contains(zeros)) {
    if (sizes.size() > 2 || layout.blocks.rows > 1)
      input.undecodable("zero points are supported only for the rows or groups of one matrix");
    const Shape packed{divide_up(rows * bits, 32), weight.scales.sizes()[1]};
    weight.zeros = unpacked_zeros(input.take(zeros, at::kInt, packed).transpose(0, 1), bits, rows,
                                  ZeroCoding::kPlain);
  }
  take_groups(input, input.name + "_g_idx", weight);
  return weight;
}

/// The width of GPTQ's codes. A config may give some layers another than the one it names.
int gptq_bits(const SchemeInput& input, const std::string& zeros_key, std::int64_t rows) {
  const LazyTensor* zeros = input.tensors.find(zeros_key);
  const bool shapes_tell = input.tensors.contains(key_beside(zeros_key, "g_idx")) &&
                           zeros != nullptr && zeros->dim() == 2;
  for (const int bits : {2, 3, 4, 8}) {
    if (shapes_tell && zeros->sizes()[1] * 32 == rows * bits) return bits;
  }
  const std::int64_t named = input.config.bits[0];
  if (named != 2 && named != 3 && named != 4 && named != 8)
    input.undecodable("GPTQ with ", named, " bits is not supported");
  return static_cast<int>(named);
}

/// Both store every tensor transposed, and under the same names. GPTQ packs its codes along K and
/// AWQ along N. GPTQ's first version stores each zero less one.
ScaledWeight describe_gptq_or_awq(SchemeInput& input) {
  input.require_method({"gptq", "awq"});
  const QuantisationConfig& config = input.config;
  const bool is_awq = config.method == "awq";
  const bool is_v2 = !is_awq && config.variant == "gptq_v2";
  if (!is_v2 && !config.variant.empty() && config.variant != (is_awq ? "gemm" : "gptq"))
    input.undecodable("the variant '", config.variant, "' of ", config.method, " is not supported");
  if (is_awq && config.bits[0] != 4) input.undecodable("AWQ is supported only with 4 bits");
  const LazyTensor codes = input.take(input.found.name);
  input.name = key_beside(input.name, "weight");
  const auto key = [&](const char* own_name) { return key_beside(input.name, own_name); };
  if (codes.dim() != 2 || (is_awq && codes.sizes()[0] % 8 != 0))
    input.undecodable("codes of shape ", codes.sizes(), " are not supported");
  const std::int64_t rows = codes.sizes()[1] * (is_awq ? 8 : 1);
  const int bits = is_awq ? 4 : gptq_bits(input, key("qzeros"), rows);
  const std::int64_t length = is_awq ? codes.sizes()[0] : codes.sizes()[0] * 32 / bits;
  const std::int64_t group_size = config.blocks[0][1] == 0 ? length : config.blocks[0][1];
  const LazyTensor any_scales = input.take(key("scales"));
  require_float_scales(any_scales);
  // Group indices make the group size needless, and a config may give some layers another.
  const bool has_indices = input.tensors.contains(key("g_idx")) && any_scales.dim() == 2;
  const std::int64_t groups = has_indices ? any_scales.sizes()[0] : divide_up(length, group_size);
  const LazyTensor scales = input.take(key("scales"), any_scales.scalar_type(), {groups, rows});
  const LazyTensor zeros =
      input.take(key("qzeros"), at::kInt, {groups, divide_up(rows * bits, 32)});
  const ZeroCoding gptq_coding = is_v2 ? ZeroCoding::kPlain : ZeroCoding::kLessOne;
  const bool has_named_size = divide_up(length, group_size) == groups;
  const ScaledLayout layout{
      text(is_awq ? "AWQ" : "GPTQ", " int", bits),
      {rows, length},
      table_of_integers(bits),
      {1, has_named_size ? std::min(group_size, length) : divide_up(length, groups)}};
  ScaledWeight weight{
      layout, is_awq ? awq_rows(codes) : transposed_as_read(codes), transposed_as_read(scales),
      unpacked_zeros(zeros, bits, rows, is_awq ? ZeroCoding::kAwqOrder : gptq_coding)};
  take_groups(input, key("g_idx"), weight);
  return weight;
}

/// bitsandbytes' blocks run on across the ends of rows, and it may quantise their scales in turn.
/// This gives an fp32 scale for each `group_size` values, which divides both a row and a block.
LazyTensor take_absmax(SchemeInput& input, const BitsandbytesState& state, std::int64_t rows,
                       std::int64_t group_size) {
  const std::int64_t groups = state.sizes.back() / group_size;
  const std::int64_t repeats = state.block_size / group_size;
  const std::int64_t blocks = divide_up(rows * groups, repeats);
  const std::int64_t nested = state.nested_block_size;
  std::vector<LazyTensor> parts{
      input.take(input.name + ".absmax", nested > 0 ? at::kByte : at::kFloat, {blocks})};
  if (nested == 0 && repeats == 1) return as_matrix(parts[0], at::kFloat, rows);
  if (nested > 0) {
    parts.push_back(input.take(input.name + ".nested_quant_map", at::kFloat, {256}));
    parts.push_back(
        input.take(input.name + ".nested_absmax", at::kFloat, {divide_up(blocks, nested)}));
  }
  const auto compute = [=, offset = state.nested_offset](RowRange wanted) {
    const auto repeated = [&](const LazyTensor& part, std::int64_t times) {
      const std::int64_t first = wanted.begin * groups / times;
      const at::Tensor places = at::arange(wanted.begin * groups, wanted.end * groups, at::kLong);
      return read_here(part.narrow(0, first, divide_up(wanted.end * groups, times) - first))
          .index_select(0, places.floor_divide(times).sub_(first));
    };
    at::Tensor absmax = repeated(parts[0], repeats);
    if (nested == 0) return absmax;
    absmax = read_here(parts[1]).index_select(0, absmax.to(at::kLong));
    return absmax.mul_(repeated(parts[2], repeats * nested)).add_(offset);
  };
  return computed_tensor(parts[0], at::kFloat, {rows, groups}, compute);
}

/// bitsandbytes' NF4 and FP4. The shape is in JSON text that is stored as a tensor.
ScaledWeight describe_bitsandbytes_nibbles(SchemeInput& input) {
  const LazyTensor codes = input.take(input.name);
  std::string key = input.name + ".quant_state.bitsandbytes__";
  const bool is_fp4 = input.tensors.contains(key + "fp4");
  key += is_fp4 ? "fp4" : "nf4";
  if (!input.tensors.contains(key)) input.undecodable("'", key, "' is missing");
  const LazyTensor stored_state = input.take(key);
  if (stored_state.nbytes() > 64 * 1024) input.damaged("'", key, "' is longer than 64 KiB");
  const at::Tensor json = read_here(stored_state);
  const BitsandbytesState state =
      parse_bitsandbytes_state({static_cast<const char*>(json.data_ptr()), json.nbytes()},
                               text("'", key, "' in ", input.origin));
  if (state.sizes.empty() || state.sizes.back() % 2 != 0)
    input.undecodable("rows of an odd length are not supported");
  // A product of doubles cannot wrap around.
  const double count =
      std::accumulate(state.sizes.begin(), state.sizes.end(), 1.0, std::multiplies<double>());
  if (count != 2 * static_cast<double>(codes.nbytes()))
    input.damaged("its ", codes.nbytes(), " bytes do not hold ", at::IntArrayRef(state.sizes));
  const std::int64_t rows = 2 * codes.nbytes() / state.sizes.back();
  const std::int64_t group_size = std::gcd(state.sizes.back(), state.block_size);
  const ScaledLayout layout{
      .format = is_fp4 ? "bitsandbytes FP4" : "bitsandbytes NF4",
      .sizes = state.sizes,
      .table = floats_of(read_here(input.take(input.name + ".quant_map", at::kFloat, {16}))),
      .blocks = {1, group_size},
      .high_nibble_first = true};
  return {layout, as_matrix(codes, at::kByte, rows), take_absmax(input, state, rows, group_size)};
}

/// bitsandbytes' int8. "SCB" has the largest magnitude of each row.
ScaledWeight describe_bitsandbytes_bytes(SchemeInput& input) {
  const LazyTensor codes = input.take(input.name);
  const std::string order = key_beside(input.name, "weight_format");
  if (input.tensors.contains(order) && read_here(input.take(order)).any().item<bool>())
    input.undecodable("'", order, "' says that it is tiled for a GPU");
  if (codes.dim() != 2) input.damaged("it is not a matrix");
  const std::int64_t rows = codes.sizes()[0];
  const LazyTensor scales = input.take(key_beside(input.name, "SCB"), at::kFloat, {rows});
  const ScaledLayout layout{"bitsandbytes int8",
                            Shape(codes.sizes()),
                            table_of_dtype(at::kChar),
                            {1, codes.sizes()[1]},
                            1.0F / 127};
  return {layout, as_matrix(codes, at::kByte, rows), as_matrix(scales, at::kFloat, rows)};
}

/// gpt-oss's experts, of shape [E, N, K/32, 16]. transformers' parameter has the shape [E, K, N].
ScaledWeight describe_mxfp4(SchemeInput& input) {
  input.require_method({"", "mxfp4"});
  const LazyTensor codes = input.take(input.found.name);
  input.name.resize(input.name.rfind('_'));
  const at::IntArrayRef sizes = codes.sizes();
  if (codes.dim() != 4 || sizes[3] != 16) input.damaged("its shape ", sizes, " is not of blocks");
  const LazyTensor scales = input.take(input.name + "_scales", at::kByte, sizes.slice(0, 3));
  const ScaledLayout layout{
      .format = "MXFP4",
      .sizes = {sizes[0], sizes[1], sizes[2] * 32},
      .table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6},
      .blocks = {1, 32},
      .is_transposed = true};
  return {layout, as_matrix(codes, at::kByte, sizes[0] * sizes[1]),
          as_matrix(scales, at::kByte, sizes[0] * sizes[1])};
}

}  // namespace

ScaledWeight describe_scheme(SchemeInput& input) {
  if (input.config.has_transforms)
    input.undecodable("the transform_config of config.json rotates it, which is not supported");
  const std::string key = input.found.name;
  const std::string_view own_name = last_component(key);
  const at::ScalarType dtype = input.tensors.at(key).scalar_type();
  if (input.tensors.contains(key + ".absmax")) return describe_bitsandbytes_nibbles(input);
  if (dtype == at::kChar && input.tensors.contains(key_beside(key, "SCB")))
    return describe_bitsandbytes_bytes(input);
  if (dtype == at::kInt && own_name == "qweight") return describe_gptq_or_awq(input);
  if (dtype == at::kInt && own_name == "weight_packed") return describe_packed_integers(input);
  if (dtype == at::kByte && (own_name == "gate_up_proj_blocks" || own_name == "down_proj_blocks"))
    return describe_mxfp4(input);
  // Codes under another name, such as torchao's "qdata", leave open what the values are called.
  const bool has_values_name = own_name == "weight" || input.tensors.contains(key + "_scale") ||
                               input.tensors.contains(key + "_scale_inv");
  if (has_values_name && (dtype == at::kChar || c10::isFloat8Type(dtype)))
    return describe_bytes(input);
  if (!input.config.method.empty()) input.require_method({});
  input.undecodable("that scheme is not supported");
}

}  // namespace bigtorch::detail
