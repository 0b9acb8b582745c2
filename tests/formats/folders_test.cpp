#include "support/models.h"
#include "support/process.h"

namespace bigtorch {

TEST(Folders, StandardNamesComeFirstAndNothingIsGuessed) {
  const TempFolder folder;
  const auto add = [&](const char* name) {
    fs::copy(fixture("sample/plain.safetensors"), folder / name);
  };
  folder.write("training_args.bin", "not weights");
  EXPECT_ERROR(Checkpoint(folder), "no weights file");
  add("consolidated.safetensors");
  EXPECT_EQ(Checkpoint(folder).path().filename(), "consolidated.safetensors");
  add("model.fp16.safetensors");
  EXPECT_ERROR(Checkpoint(folder), "consolidated.safetensors, model.fp16.safetensors");
  for (const char* name :
       {"pytorch_model.bin", "diffusion_pytorch_model.safetensors", "model.safetensors"}) {
    add(name);
    EXPECT_EQ(Checkpoint(folder).path().filename(), name);
  }
}

TEST(Folders, AnIndexPassesAsEditorsSaveIt) {
  const TempFolder folder;
  fs::copy(fixture("sample/plain.safetensors"), folder / "a");
  const std::string json =
      "\r\n{\r\n\t\"weight_map\": {\"steps\": \".\\/a\"},\r\n\"metadata\": {\"n\": 1.5e3}}\r\n";
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char letter : json) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& text : {json, "\xEF\xBB\xBF" + json, little, big}) {
    folder.write("any.index.json", text);
    EXPECT_TRUE(identical(load_state_dict(folder), sample()));
  }
}

TEST(Folders, TheIndexDecides) {
  const TempFolder folder;
  const auto shard = [&](const char* name, const StateDict& tensors) {
    fs::rename(folder.save(tensors) / "model.safetensors", folder / name);
  };
  shard("a", {{"x", torch::tensor(1)}});
  shard("b", {{"x", torch::tensor(-1)}, {"y", torch::tensor(2)}});
  const auto index = [&](const char* json) { return folder.write("w.index.json", json); };
  EXPECT_EQ(load_state_dict(index(R"({"x": "a", "y": "b"})")).at("x").item<int>(), 1);
  EXPECT_ERROR(Checkpoint(index(R"({"y": "a", "x": "b"})")), "/a lacks 'y'");
  EXPECT_ERROR(Checkpoint(index(R"({"x": "c"})")), "/c is missing");
}

TEST(Folders, AnIndexCannotLeaveItsFolder) {
  const TempFolder folder;
  const fs::path outside = folder.save(sample()) / "model.safetensors";
  for (const std::string& json :
       {std::string(R"({"steps": "../model.safetensors"})"),
        R"({"steps": ")" + outside.string() + "\"}",
        R"({"w": {"weight_name": "steps", "safetensors_file": ")" + outside.string() + "\"}}",
        std::string(R"({"../w": {"dtype": "int8", "shape": []}})")}) {
    EXPECT_ERROR(Checkpoint(folder.write("inner/index.json", json)), "outside its folder");
  }
}

TEST(Folders, AHubIdResolvesThroughTheCachesSymlinks) {
  const TempFolder home;
  const fs::path repository = home / "hub/models--org--name";
  home.write(repository / "refs/main", "abc123\n");
  home.write(repository / "blobs/1", R"({"weight_map": {"steps": "part.safetensors"}})");
  home.write(repository / "blobs/2", read_bytes(fixture("sample/plain.safetensors")));
  fs::create_directories(repository / "snapshots/abc123");
  fs::create_symlink("../../blobs/1", repository / "snapshots/abc123/model.safetensors.index.json");
  fs::create_symlink("../../blobs/2", repository / "snapshots/abc123/part.safetensors");
  const auto environment =
      patch_environment({{"HF_HUB_CACHE", ""}, {"HF_HOME", home.path.string()}});
  EXPECT_EQ(load_state_dict("org/name").at("steps").item<int>(), 7);
  EXPECT_EQ(load_state_dict(repository)["steps"].item<int>(), 7);
  EXPECT_ERROR(Checkpoint("org/other"), "cache", "hf download org/other");
}

TEST(Folders, ThousandsOfFilesNeedFewDescriptors) {
  const TempFolder folder;
  std::string index;
  for (int i = 0; i < 1200; ++i) {
    folder.write(std::to_string(i) + ".dat", std::string(1, static_cast<char>(i % 100)));
    index += c10::str(i == 0 ? "{\"" : ",\"", i, R"(":{"dtype":"int8","shape":[]})");
  }
  const Checkpoint checkpoint(folder.write("index.json", index + "}"));
  EXPECT_LT(open_descriptors(), 100);
  EXPECT_EQ(checkpoint.at("1157").read().item<int>(), 57);
}

}  // namespace bigtorch
