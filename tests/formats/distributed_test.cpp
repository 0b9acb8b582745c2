// The fixtures are written by tests/python/make_distributed_fixtures.py.

#include <nlohmann/json.hpp>
#include <random>

#include "formats/traps.h"

namespace bigtorch {
namespace {

fs::path from_ranks(const std::string& name) { return fixture("distributed/" + name); }

StateDict joined_tensors() { return load_state_dict(from_ranks("expected.safetensors")); }

/// A block of a tensor of three dimensions.
struct RankBlock {
  std::array<std::int64_t, 3> start;
  std::array<std::int64_t, 3> end;
};

/// Writes each block as one rank's file, in the format of HuggingFaceStorageWriter.
void write_rank_blocks(const TempFolder& folder, const at::Tensor& whole,
                       const std::vector<RankBlock>& blocks) {
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) {
    at::Tensor part = whole;
    for (int d = 0; d < 3; ++d) part = part.slice(d, blocks[rank].start[d], blocks[rank].end[d]);
    part = part.contiguous();
    nlohmann::json header;
    nlohmann::json info;
    info["w"]["saved_offsets"] = blocks[rank].start;
    header["__metadata__"]["DCP_SHARDING_INFO"] = info.dump();
    header["w"] = {
        {"dtype", "F32"}, {"shape", part.sizes().vec()}, {"data_offsets", {0, part.nbytes()}}};
    const std::string data(static_cast<const char*>(part.data_ptr()), part.nbytes());
    folder.write(c10::str("shard-", rank, "-model-00001-of-00001.safetensors"),
                 safetensors_file(header.dump(), data));
  }
}

}  // namespace

TEST(Distributed, EachWritersChunksAreJoinedResidentOrStreamed) {
  const StateDict expected = joined_tensors();
  for (const char* name : {"plain", "threads", "safetensors", "no_collectives", "hugging_face"}) {
    const bool records_ranks = name != std::string("hugging_face");
    EXPECT_TRUE(
        identical(load_state_dict(from_ranks(name), {.allow_partial = !records_ranks}), expected))
        << name;
    for (LoadOptions options : {LoadOptions{.mmap = true}, on_disk()}) {
      options.strict = true;
      const ModulePtr model = model_like(expected);
      load_checkpoint_and_dispatch(model, from_ranks(name), options);
      for (const auto& [key, tensor] : state_dict(model))
        EXPECT_TRUE(identical(tensor * 1, expected[key])) << name << ' ' << key;
    }
  }
  const Checkpoint checkpoint(from_ranks("plain/.metadata"));
  EXPECT_TRUE(
      identical(checkpoint.at("rows").narrow(0, 2, 2).read(), expected["rows"].slice(0, 2, 4)));
  EXPECT_EQ(Checkpoint(from_ranks("safetensors")).left_out(), Names{"epoch (not a tensor)"});
}

TEST(Distributed, AModelFromATrainingRunsAsInPythonWithoutItsOptimizer) {
  const StateDict run = load_state_dict(from_ranks("trained_run.safetensors"));
  nn::Sequential model(nn::Linear(6, 5), nn::Tanh(), nn::Linear(5, 3));
  LoadOptions options = on_disk();
  options.strict = true;
  const LoadReport report = load_checkpoint_and_dispatch(model, from_ranks("training"), options);
  EXPECT_TRUE(close(model->forward(run["input"]), run["output"]));
  EXPECT_EQ(report.key, "app.model");
  EXPECT_EQ(report.left_out, (Names{"app.optim", "step (not a tensor)"}));
  EXPECT_TRUE(identical(load_state_dict(from_ranks("training")),
                        load_state_dict(from_ranks("trained.safetensors"))));
  EXPECT_EQ(load_state_dict(from_ranks("training"), {.key = ""}).size(), 8U);
  EXPECT_TRUE(load_state_dict(from_ranks("training"), {.key = "app.optim"})
                  .contains("state.0.weight.momentum_buffer"));
}

TEST(Distributed, CodesAndScalesAreJoinedBeforeTheyAreDecoded) {
  EXPECT_TRUE(identical(load_state_dict(from_ranks("quantised")),
                        load_state_dict(from_ranks("dequantised.safetensors"))));
}

TEST(Distributed, MetadataThatDoesNotDescribeTheWholeTensorIsRefused) {
  const std::map<std::string, std::string> causes{{"gap", "lacks a rank's chunk at [3, 0]"},
                                                  {"overlap", "overlap at [2, 0]"},
                                                  {"other_shape", "different saves"},
                                                  {"unplaced", "no file for its chunk"},
                                                  {"compressed", "stream.zstd"},
                                                  {"outside", "outside its folder"}};
  const TempFolder folder;
  folder.copy(from_ranks("plain"));
  const StateDict others{{"columns", joined_tensors()["columns"]}};
  for (const auto& [defect, cause] : causes) {
    folder.write(".metadata", read_bytes(from_ranks("damaged/" + defect)));
    EXPECT_ERROR(Checkpoint(folder), cause);
    EXPECT_ERROR(loaded_like(joined_tensors(), folder), cause);
    if (defect == "outside") continue;
    EXPECT_TRUE(identical(loaded_like(others, folder), others)) << defect;
  }
}

