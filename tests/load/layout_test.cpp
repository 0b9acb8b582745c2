// A tensor keeps its order in memory through a load, as it does in Python's load_state_dict.

#include "support/models.h"

namespace bigtorch {

TEST(Layout, ChannelsLastSurvivesEveryLoadAndGivesThePlainModulesBits) {
  Saved<nn::Conv2d> saved([] {
    nn::Conv2d conv(12, 8, 3);
    conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
    return conv;
  });
  const at::Tensor x = torch::randn({2, 12, 9, 9});
  const auto expect_kept = [&](nn::Conv2d model) {
    EXPECT_EQ(model->weight.strides(), saved.reference->weight.strides());
    EXPECT_TRUE(identical(model(x), saved.reference(x)));
    EXPECT_TRUE(model(x).is_contiguous(at::MemoryFormat::ChannelsLast));
    const TempFolder folder;
    save_model(model, folder);
    EXPECT_TRUE(identical(load_state_dict(folder), state_dict(saved.reference)));
  };
  nn::Conv2d model = saved.make();
  load_checkpoint_in_model(model, saved.folder);
  expect_kept(model);
  disk_offload(model, saved.folder);
  expect_kept(model);
  expect_kept(saved.load(on_cpu()));
  model = saved.load(on_disk());
  expect_kept(model);
  model->to(at::kDouble);
  model->to(at::kFloat);
  expect_kept(model);
  undispatch_model(model);
  expect_kept(model);
}

TEST(Layout, ATransposedViewOfAnOffloadedWeightIsSavedTransposed) {
  const at::Tensor values = torch::randn({5, 5});
  const TempFolder folder;
  offload_state_dict(folder, {{"t", loaded_weight(values).t()}});
  EXPECT_TRUE(identical(load_state_dict(folder).at("t"), values.t()));
}

}  // namespace bigtorch
