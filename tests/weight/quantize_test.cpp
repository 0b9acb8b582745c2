#include "support/gguf.h"
#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

fs::path quantised_file(const TempFolder& folder, const StateDict& tensors,
                        const std::string& method) {
  LazyTensors lazy;
  for (const auto& [name, tensor] : tensors) lazy.set(name, LazyTensor(tensor));
  save_gguf(lazy, folder / "model.gguf", {.quantize = method});
  return folder / "model.gguf";
}

TEST(Quantize, Q8_0GivesTheValuesThatTheGgufPackageGives) {
  const TempFolder folder;
  const StateDict reference = load_state_dict(fixture("gguf/quantised.safetensors"));
  EXPECT_TRUE(identical(
      load_state_dict(quantised_file(folder, {{"w", reference["original"]}}, "q8_0"))["w"],
      reference["q8_0"]));
}

TEST(Quantize, Q4_KIsAsAccurateAsLlamaCpps) {
  // The errors of ggml's quantize_row_q4_K_ref on a million such values, relative to their norm.
  torch::manual_seed(0);
  const at::Tensor normal = torch::randn({64, 1024});
  const std::vector<std::pair<at::Tensor, double>> cases{{normal * 0.02, 0.0713},
                                                         {normal * 1e-5, 0.0937},
                                                         {normal + 5, 0.0241},
                                                         {normal - 5, 0.0145},
                                                         {torch::rand({64, 1024}) * 2 - 1, 0.0546}};
  const TempFolder folder;
  for (const auto& [values, error] : cases) {
    const fs::path path = quantised_file(folder, {{"w", values}, {"zeros", values * 0}}, "Q4_K");
    const StateDict read = load_state_dict(path);
    EXPECT_LT(((read["w"] - values).norm() / values.norm()).item<double>(), error * 1.04);
    EXPECT_FALSE(read["zeros"].any().item<bool>());
    EXPECT_LT(fs::file_size(path), 2 * 256 * 144 + 512);
  }
}

TEST(Quantize, OnlyMatricesOfWholeBlocksAreQuantised) {
  const TempFolder folder;
  const StateDict kept{{"bias", torch::randn({256}, at::kBFloat16)},
                       {"odd", torch::randn({3, 33}, at::kHalf)},
                       {"filters", torch::randn({1, 1, 2, 32})},
                       {"integers", torch::arange(64).view({2, 32})},
                       {"scalar", torch::tensor(2.5)},
                       {"nothing", torch::zeros({0, 32})}};
  EXPECT_TRUE(identical(load_state_dict(quantised_file(folder, kept, "q4_k")), kept));
  // Rows too short for Q4_K get Q8_0.
  const StateDict experts{{"w", torch::randn({96, 3, 5}, at::kBFloat16).permute({2, 1, 0})}};
  const at::Tensor values = load_state_dict(quantised_file(folder, experts, "q4_k"))["w"];
  EXPECT_TRUE(identical(values, load_state_dict(quantised_file(folder, experts, "q8_0"))["w"]));
  EXPECT_TRUE(close(values, experts["w"].to(at::kFloat), 0.02));
}

TEST(Quantize, WhatCannotBeWrittenIsNamedAndLeavesNoFile) {
  const TempFolder folder;
  for (const char* method : {"q8_0", "q4_k"}) {
    for (const float bad : {NAN, -INFINITY, 1e8F}) {
      const at::Tensor values = torch::ones({2, 256});
      values[1][77] = bad;
      EXPECT_ERROR(quantised_file(folder, {{"w", values}}, method), "'w' cannot be quantised");
    }
  }
  EXPECT_ERROR(quantised_file(folder, {}, "q5"), "'q5'", "q8_0 and q4_k");
  EXPECT_ERROR(quantised_file(folder, {{"mask", torch::ones({2}, at::kBool)}}, "q8_0"), "'mask'",
               "bool");
  EXPECT_EQ(folder.list(), Names());
}

TEST(Quantize, AGgufFileKeepsItsMetadataAndValuesWhenItIsRewritten) {
  const TempFolder folder;
  const Checkpoint source(fixture("gguf/types.gguf"));
  save_gguf(source.tensors(), folder / "copy.gguf", {.metadata = source.gguf()});
  auto expected = source.gguf().values();
  expected.erase("general.alignment");
  EXPECT_EQ(Checkpoint(folder / "copy.gguf").gguf().values(), expected);
  EXPECT_TRUE(identical(load_state_dict(folder / "copy.gguf"), load_state_dict(source.path())));
}

TEST(Quantize, ALoadGivesWhatAConvertedFileGivesWhereverTheWeightsAre) {
  SavedMlp saved(256, 4);
  const TempFolder folder;
  for (const auto& [method, row_bytes] : {std::pair("q8_0", 8 * 34), std::pair("q4_k", 144)}) {
    save_gguf(Checkpoint(saved.folder).tensors(), folder / "model.gguf", {.quantize = method});
    nn::Sequential converted = saved.empty();
    load_checkpoint_and_dispatch(*converted, folder / "model.gguf", on_cpu());
    for (LoadOptions options : {on_cpu(), on_disk(), within("100kB")}) {
      options.quantize = method;
      options.offload_folder = folder / "offload";
      EXPECT_TRUE(
          identical(saved.load(options)->forward(saved.input), converted->forward(saved.input)));
      EXPECT_EQ(saved.report.resident_bytes + saved.report.streamed_bytes,
                4 * 256 * (row_bytes + 4));
    }
  }
}

TEST(Quantize, WithAComputeDtypeTheValuesAreNotRoundedToTheFilesDtype) {
  const TempFolder folder;
  const at::Tensor values = torch::randn({8, 64}, at::kBFloat16);
  EXPECT_TRUE(identical(loaded_weight(values, {.compute_dtype = at::kFloat, .quantize = "q8_0"}),
                        load_state_dict(quantised_file(folder, {{"w", values}}, "q8_0"))["w"]));
}

TEST(Quantize, StreamedWeightsAreQuantisedOnceIntoTheOffloadFolder) {
  SavedMlp saved(256, 4);
  const TempFolder folder;
  LoadOptions options = within("100kB");
  options.quantize = "q8_0";
  EXPECT_ERROR(saved.load(options), "quantize", "offload_folder");
  options.device_map = on_disk().device_map;
  options.max_memory = {};
  EXPECT_ERROR(saved.load(options), "quantize", "offload_folder");
  options.offload_folder = folder;
  options.keep_in_fp32_modules = {"0"};
  options.device_map = {
      {"0", "cpu"}, {"1", "cpu"}, {"2", "cpu"}, {"3.bias", "cpu"}, {"3.weight", "disk"}};
  nn::Sequential model = saved.load(options);
  // Reading the checkpoint again would now fail.
  fs::resize_file(saved.folder / "model.safetensors", 0);
  EXPECT_TRUE(close(model->forward(saved.input), saved.output, 0.01));
  EXPECT_TRUE(identical(model->parameters()[0], saved.reference->parameters()[0]));
}

TEST(Quantize, ConvertingTakesBoundedMemory) {
  SKIP_IF_SANITIZED();
  const TempFolder folder;
  // 256 MB of values that take no memory themselves.
  const LazyTensor large(torch::randn({1, 4096}).expand({16384, 4096}));
  EXPECT_LT(memory_growth([&] {
              save_gguf({{"w", large}}, folder / "m.gguf", {.quantize = "q8_0"});
            }),
            60'000'000);
}

}  // namespace
}  // namespace bigtorch
