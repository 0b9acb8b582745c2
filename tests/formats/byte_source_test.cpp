#include <atomic>

#include "formats/traps.h"
#include "support/faults.h"

namespace bigtorch {
namespace {

/// Keeps its bytes inverted, so that nothing can use them without calling read().
class ScrambledSource : public ByteSource {
 public:
  ScrambledSource(std::string bytes, std::string name)
      : bytes_(std::move(bytes)), name_(std::move(name)) {
    for (char& byte : bytes_) byte = static_cast<char>(~byte);
  }
  explicit ScrambledSource(const fs::path& file)
      : ScrambledSource(read_bytes(file), file.filename()) {}

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    if (fault) fault();
    for (std::byte& byte : out) byte = ~static_cast<std::byte>(bytes_.at(offset++));
    bytes_read += std::ssize(out);
  }
  [[nodiscard]] std::int64_t size() const override { return std::ssize(bytes_); }
  [[nodiscard]] const std::string& name() const override { return name_; }

  std::function<void()> fault;
  mutable std::atomic<std::int64_t> bytes_read = 0;

 private:
  std::string bytes_;
  std::string name_;
};

std::shared_ptr<ScrambledSource> scrambled(const fs::path& file) {
  return std::make_shared<ScrambledSource>(file);
}

/// Counts the library's writes to any file.
struct WriteCounter {
  std::atomic<int> writes = 0;
  faults::Inject hook{faults::Call::kWrite, [this](std::size_t& /*count*/) {
                        ++writes;
                        return 0;
                      }};
};

}  // namespace

TEST(ByteSources, EveryFormatReadsAsFromAFileAndNothingIsWritten) {
  const WriteCounter counter;
  for (const auto& file : fs::directory_iterator(fixture("sample")))
    EXPECT_TRUE(identical(load_state_dict(scrambled(file.path())), sample())) << file.path();
  EXPECT_EQ(counter.writes, 0);
}

TEST(ByteSources, AModelStreamsFromOneInPlaceAndKeepsItAlive) {
  SavedMlp saved(64, 4);
  auto source = scrambled(saved.folder / "model.safetensors");
  const std::weak_ptr<ScrambledSource> kept = source;
  const WriteCounter counter;
  const nn::Sequential model = saved.empty();
  LoadOptions options = on_disk();
  options.mmap = true;
  EXPECT_EQ(load_checkpoint_and_dispatch(*model, std::move(source), options).streamed_bytes,
            saved.size());
  EXPECT_TRUE(saved.is_exact(model));
  ASSERT_FALSE(kept.expired());
  EXPECT_GE(kept.lock()->bytes_read, saved.size());
  EXPECT_EQ(counter.writes, 0);
}

TEST(ByteSources, SeveralAreTheShardsOfOneCheckpoint) {
  const auto part = [](int number) {
    return scrambled(fixture(c10::str("model_for_test/sharded/checkpoint_part", number, ".bin")));
  };
  ModelForTest model = empty_model_for_test();
  load_checkpoint_and_dispatch(model, {part(3), part(1), part(2)}, on_disk());
  EXPECT_TRUE(computes_as_python(model));
  EXPECT_ERROR(load_state_dict({part(1), part(1)}), "several shards", "linear1.weight");

  std::vector<std::shared_ptr<ScrambledSource>> shards;
  for (const char number : {'1', '2', '3'}) {
    EXPECT_ERROR(Checkpoint(shards), shards.empty() ? "is empty" : "of its 3 shards");
    shards.push_back(
        scrambled(fixture(c10::str("tiny_llama/model-0000", number, "-of-00003.safetensors"))));
  }
  EXPECT_TRUE(identical(load_state_dict(shards), load_state_dict(fixture("tiny_llama"))));
  shards.push_back(scrambled(fixture("tiny_llama/model.safetensors.index.json")));
  EXPECT_ERROR(Checkpoint(shards), "without an index");
  EXPECT_ERROR(Checkpoint(std::shared_ptr<ByteSource>()), "is null");
}

TEST(ByteSources, WhatReadThrowsBecomesAnErrorThatNamesTheSource) {
  SavedMlp saved(64, 4);
  const auto source = scrambled(saved.folder / "model.safetensors");
  source->fault = [] { throw 7; };
  EXPECT_ERROR_OF(CheckpointError, Checkpoint(source), "model.safetensors", "read() threw");

  const auto fails = std::make_shared<std::atomic<bool>>(false);
  source->fault = [fails] {
    if (*fails) throw std::runtime_error("the key has expired");
  };
  const Checkpoint checkpoint(source);
  const nn::Sequential model = saved.empty();
  load_checkpoint_and_dispatch(*model, source, on_disk());
  *fails = true;
  EXPECT_ERROR_OF(CheckpointError, checkpoint.at("0.bias").read(), "the key has expired");
  EXPECT_ERROR_OF(CheckpointError, saved.is_exact(model), "model.safetensors", "has expired");
  *fails = false;
  EXPECT_TRUE(saved.is_exact(model));
}

TEST(ByteSources, ACompressedRecordIsReadAnywhereWithoutTheDisk) {
  // It is over 8 MiB, so reads start from the states that were saved on the way.
  const at::Tensor values = torch::arange(2'400'000, at::kInt).floor_divide(49'999);
  const Checkpoint checkpoint(scrambled(trap("deflated_large.pt")));
  const WriteCounter counter;
  for (const std::int64_t start : {2'340'000, 0, 1'048'000, 2'097'152}) {
    EXPECT_TRUE(identical(checkpoint.at("w").narrow(0, start, 60'000).read(),
                          values.narrow(0, start, 60'000)))
        << start;
  }
  EXPECT_EQ(counter.writes, 0);
}

TEST(ByteSources, AnOffloadFolderTakesTheUnpackedRecords) {
  const TempFolder folder;
  const Checkpoint checkpoint(scrambled(fixture("sample/deflated.pt")), {.offload_folder = folder});
  const WriteCounter counter;
  EXPECT_TRUE(identical(checkpoint.at("layer.weight").read(), sample().at("layer.weight")));
  EXPECT_GT(counter.writes, 0);
}

}  // namespace bigtorch
