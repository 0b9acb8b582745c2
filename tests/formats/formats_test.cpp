#include "support/models.h"
#include "support/process.h"

namespace bigtorch {

TEST(Formats, EveryWayToStoreTheSampleReadsTheSame) {
  int files = 0;
  for (const auto& entry : fs::directory_iterator(fixture("sample"))) {
    EXPECT_TRUE(identical(load_state_dict(entry.path()), sample())) << entry.path();
    ++files;
  }
  EXPECT_EQ(files, 21);
  EXPECT_EQ(Checkpoint(fixture("sample/metadata.safetensors")).metadata().at("note"), "hello");
}

TEST(Formats, EveryDtypeKeepsItsBytes) {
  const at::Tensor raw = torch::arange(16, at::kByte);
  const TempFolder rewritten;
  save_tensors(Checkpoint(fixture("dtypes.pt")).tensors(), rewritten);
  for (const fs::path& file :
       {fixture("dtypes.safetensors"), fixture("dtypes.pt"), rewritten.path}) {
    const StateDict tensors = load_state_dict(file);
    EXPECT_EQ(tensors.size(), 20U);
    for (const auto& [name, tensor] : tensors) {
      EXPECT_TRUE(
          identical(tensor, name == "bool" ? raw.remainder(2).eq(1) : raw.view(parse_dtype(name))))
          << name;
    }
  }
}

TEST(Formats, SharedStoragesOffsetsAndStrides) {
  const at::Tensor base = torch::arange(24.0).view({4, 6});
  const StateDict views{{"base", base},
                        {"t", base.t()},
                        {"part", base.slice(0, 1).slice(1, 0, 6, 2)},
                        {"wide", base[0].expand({3, 6})}};
  for (const char* file : {"views.pt", "views_legacy.pt"}) {
    EXPECT_TRUE(identical(load_state_dict(fixture(file)), views));
    EXPECT_TRUE(identical(
        Checkpoint(fixture(file)).at("t").narrow(0, 2, 3).narrow(1, 1, 2).read(at::kDouble),
        base.t().narrow(0, 2, 3).narrow(1, 1, 2).to(at::kDouble)));
  }
}

TEST(Formats, SeveralSetsOfWeightsNeedAKey) {
  const fs::path file = fixture("model_and_ema.pt");
  EXPECT_ERROR(Checkpoint(file), "ema, model", "'key'");
  EXPECT_TRUE(identical(load_state_dict(file, {.key = "ema"}), sample()));
  EXPECT_EQ(Checkpoint(file, {.key = ""}).tensors().size(), 8U);
  EXPECT_ERROR(Checkpoint(file, {.key = "net"}), "'net'", "ema, model");
}

TEST(Formats, SparseAndQuantisedTensorsAreRefusedByName) {
  EXPECT_ERROR(Checkpoint(fixture("sparse.pt")), "'adjacency'", "is a sparse");
  EXPECT_ERROR(Checkpoint(fixture("quantised.pt")), "'packed'", "is a quantised");
}

TEST(Formats, APickleRunsNothing) {
  EXPECT_TRUE(identical(load_state_dict(fixture("runs_code.pt")), sample()));
  EXPECT_FALSE(fs::exists("made-by-a-pickle"));
}

TEST(Formats, LibTorchsOwnArchives) {
  const ModelForTest model;
  const TempFolder folder;
  torch::save(model, (folder / "model.pt").string());
  EXPECT_TRUE(identical(load_state_dict(folder), state_dict(model)));
  EXPECT_TRUE(identical(load_state_dict(fixture("model_for_test/script.pt")),
                        load_state_dict(fixture("model_for_test/pt_model.bin"))));
}

TEST(Formats, AcceleratesOffloadFolder) {
  const StateDict tensors = load_state_dict(fixture("offload"));
  EXPECT_EQ(tensors.size(), 3U);
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(identical(tensor, sample().at(name)));

  const TempFolder folder;
  folder.copy(fixture("offload"));
  fs::resize_file(folder / "layer.weight.dat", 5);
  EXPECT_ERROR(Checkpoint(folder), "layer.weight.dat", "truncated");

  fs::copy(fixture("sample/plain.safetensors"), folder);
  folder.write("index.json",
               R"({"w": {"safetensors_file": "plain.safetensors", "weight_name": "steps"}})");
  EXPECT_TRUE(identical(load_state_dict(folder), {{"w", torch::tensor(7)}}));
}

TEST(Formats, WhatIsNotACheckpointIsNamed) {
  const TempFolder folder;
  const std::map<std::string, std::string> files{
      {"empty", ""},
      {"LFS", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"},
      {"HTML", "\n<!DOCTYPE html>\n<html></html>"},
      {"GGUF version", "GGUF and more bytes"}};
  for (const auto& file : files)
    EXPECT_ERROR(Checkpoint(folder.write("w.bin", file.second)), "w.bin", file.first);
  EXPECT_ERROR(Checkpoint(folder / "absent.bin"), "absent.bin", "does not exist");
}

TEST(Formats, EveryTruncationIsFoundInTheHeaders) {
  const TempFolder folder;
  for (const char* name : {"plain.safetensors", "zip_2.pt", "legacy_2.pt"}) {
    const std::string whole = read_bytes(fixture("sample") / name);
    for (std::size_t length = 20; length < whole.size(); length += whole.size() / 23) {
      EXPECT_ERROR(Checkpoint(folder.write(name, whole.substr(0, length))), name, "truncated");
    }
  }
}

TEST(Formats, SafetensorsDefects) {
  const TempFolder folder;
  const auto entry = [](const std::string& name, int begin, int end,
                        const std::string& shape = "[2]", const std::string& dtype = "U8") {
    return c10::str('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                    R"(,"data_offsets":[)", begin, ",", end, "]}");
  };
  const std::map<std::string, std::string> headers{
      {"overlaps", entry("a", 0, 2) + "," + entry("b", 1, 3)},
      {"hole", entry("a", 2, 4)},
      {"follow its last", entry("a", 0, 2)},
      {"twice", entry("a", 0, 2) + "," + entry("a", 2, 4)},
      {"its shape takes", entry("a", 0, 4)},
      {"absurd", entry("a", 0, 4, "[4294967296,4294967296]")},
      {"malformed", entry("a", 0, 4, "[-4]")},
      {"F6_E2M3", entry("a", 0, 4, "[4]", "F6_E2M3")},
      {"'\\x1b[2J'", entry("\\u001b[2J", 0, 4)},
      {"not valid JSON", "\"a\":"}};
  for (const auto& header : headers) {
    EXPECT_ERROR(Checkpoint(folder.write("m.safetensors",
                                         safetensors_file("{" + header.second + "}", "abcd"))),
                 "m.safetensors", header.first);
  }
  const auto unaligned = folder.write(
      "m.safetensors", safetensors_file("{" + entry("a", 0, 4, "[]", "I32") + "} ", "\1\1\1\1"));
  EXPECT_EQ(Checkpoint(unaligned).at("a").read().item<int>(), 0x01010101);
}

TEST(Formats, AbsurdClaimsAreRefusedInLittleMemory) {
  SKIP_IF_SANITIZED();
  const TempFolder folder;
  const std::string legacy = read_bytes(fixture("sample/legacy_2.pt")).substr(0, 15);
  const std::vector<fs::path> files{
      folder.write("length", std::string(7, '\xff') + "\x0f{}"),
      folder.write("nested", safetensors_file("{\"a\":" + std::string(5'000'000, '['))),
      folder.write("index", "{\"metadata\":" + std::string(5'000'000, '[')),
      folder.write("memo", legacy + "Nr\xff\xff\xff\xff."),
      folder.write("string", legacy + "\x8d" + std::string(8, '\x7f')),
      folder.write("tuples", legacy + ")" + std::string(10'000'000, '\x85'))};
  for (const auto& file : files) {
    EXPECT_LT(memory_growth([&] { EXPECT_ERROR(Checkpoint(file), file.string()); }), 200'000'000)
        << file;
  }
}

}  // namespace bigtorch
