#include "formats/traps.h"

namespace bigtorch {
namespace {

struct ReparametrisedFile {
  std::string name;
  std::string scheme;
  /// The key that has the weight's shape, and not its values.
  std::string lookalike;

  [[nodiscard]] fs::path path() const { return trap("reparametrised/" + name + ".safetensors"); }
};

std::vector<ReparametrisedFile> reparametrised_files() {
  return {{"weight_norm", "weight_norm", "0.weight_v"},
          {"spectral_norm", "spectral_norm", "0.weight_orig"},
          {"pruning", "pruning", "0.weight_orig"},
          {"parametrized_weight_norm", "weight_norm", "0.parametrizations.weight.original1"},
          {"parametrized_spectral_norm", "spectral_norm", "0.parametrizations.weight.original"}};
}

}  // namespace

TEST(Reparametrised, TheErrorNamesTheSchemeAndAdvisesNoRename) {
  for (const auto& file : reparametrised_files()) {
    EXPECT_ERROR(loaded_linear(file.path()), "'0.weight' is reparametrised (" + file.scheme);
    EXPECT_FALSE(throws([&] { loaded_linear(file.path()); }, {"rename"})) << file.name;
    EXPECT_ERROR(loaded_linear(file.path(), {.allow_missing = {"*"}}), "is reparametrised");
  }
}

TEST(Reparametrised, ARenameDoesNotMakeAPartPassForTheWeight) {
  for (const auto& file : reparametrised_files()) {
    EXPECT_ERROR(loaded_linear(file.path(), {.rules = {rules::rename(file.lookalike, "0.weight")}}),
                 "is reparametrised (" + file.scheme);
  }
}

TEST(Reparametrised, AModelThatDeclaresThePartsGetsThem) {
  for (const auto& file : reparametrised_files()) {
    const StateDict parts = load_state_dict(file.path(), {.dtype = at::kFloat});
    EXPECT_TRUE(identical(loaded_like(parts, file.path()), parts)) << file.name;
  }
}

}  // namespace bigtorch
