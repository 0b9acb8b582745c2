#include <regex>

#include "formats/traps.h"

namespace bigtorch {
namespace {

/// The rules that the error of a load spells out, in their order.
KeyRules advised_rules(const StateDict& model, const fs::path& file) {
  std::string message;
  try {
    loaded_like(model, file);
  } catch (const CheckpointError& error) {
    message = error.what();
  }
  const std::regex call(R"re(rules::(rename|transpose)\("([^"]*)"(, "([^"]*)")?\))re");
  KeyRules advised;
  for (std::sregex_iterator rule(message.begin(), message.end(), call), end; rule != end; ++rule) {
    advised.push_back(rule->str(1) == "rename" ? rules::rename(rule->str(2), rule->str(4))
                                               : rules::transpose(rule->str(2)));
  }
  return advised;
}

}  // namespace

TEST(Advice, TheRulesThatAnErrorGivesLoadTheRightValues) {
  const auto values = torch::rand({3, 2, 2}).unbind();
  const StateDict model{
      {"net.a.weight", values[0]}, {"net.a.bias", values[1]}, {"head.weight", values[2]}};
  const std::vector<StateDict> files{
      {{"body.a.weight", values[0]}, {"body.a.bias", values[1]}, {"head.weight", values[2]}},
      {{"module.body.a.weight", values[0]},
       {"module.body.a.bias", values[1]},
       {"module.head.weight", values[2]}},
      {{"net.a.gamma", values[0]}, {"net.a.beta", values[1]}, {"head.weight", values[2]}},
      {{"net.a.kernel", values[0].t()}, {"net.a.bias", values[1]}, {"head.kernel", values[2].t()}}};
  for (const StateDict& file : files) {
    const TempFolder folder;
    const KeyRules advised = advised_rules(model, folder.save(file));
    EXPECT_FALSE(advised.empty()) << file.begin()->first;
    EXPECT_TRUE(identical(loaded_like(model, folder, {.strict = true, .rules = advised}), model));
  }
}

TEST(Advice, NoRuleIsGivenThatWouldLoadOtherValues) {
  const at::Tensor value = torch::rand({2, 2});
  const StateDict model{{"encoder.weight", value}, {"encoder.bias", value}};
  const TempFolder folder;
  folder.save({{"encoder.weight", value}, {"decoder.weight", -value}, {"decoder.bias", -value}});
  EXPECT_ERROR(loaded_like(model, folder), "lacks", "encoder.bias");
  EXPECT_TRUE(advised_rules(model, folder).empty());
  folder.save({{"peft.base_layer.weight", value},
               {"peft.base_layer.bias", value},
               {"peft.lora_A.weight", value}});
  EXPECT_ERROR(loaded_like(model, folder), "LoRA adapter", "merge_and_unload");
}

TEST(Advice, TyingIgnoringAndChoosingAPartLoadTheRightValues) {
  const at::Tensor value = torch::rand({2, 2});
  const StateDict tied{{"a", value}, {"b", value}};
  const TempFolder folder;
  folder.save({{"a", value}});
  const ModulePtr model = model_like(tied);
  EXPECT_ERROR(load_checkpoint_in_model(model, folder), "tie_parameters");
  tie_parameters(model, "a", "b");
  load_checkpoint_in_model(model, folder);
  EXPECT_TRUE(identical(state_dict(model), tied));

  const StateDict one{{"a", value}};
  folder.save(tied);
  EXPECT_ERROR(loaded_like(one, folder, {.strict = true}), "lacks: b", "rules::ignore");
  EXPECT_TRUE(
      identical(loaded_like(one, folder, {.strict = true, .rules = {rules::ignore("b")}}), one));

  folder.save({{"student.a", value}, {"teacher.a", -value}});
  const KeyRules choices = advised_rules(one, folder);
  ASSERT_EQ(choices.size(), 2U);
  EXPECT_TRUE(identical(loaded_like(one, folder, {.rules = {choices[0]}}), one));
  EXPECT_TRUE(identical(loaded_like(one, folder, {.rules = {choices[1]}})["a"], -value));
}

TEST(Match, WrappersInsideKeysAreRemovedUnlessTheModelHasThem) {
  for (const char* name : {"compiled_block.pt", "parallel_block.pt", "checkpointed_block.pt"}) {
    const ModulePtr model = model_like(linear_weights());
    const LoadReport report =
        load_checkpoint_in_model(model, trap("unusual") / name, {.strict = true});
    EXPECT_TRUE(identical(state_dict(model), linear_weights())) << name;
    EXPECT_TRUE(report.prefix_change.ends_with("from inside the keys")) << report.prefix_change;
  }
  const at::Tensor value = torch::rand({2});
  const TempFolder folder;
  folder.save({{"a.module.w", value},
               {"b._orig_mod.w", -value},
               {"c.w", value},
               {"c._orig_mod.w", -value}});
  const StateDict model{{"a.module.w", value}, {"b.w", -value}, {"c.w", value}};
  EXPECT_TRUE(identical(loaded_like(model, folder), model));
  // A block that may be missing is still filled when it is there.
  EXPECT_TRUE(identical(loaded_like(model, folder, {.allow_missing = {"b.*"}}), model));
}

}  // namespace bigtorch