TEST(Distributed, APartDoesNotPassForTheWhole) {
  const auto without = [](const char* name, const char* file) {
    const TempFolder folder;
    folder.copy(from_ranks(name));
    fs::remove(folder / file);
    return loaded_like(joined_tensors(), folder);
  };
  EXPECT_ERROR(without("threads", "__1_1.distcp"), "__1_1.distcp is missing");
  EXPECT_ERROR(without("plain", ".metadata"), "without its hidden file .metadata");
  EXPECT_ERROR(without("no_collectives", "__1.metadata"), "lacks __1.metadata");
  EXPECT_ERROR(without("hugging_face", "shard-00001-model-00001-of-00001.safetensors"),
               "lacks a rank's chunk");
  EXPECT_ERROR(without("hugging_face", "shard-00002-model-00001-of-00001.safetensors"),
               "perhaps a part", "1 rank");
  EXPECT_ERROR(Checkpoint(from_ranks("hugging_face")), "2 ranks", "allow_partial");
  EXPECT_ERROR(Checkpoint(from_ranks("disagreeing")), "'own'", "different values");

  const TempFolder folder;
  folder.copy(from_ranks("plain"));
  fs::resize_file(folder / "__0_0.distcp", fs::file_size(folder / "__0_0.distcp") - 1);
  EXPECT_ERROR(Checkpoint(folder), "__0_0.distcp is truncated");
  fs::copy(from_ranks("plain/__0_0.distcp"), folder / "renamed.pt");
  fs::copy(fs::directory_iterator(trap("rank_0"))->path(), folder / "renamed.safetensors");
  for (const fs::path& path :
       {from_ranks("threads/__0_0.distcp"), trap("rank_0"), trap("dtensor.pt"),
        folder / "renamed.pt", folder / "renamed.safetensors"})
    EXPECT_ERROR(Checkpoint(path), "distributed checkpoint") << path;
}

TEST(Distributed, AnIndexShowsWhetherRanksWroteOverEachOther) {
  EXPECT_TRUE(identical(load_state_dict(trap("whole")), linear_weights()));
  const TempFolder folder;
  folder.copy(trap("whole"));
  auto index = nlohmann::json::parse(read_bytes(folder / "model.safetensors.index.json"));
  index["metadata"]["total_size"] = 2 * index["metadata"]["total_size"].get<int>();
  folder.write("model.safetensors.index.json", index.dump());
  EXPECT_ERROR(Checkpoint(folder), "lost chunks", "save_distributed=True");
}

TEST(Distributed, ChunksLoadOnlyIfTheyCoverEachElementOnce) {
  const at::Tensor whole = torch::arange(120.0).view({6, 5, 4});
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 24; ++round) {
    // Five blocks in a pinwheel, which no straight cut divides, each then cut at random.
    std::vector<RankBlock> blocks{{{0, 0, 0}, {2, 3, 4}},
                                  {{0, 3, 0}, {4, 5, 4}},
                                  {{2, 0, 0}, {6, 2, 4}},
                                  {{2, 2, 0}, {4, 3, 4}},
                                  {{4, 2, 0}, {6, 5, 4}}};
    for (int i = 0; i < 4; ++i) {
      RankBlock rest = blocks[i];
      const auto dim = random() % 3;
      rest.start[dim] += static_cast<int>(random() % (rest.end[dim] - rest.start[dim] + 1));
      blocks[i].end[dim] = rest.start[dim];
      blocks.push_back(rest);
    }
    // Moving a block leaves the number of elements right.
    RankBlock& moved = blocks[random() % 4];
    if (const auto dim = random() % 3; round % 2 == 1 && moved.end[dim] < whole.sizes()[dim]) {
      ++moved.start[dim];
      ++moved.end[dim];
    }
    const at::Tensor counts = torch::zeros_like(whole);
    for (const auto& [start, end] : blocks)
      counts.slice(0, start[0], end[0])
          .slice(1, start[1], end[1])
          .slice(2, start[2], end[2])
          .add_(1);
    const TempFolder folder;
    write_rank_blocks(folder, whole, blocks);
    if (counts.eq(1).all().item<bool>()) {
      EXPECT_TRUE(identical(loaded_like({{"w", whole}}, folder)["w"], whole)) << round;
    } else {
      EXPECT_ERROR(loaded_like({{"w", whole}}, folder), "'w' in", "chunk") << round;
      ++refused;
    }
  }
  EXPECT_GT(refused, 2);
}

}  // namespace bigtorch
