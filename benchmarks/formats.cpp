// Times `linear` with a weight of each packed format, and prints a table for docs/performance.md.
//
//   bigtorch-bench-formats FOLDER [ROWS...]
//
// FOLDER must not exist. It holds one checkpoint at a time. The codes are random. The formats take
// turns, so each weight comes from memory as a model's do, and a busy moment slows them all alike.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>

#include "kernels/layouts.h"

namespace {

namespace fs = std::filesystem;
using bigtorch::StateDict;

constexpr std::int64_t kRows = 8192;
constexpr std::int64_t kLength = 4096;

/// A weight whose rows have another length gets about as many values, and its times are scaled.
std::int64_t rows_of_length(std::int64_t length) { return kRows * kLength / length / 32 * 32; }

at::Tensor random_bytes(at::IntArrayRef sizes) { return torch::randint(256, sizes, at::kByte); }

at::Tensor random_words(std::int64_t rows, std::int64_t columns) {
  return torch::randint(INT32_MIN, INT32_MAX, {rows, columns}, at::kInt);
}

struct Format {
  std::string name;
  std::shared_ptr<torch::nn::Module> model;
  /// As `linear` takes it.
  at::Tensor weight;
};

/// The weights, each resident in a model of its own.
class Formats {
 public:
  explicit Formats(fs::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const std::vector<Format>& all() const { return all_; }

  /// `config` is what quantization_config holds.
  void add_scheme(const std::string& name, const StateDict& tensors,
                  const std::string& config = "") {
    bigtorch::LazyTensors lazy;
    for (const auto& [key, tensor] : tensors) lazy.set(key, bigtorch::LazyTensor(tensor));
    bigtorch::save_tensors(lazy, folder_);
    if (!config.empty())
      std::ofstream(folder_ / "config.json") << R"({"quantization_config": {)" << config << "}}";
    load(name);
  }

  template <class Layout>
  void add_gguf(const std::string& name, std::uint32_t type) {
    const at::Tensor blocks = random_bytes({kRows * kLength / Layout::kValues, Layout::kBytes});
    // The scales get an ordinary size.
    for (const int at : {Layout::kScaleAt, Layout::kOffsetAt}) {
      if (at >= 0) blocks.select(1, at + 1).fill_(0x14);
    }
    if (Layout::kScaleIsExponent) blocks.select(1, 0).fill_(120);
    std::string header = "GGUF";
    const auto append = [&](auto... numbers) {
      (header.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
    };
    // Version 3, one tensor and no keys, and then the tensor's name, shape, type and offset.
    append(std::uint32_t{3}, std::int64_t{1}, std::int64_t{0}, std::int64_t{1}, 'w');
    append(std::uint32_t{2}, kLength, kRows, type, std::int64_t{0});
    header.resize((header.size() + 31) / 32 * 32);
    fs::create_directories(folder_);
    (std::ofstream(folder_ / "model.gguf") << header)
        .write(static_cast<const char*>(blocks.data_ptr()), blocks.numel());
    load(name);
  }

 private:
  void load(const std::string& name) {
    const bigtorch::Checkpoint checkpoint(folder_);
    const auto& [key, tensor] = *checkpoint.tensors().begin();
    const auto model = std::make_shared<torch::nn::Module>();
    model->register_parameter("w", torch::empty(tensor.sizes(), at::kMeta));
    bigtorch::LoadOptions options{.device_map = {{"", "cpu"}}, .compute_dtype = at::kFloat};
    options.rules = {bigtorch::rules::rename(key, "w")};
    bigtorch::load_checkpoint_and_dispatch(model, folder_, options);
    const at::Tensor weight = model->parameters()[0];
    const at::Tensor matrix = weight.dim() == 3 ? weight[0].t() : weight;
    const std::int64_t length = matrix.size(1);
    all_.push_back(
        {length == kLength ? name : c10::str(name, ", rows of ", length), model, matrix});
    fs::remove_all(folder_);
  }

  fs::path folder_;
  std::vector<Format> all_;
};

struct Integers {
  int bits;
  int group;
  std::int64_t length = kLength;
  bool is_shuffled = false;
};

void add_gptq_or_awq(Formats& formats, const std::string& method, const Integers& kind) {
  const auto [bits, group, length, is_shuffled] = kind;
  const std::int64_t rows = rows_of_length(length);
  const std::int64_t groups = (length + group - 1) / group;
  StateDict tensors{{"x.qweight", method == "awq" ? random_words(length, rows / 8)
                                                  : random_words(length * bits / 32, rows)},
                    {"x.qzeros", random_words(groups, rows * bits / 32)},
                    {"x.scales", torch::rand({groups, rows}, at::kHalf)}};
  if (is_shuffled) tensors.set("x.g_idx", torch::randperm(length, at::kInt).floor_divide(group));
  formats.add_scheme(c10::str(method == "awq" ? "AWQ, " : "GPTQ, ", bits, " bits, groups of ",
                              group, is_shuffled ? " in activation order" : ""),
                     tensors,
                     c10::str(R"("quant_method": ")", method, R"(", "bits": )", bits,
                              R"(, "group_size": )", group));
}

void add_gptq_and_awq(Formats& formats) {
  for (const int group : {128, 32}) add_gptq_or_awq(formats, "awq", {4, group});
  for (const Integers& kind :
       {Integers{4, 128}, {4, 32}, {4, 16}, {8, 128}, {3, 128}, {2, 32}, {2, 16}})
    add_gptq_or_awq(formats, "gptq", kind);
  for (const auto& [bits, group] : {std::pair(4, 128), {4, 32}, {8, 128}, {3, 128}})
    add_gptq_or_awq(formats, "gptq", {bits, group, kLength, /*is_shuffled=*/true});
  for (const std::int64_t length : {576, 960, 1408, 2880, 4304, 11008, 13696})
    add_gptq_or_awq(formats, "gptq", {4, 128, length});
}

/// Normal values, which repeat since LibTorch makes them slowly.
at::Tensor random_values(at::ScalarType dtype, std::int64_t length = kLength) {
  const at::Tensor bytes = torch::randn({32, length}).to(dtype).view(at::kByte);
  return bytes.repeat({rows_of_length(length) / 32, 1}).view(dtype);
}

void add_fp8(Formats& formats, const std::string& name, at::ScalarType dtype,
             std::int64_t length = kLength) {
  formats.add_scheme("fp8 " + name, {{"x.weight", random_values(dtype, length)},
                                     {"x.weight_scale", torch::rand({rows_of_length(length), 1})}});
}

void add_nf4(Formats& formats, std::int64_t length) {
  const std::int64_t rows = rows_of_length(length);
  const std::string state =
      c10::str(R"({"quant_type": "nf4", "blocksize": 64, "shape": [)", rows, ", ", length, "]}");
  formats.add_scheme(
      "NF4", {{"x.weight", random_bytes({rows * length / 2, 1})},
              {"x.weight.absmax", torch::rand({rows * length / 64})},
              {"x.weight.quant_map",
               torch::tensor({-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734,
                              -0.09105004, 0.0, 0.0795803, 0.1609302, 0.2461123, 0.3379152,
                              0.4407098, 0.562617, 0.7229568, 1.0})},
              {"x.weight.quant_state.bitsandbytes__nf4",
               torch::tensor(std::vector<std::uint8_t>(state.begin(), state.end()), at::kByte)}});
}

void add_other_schemes(Formats& formats) {
  for (const std::int64_t length : {4096, 576, 4304})
    add_fp8(formats, "e4m3", at::kFloat8_e4m3fn, length);
  formats.add_scheme("fp8 e4m3, blocks of 128 × 128",
                     {{"x.weight", random_values(at::kFloat8_e4m3fn)},
                      {"x.weight_scale_inv", torch::rand({kRows / 128, kLength / 128})}},
                     R"("quant_method": "fp8", "weight_block_size": [128, 128])");
  add_fp8(formats, "e5m2", at::kFloat8_e5m2);
  add_fp8(formats, "e4m3fnuz", at::kFloat8_e4m3fnuz);
  add_fp8(formats, "e5m2fnuz", at::kFloat8_e5m2fnuz);
  formats.add_scheme("int8",
                     {{"x.weight", random_values(at::kChar)}, {"x.SCB", torch::rand({kRows})}});
  for (const int bits : {4, 6}) {
    formats.add_scheme(
        c10::str("compressed-tensors, ", bits, " bits, groups of 128"),
        {{"x.weight_packed", random_words(kRows, kLength * bits / 32)},
         {"x.weight_shape", torch::tensor({kRows, kLength})},
         {"x.weight_scale", torch::rand({kRows, kLength / 128}, at::kBFloat16)}},
        c10::str(R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": )",
                 R"({"type": "int", "strategy": "group", "group_size": 128, "num_bits": )", bits,
                 "}}}"));
  }
  for (const std::int64_t length : {4096, 576, 4304}) add_nf4(formats, length);
  formats.add_scheme(
      "MXFP4 of gpt-oss",
      {{"x.down_proj_blocks", random_bytes({1, kRows, kLength / 32, 16})},
       {"x.down_proj_scales", torch::full({1, kRows, kLength / 32}, 120, at::kByte)}});
  formats.add_scheme("bf16 under `compute_dtype`", {{"w", random_values(at::kBFloat16)}});
  formats.add_scheme("fp16 under `compute_dtype`", {{"w", random_values(at::kHalf)}});
}

/// For each format, the median milliseconds of a product with this many rows.
std::vector<double> time_in_turns(const std::vector<Format>& formats, std::int64_t rows) {
  std::map<std::int64_t, at::Tensor> inputs;
  for (const Format& format : formats)
    inputs[format.weight.size(1)] = torch::randn({rows, format.weight.size(1)});
  std::vector<std::vector<double>> times(formats.size());
  for (std::int64_t round = 0; round < 100 / (rows + 1) + 3; ++round) {
    for (std::size_t i = 0; i < formats.size(); ++i) {
      const at::Tensor& weight = formats[i].weight;
      const at::Tensor& input = inputs[weight.size(1)];
      const auto start = std::chrono::steady_clock::now();
      (void)torch::linear(input, weight);
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      times[i].push_back(time.count() * kRows * kLength / static_cast<double>(weight.numel()));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::sort(own.begin(), own.end());
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 2 || fs::exists(arguments[1])) {
    std::fputs("usage: bigtorch-bench-formats NEW_FOLDER [ROWS...]\n", stderr);
    return 2;
  }
  const torch::NoGradGuard no_grad;
  Formats formats(arguments[1]);
#define ADD_GGUF(Layout, number) \
  formats.add_gguf<bigtorch::detail::kernels::Layout>(#Layout, number);
  BIGTORCH_BLOCK_TYPES(ADD_GGUF)
#undef ADD_GGUF
  add_gptq_and_awq(formats);
  add_other_schemes(formats);

  const std::vector<Format>& all = formats.all();
  std::vector<std::vector<double>> columns{time_in_turns(all, 1)};
  std::string rule = "|---|---|---|";
  std::printf("| Format | Times Q8_0 | 1 row |");
  for (int i = 2; i < count; ++i, rule += "---|") {
    columns.push_back(time_in_turns(all, std::max(std::stoi(arguments[i]), 1)));
    std::printf(" %s rows |", arguments[i]);
  }
  std::printf("\n%s\n", rule.c_str());
  const auto q8 = std::find_if(all.begin(), all.end(),
                               [](const Format& format) { return format.name == "Q8_0"; }) -
                  all.begin();
  for (std::size_t i = 0; i < all.size(); ++i) {
    std::printf("| %s | %.2f |", all[i].name.c_str(), columns[0][i] / columns[0][q8]);
    for (const std::vector<double>& column : columns) std::printf(" %.2f |", column[i]);
    std::puts("");
  }
  return 0;
}
