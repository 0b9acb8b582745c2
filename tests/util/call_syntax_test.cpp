// The manual's way of passing options compiles everywhere, and a mistake in it does not.

#include "support/models.h"

namespace bigtorch {
namespace {

template <class Model>
concept DispatchesWithoutAMap = requires(Model model) {
  dispatch_model(model, {.max_memory = {{"cpu", "6MB"}}});
};

}  // namespace

// g++ 12 can crash on the default of an options field, but only inside a template.
TEST(CallSyntax, OptionsCanBeGivenInsideATemplate) {
  const SavedMlp saved(4, 2);
  const auto load = [&](auto model) {
    save_model(saved.reference, saved.folder, {.max_shard_size = "1MB"});
    load_checkpoint_and_dispatch(*model, saved.folder.path, {.max_memory = {{"cpu", "6MB"}}});
    dispatch_model(*model, infer_auto_device_map(*model, {.max_memory = {{"cpu", "6MB"}}}),
                   {.max_memory = {{"cpu", "6MB"}}});
    return model;
  };
  EXPECT_TRUE(saved.is_exact(load(saved.empty())));
}

TEST(CallSyntax, OptionsDoNotPassForADeviceMap) { EXPECT_FALSE(DispatchesWithoutAMap<nn::Linear>); }

}  // namespace bigtorch
