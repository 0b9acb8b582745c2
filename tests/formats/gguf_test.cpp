#include "support/gguf.h"

namespace bigtorch {
namespace {

fs::path gguf_fixture(const std::string& name) { return fixture("gguf") / name; }

/// transformers gives every tensor as fp32.
StateDict gguf_as_floats(const fs::path& path) {
  return load_state_dict(path, {.dtype = at::kFloat});
}

TEST(Gguf, EveryTypeDecodesToTheBitsThatTheGgufPackageGives) {
  EXPECT_TRUE(identical(load_state_dict(gguf_fixture("types.gguf")),
                        load_state_dict(gguf_fixture("types.safetensors"))));
}

TEST(Gguf, AnyViewOfAQuantisedTensorReadsAsThatViewOfItsValues) {
  const TempFolder folder;
  const Checkpoint checkpoint(GgufBuilder().tensor("w", kQ4_K, {3, 200, 512}).write(folder));
  const LazyTensor& lazy = checkpoint.at("w");
  const at::Tensor values = lazy.read();
  EXPECT_TRUE(identical(lazy.narrow(1, 7, 100).narrow(2, 5, 301).read(),
                        values.narrow(1, 7, 100).narrow(2, 5, 301)));
  EXPECT_TRUE(
      identical(lazy.transpose(1, 2).read(at::kHalf), values.transpose(1, 2).to(at::kHalf)));
  EXPECT_TRUE(
      identical(lazy.narrow(0, 2, 1).narrow(1, 199, 1).read(), values[2][199].view({1, 1, -1})));
}

TEST(Gguf, MetadataKeepsItsValuesAndTypes) {
  using Integer = std::int64_t;
  const Checkpoint checkpoint(gguf_fixture("types.gguf"));
  const std::map<std::string, GgufValue> expected{{"general.architecture", std::string("sample")},
                                                  {"general.alignment", Integer{64}},
                                                  {"u8", Integer{128}},
                                                  {"u16", Integer{32768}},
                                                  {"u32", Integer{2147483648}},
                                                  {"u64", Integer{INT64_MAX}},
                                                  {"i8", Integer{INT8_MIN}},
                                                  {"i16", Integer{INT16_MIN}},
                                                  {"i32", Integer{INT32_MIN}},
                                                  {"i64", Integer{INT64_MIN}},
                                                  {"f32", 0.25},
                                                  {"f64", 0.1},
                                                  {"flag", true},
                                                  {"text", std::string("naïve")},
                                                  {"integers", std::vector<Integer>{1, -2, 3}},
                                                  {"floats", std::vector<double>{0.5, -1.5}},
                                                  {"texts", Names{"a", "", "Ġb"}}};
  EXPECT_EQ(checkpoint.gguf().values(), expected);
  EXPECT_EQ(checkpoint.gguf().at<double>("f32"), 0.25);
  EXPECT_EQ(checkpoint.gguf().find<bool>("absent"), nullptr);
  EXPECT_ERROR(checkpoint.gguf().at<bool>("absent"), "types.gguf", "'absent'");
  EXPECT_ERROR(checkpoint.gguf().find<Integer>("text"), "'text' as text", "an integer");
}

TEST(Gguf, KnownArchitecturesGetTheNamesAndRowsThatTransformersGives) {
  for (const std::string name : {"llama", "qwen2", "qwen3"}) {
    EXPECT_TRUE(identical(gguf_as_floats(gguf_fixture(name + ".gguf")),
                          load_state_dict(gguf_fixture(name + ".safetensors"))))
        << name;
  }
}

TEST(Gguf, PartOfAHeadOfLlamasQueriesCanBeRead) {
  const std::string name = "model.layers.0.self_attn.q_proj.weight";
  EXPECT_TRUE(identical(Checkpoint(gguf_fixture("llama.gguf")).at(name).narrow(0, 5, 13).read(),
                        load_state_dict(gguf_fixture("llama.safetensors"))[name].narrow(0, 5, 13)));
}

TEST(Gguf, LlamasQueryBiasIsReorderedWithItsRows) {
  const TempFolder folder;
  const fs::path path = GgufBuilder()
                            .value("general.architecture", "llama")
                            .value("llama.attention.head_count", 2)
                            .tensor("blk.3.attn_q.bias", torch::arange(8.0))
                            .write(folder);
  EXPECT_TRUE(identical(
      load_state_dict(path),
      {{"model.layers.3.self_attn.q_proj.bias", torch::tensor({0., 2., 1., 3., 4., 6., 5., 7.})}}));
  EXPECT_TRUE(identical(Checkpoint(path, {.keep_gguf_names = true}).at("blk.3.attn_q.bias").read(),
                        torch::arange(8.0)));
}

TEST(Gguf, ASplitModelOpensFromAnyPartOrItsFolder) {
  const TempFolder folder;
  for (const char* part : {"1", "2", "3"}) {
    const std::string name = std::string("split-0000") + part + "-of-00003.gguf";
    fs::copy(gguf_fixture(name), folder / name);
  }
  const StateDict whole = load_state_dict(gguf_fixture("llama.gguf"));
  for (const fs::path& path : {folder.path, folder / "split-00003-of-00003.gguf"}) {
    EXPECT_TRUE(identical(load_state_dict(path), whole));
    EXPECT_EQ(Checkpoint(path).shards().size(), 3);
    EXPECT_EQ(Checkpoint(path).gguf().at<std::string>("general.architecture"), "llama");
  }
  fs::rename(folder / "split-00002-of-00003.gguf", folder / "renamed.gguf");
  EXPECT_ERROR(Checkpoint(folder / "renamed.gguf"), "part 2", "-00002-of-00003.gguf");
  EXPECT_ERROR(Checkpoint(folder / "split-00001-of-00003.gguf"), "00002-of-00003.gguf is missing");
  fs::copy(folder / "split-00003-of-00003.gguf", folder / "split-00002-of-00003.gguf");
  EXPECT_ERROR(Checkpoint(folder / "split-00001-of-00003.gguf"), "00002-of", "not the part");
}

TEST(Gguf, EveryTruncationIsFoundInTheHeader) {
  const TempFolder folder;
  const std::string whole = GgufBuilder().value("key", "text").tensor("w", kQ8_0, {16, 32}).bytes();
  for (std::size_t length = 4; length < whole.size(); length += length < 100 ? 5 : 181)
    EXPECT_ERROR(Checkpoint(folder.write("m.gguf", whole.substr(0, length))), "m.gguf",
                 "truncated");
  EXPECT_ERROR(Checkpoint(folder.write("m.gguf", whole.substr(0, whole.size() - 1))), "'w'");
}

TEST(Gguf, ADamagedTensorIsNamed) {
  const TempFolder folder;
  const std::string data(576, '\0');
  const auto with = [&](std::uint32_t type, at::IntArrayRef sizes,
                        std::optional<std::uint64_t> offset = {}, const char* name = "bad") {
    return Checkpoint(GgufBuilder()
                          .tensor("good", kQ4_K, {1, 256})
                          .tensor(name, type, sizes, data, offset)
                          .write(folder));
  };
  EXPECT_EQ(with(kQ4_K, {4, 256}).tensors().size(), 2);
  EXPECT_EQ(with(kQ4_K, {0, 256}).at("bad").read().sizes(), at::IntArrayRef({0, 256}));
  EXPECT_ERROR(with(16, {1, 256}), "'bad' as IQ2_XXS", "not supported");
  EXPECT_ERROR(with(77, {1, 256}), "'bad'", "unknown type 77");
  EXPECT_ERROR(with(kQ4_K, {8, 32}), "'bad'", "blocks of 256");
  EXPECT_ERROR(with(kQ4_K, {}), "'bad'", "blocks of 256");
  EXPECT_ERROR(with(kQ4_K, {5, 256}), "'bad'", "truncated");
  EXPECT_ERROR(with(kQ4_K, {1LL << 40, 1LL << 40}), "'bad'", "absurd shape");
  EXPECT_ERROR(with(kQ4_K, {-1, 256}), "'bad'", "absurd shape");
  EXPECT_ERROR(with(kQ4_K, {1, 256}, 128), "'bad' overlaps");
  EXPECT_ERROR(with(kQ4_K, {1, 256}, 161), "'bad'", "misaligned");
  EXPECT_ERROR(with(kQ4_K, {1, 256}, -32), "'bad'", "offset");
  EXPECT_ERROR(with(kQ4_K, {1, 256}, {}, "good"), "'good' twice");
  EXPECT_ERROR(Checkpoint(GgufBuilder()
                              .value("general.architecture", "llama")
                              .value("llama.attention.head_count", 3)
                              .tensor("blk.0.attn_k.weight", kQ8_0, {8, 32})
                              .write(folder)),
               "'blk.0.attn_k.weight'", "3 heads");
}

TEST(Gguf, ADamagedOrOversizedHeaderIsRefusedWithItsCause) {
  const TempFolder folder;
  const auto open = [&](const std::string& bytes) { return Checkpoint(folder.write("m", bytes)); };
  const auto array = [](std::uint32_t kind, std::uint64_t count) {
    return GgufBuilder().value("k", 9, GgufBuilder::raw(kind) + GgufBuilder::raw(count)).bytes();
  };
  EXPECT_ERROR(open(GgufBuilder().bytes(1)), "version 1");
  EXPECT_ERROR(open(GgufBuilder().bytes(3 << 24)), "big-endian");
  EXPECT_ERROR(open(GgufBuilder().value("k", 13, "").bytes()), "'k'", "unknown type 13");
  EXPECT_ERROR(open(GgufBuilder().value("k", 1).value("k", 2).bytes()), "'k'", "second value");
  EXPECT_ERROR(open(GgufBuilder().value("general.alignment", 0).bytes()), "general.alignment");
  EXPECT_ERROR(open(array(9, 1)), "'k'", "array of arrays");
  EXPECT_ERROR(open(array(0, 5'000'001)), "'k'", "5,000,000 elements");
  EXPECT_ERROR(open(GgufBuilder().bytes().replace(8, 8, 8, '\x7f')), "1,000,000 tensors");
  EXPECT_ERROR(open(GgufBuilder().bytes().replace(16, 8, 8, '\x7f')), "100,000 keys");
  const fs::path huge =
      GgufBuilder().value("k", 8, GgufBuilder::raw(std::uint64_t{100'000'000})).write(folder);
  fs::resize_file(huge, 200'000'000);
  EXPECT_ERROR(Checkpoint(huge), "'k'", "100,000,000 bytes");
}

}  // namespace
}  // namespace bigtorch
