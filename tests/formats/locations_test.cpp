#include "formats/traps.h"

namespace bigtorch {
namespace {

/// Saves one tensor that tells this file from the others.
void write_numbered(const TempFolder& folder, const fs::path& name, int number) {
  const TempFolder scratch;
  folder.write(name,
               read_bytes(scratch.save({{"n", torch::tensor(number)}}) / "model.safetensors"));
}

/// The number in the file that both a load and load_state_dict take.
int number_at(const fs::path& path, const CheckpointOptions& where = {}) {
  const StateDict read = load_state_dict(
      path, {.variant = where.variant, .revision = where.revision, .subfolder = where.subfolder});
  const LoadOptions options{
      .variant = where.variant, .revision = where.revision, .subfolder = where.subfolder};
  EXPECT_TRUE(identical(loaded_like(read, path, options), read));
  return read["n"].item<int>();
}

}  // namespace

TEST(Locations, AVariantIsTakenOrRefusedButNeverReplaced) {
  const TempFolder folder;
  write_numbered(folder, "model.safetensors", 1);
  write_numbered(folder, "model.fp16.safetensors", 2);
  write_numbered(folder, "a", 3);
  write_numbered(folder, "b", 4);
  folder.write("model.safetensors.index.bf16.json", R"({"weight_map": {"n": "a"}})");
  folder.write("diffusion_pytorch_model.safetensors.ema.index.json",
               R"({"weight_map": {"n": "b"}})");
  int number = 0;
  for (const char* variant : {"", "fp16", "bf16", "ema"})
    EXPECT_EQ(number_at(folder, {.variant = variant}), ++number);
  EXPECT_ERROR(number_at(folder, {.variant = "fp8"}), "variant 'fp8'", "index.bf16.json");
  EXPECT_ERROR(number_at(folder / "a", {.variant = "fp16"}), "only a folder has variants");
  EXPECT_ERROR(number_at(folder, {.revision = "v2"}), "has no revision 'v2'");
}

TEST(Locations, ShardsWithoutTheirIndexAreNotOfferedOneByOne) {
  const TempFolder folder;
  write_numbered(folder, "model-00001-of-00002.safetensors", 1);
  write_numbered(folder, "model-00002-of-00002.safetensors", 2);
  write_numbered(folder, "whole.safetensors", 3);
  EXPECT_ERROR(number_at(folder), "index is missing", "Name one of: whole.safetensors");
}

TEST(Locations, TheConfigMayNameTheWeights) {
  const TempFolder folder;
  write_numbered(folder, "model.safetensors", 1);
  write_numbered(folder, "NaN/tuned.safetensors", 2);
  const auto naming = [&](const std::string& value) {
    folder.write("config.json", R"({"limit": Infinity, "transformers_weights": )" + value + "}");
    return number_at(folder);
  };
  EXPECT_EQ(naming("null"), 1);
  EXPECT_EQ(naming(R"("NaN/tuned.safetensors")"), 2);
  write_numbered(folder, "model.fp16.safetensors", 3);
  EXPECT_ERROR(number_at(folder, {.variant = "fp16"}), "tuned.fp16.safetensors is missing",
               "transformers_weights");
  write_numbered(folder, "NaN/tuned.fp16.safetensors", 4);
  EXPECT_EQ(number_at(folder, {.variant = "fp16"}), 4);
  EXPECT_ERROR(naming(R"("gone.safetensors")"), "gone.safetensors is missing");
  EXPECT_ERROR(naming(R"("../model.safetensors")"), "outside its folder");
}

TEST(Locations, TheHubCacheResolvesAsInHuggingfaceHub) {
  const TempFolder home;
  const fs::path repository = home / "hf/hub/models--org--tiny";
  const std::string first(40, 'a');
  const std::string second(40, 'b');
  write_numbered(home, repository / "snapshots" / first / "model.safetensors", 1);
  write_numbered(home, repository / "snapshots" / second / "model.safetensors", 2);
  write_numbered(home, repository / "snapshots" / second / "unet/diffusion_pytorch_model.bin", 3);
  const auto cleared = patch_environment({{"HF_HUB_CACHE", ""},
                                          {"HUGGINGFACE_HUB_CACHE", ""},
                                          {"HF_HOME", "~/hf"},
                                          {"HOME", home.path.string()}});
  EXPECT_ERROR(number_at("org/tiny"), "revision 'main'", first + ", " + second);
  EXPECT_EQ(number_at("org/tiny", {.revision = first}), 1);
  home.write(repository / "refs/main", second);
  home.write(repository / "refs/refs/pr/1", first);
  EXPECT_EQ(number_at("org/tiny"), 2);
  EXPECT_EQ(number_at(repository, {.revision = "refs/pr/1"}), 1);
  EXPECT_EQ(number_at("org/tiny", {.subfolder = "unet"}), 3);
  EXPECT_EQ(number_at("org/tiny/unet"), 3);
  EXPECT_ERROR(number_at("org/tiny", {.revision = "v2"}), "revision 'v2'", "main");
  EXPECT_ERROR(number_at("org/tiny", {.subfolder = "vae"}), "no subfolder 'vae'");
  EXPECT_ERROR(number_at("org/tiny", {.subfolder = "../" + first}), "outside its folder");
  for (const auto& [variable, value] :
       {std::pair{"HF_HUB_CACHE", "$HOME/hf/hub"}, {"HUGGINGFACE_HUB_CACHE", "${HOME}/hf/hub"}}) {
    const auto set = patch_environment({{"HF_HOME", "/absent"}, {variable, value}});
    EXPECT_EQ(number_at("org/tiny"), 2) << variable;
  }
}

TEST(Locations, AFolderWithoutOneModelIsCalledWhatItIs) {
  const TempFolder folder;
  write_numbered(folder, "best/model_best.pth.tar", 1);
  EXPECT_ERROR(Checkpoint(folder), "no weights file", "'subfolder' one of: best");
  EXPECT_EQ(number_at(folder, {.subfolder = "best"}), 1);
  write_numbered(folder, "example_lora.safetensors", 2);
  folder.write("model_index.json", "{}");
  EXPECT_ERROR(Checkpoint(folder), "diffusers pipeline", "example_lora", "one of: best");
  write_numbered(folder, "lora/adapter_model.safetensors", 3);
  folder.write("lora/adapter_config.json", "{}");
  EXPECT_ERROR(Checkpoint(folder / "lora"), "PEFT adapter alone");
  for (const char* name : {"twice/.metadata", "twice/__0.metadata", "twice/__0_0.distcp"})
    folder.write(name, "");
  EXPECT_ERROR(Checkpoint(folder / "twice"), "different saves");
  folder.write("unzipped/data.pkl", "");
  EXPECT_ERROR(Checkpoint(folder / "unzipped"), "has been unzipped");
}

TEST(Locations, AFileThatIsNotWeightsIsCalledWhatItIs) {
  const std::map<std::string, std::string> causes{{"speech.nemo", "NeMo archive"},
                                                  {"package.pt", "torch.package"},
                                                  {"frozen.pt", "frozen TorchScript"},
                                                  {"pickle.pt", "plain Python pickle"}};
  for (const auto& file : causes)
    EXPECT_ERROR(Checkpoint(trap("not_weights") / file.first), file.first, file.second);
  const TempFolder folder;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    for (const char* text : {R"({"error": "Access denied"})", "Access denied to this repository",
                             "<?xml version=\"1.0\"?><Error>Access denied</Error>"})
      EXPECT_ERROR(Checkpoint(folder.write(name, text)), "server's error", "Access denied");
  }
  EXPECT_ERROR(Checkpoint(folder.write("w", std::string(4096, '\0'))), "nothing but zeros");
  EXPECT_ERROR(Checkpoint(folder.write("w", "```json\n{\"a\": \"b\"}\n```\n")), "code fence");
}

TEST(Locations, FilesFromOldReleasesAndOtherDevicesLoad) {
  for (const char* name : {"tar.pt", "xla.pt"})
    EXPECT_TRUE(identical(load_state_dict(trap("unusual") / name), linear_weights())) << name;
  const StateDict halves = load_state_dict(trap("unusual/xla_numpy.pt"));
  EXPECT_TRUE(identical(halves["0.weight"], linear_weights()["0.weight"].to(at::kBFloat16)));
  const StateDict scalar{{"scale", torch::tensor(2.5)}};
  EXPECT_TRUE(identical(loaded_like(scalar, trap("one_element.pt")), scalar));
  const TempFolder folder;
  EXPECT_ERROR(Checkpoint(folder.write("w", read_bytes(trap("unusual/tar.pt")).substr(0, 2600))),
               "truncated");
}

}  // namespace bigtorch
