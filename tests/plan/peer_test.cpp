// Random module trees: against accelerate's maps, and against what any map must keep to.

#include <nlohmann/json.hpp>
#include <random>

#include "support/models.h"

namespace bigtorch {
namespace {

ModulePtr build_tree(const nlohmann::json& spec, const std::vector<at::Tensor>& tensors) {
  auto module = std::make_shared<nn::Module>(spec[0].get<std::string>());
  for (const auto& item : spec[1]) module->register_parameter(item[0], tensors[item[1]], false);
  for (const auto& item : spec[2]) module->register_module(item[0], build_tree(item[1], tensors));
  for (const auto& item : spec[3]) module->register_buffer(item[0], tensors[item[1]]);
  return module;
}

/// Names such as "1" and "11" come up, and buffers are tied too.
ModulePtr random_tree(std::mt19937& random, std::vector<at::Tensor>& tensors, int depth = 0) {
  const auto tensor = [&] {
    if (!tensors.empty() && random() % 6 == 0) return tensors[random() % tensors.size()];
    const std::array dtypes{at::kFloat, at::kHalf, at::kLong, at::kBool};
    return tensors.emplace_back(
        torch::empty({static_cast<int>(random() % 30) + 1}, dtypes.at(random() % 4)));
  };
  auto module = std::make_shared<nn::Module>(random() % 3 == 0 ? "A" : "B");
  for (auto i = random() % 3; i > 0; --i)
    module->register_parameter("p" + std::to_string(i), tensor(), false);
  for (auto i = depth == 3 ? 0 : random() % 4; i > 0; --i) {
    module->register_module(std::string(i, '1'), random_tree(random, tensors, depth + 1));
  }
  if (random() % 3 == 0) module->register_buffer("b", tensor());
  return module;
}

void expect_valid(const ModulePtr& model, const InferOptions& options, const DeviceMap& map) {
  check_device_map(model, map);
  const auto sizes = compute_module_sizes(model, {.dtype = options.dtype});
  std::map<Placement, std::int64_t> used;
  std::map<const void*, Placement> places;
  for (const auto& [name, tensor] : state_dict(model)) {
    const Placement device = *detail::find_placement(map, name);
    const auto [place, is_first] = places.emplace(tensor.const_data_ptr(), device);
    EXPECT_EQ(place->second, device) << name;
    if (is_first) used[device] += sizes.at(name);
  }
  for (const auto& [device, size] : used) {
    EXPECT_TRUE(device.is_disk() || size <= options.max_memory.at(device)) << device;
  }
}

}  // namespace

/// BIGTORCH_PLANS names a longer output of tests/python/make_plans.py.
TEST(RandomTrees, MapsEqualAccelerates) {
  const char* longer = std::getenv("BIGTORCH_PLANS");
  std::ifstream lines(longer != nullptr ? fs::path(longer) : fixture("plans.jsonl"));
  int compared = 0;
  for (std::string line; std::getline(lines, line);) {
    const auto test = nlohmann::json::parse(line);
    SCOPED_TRACE("seed " + test["seed"].dump());
    std::vector<at::Tensor> tensors;
    for (const auto& item : test["tensors"]) {
      tensors.push_back(
          torch::empty({item[1].get<int>()}, parse_dtype(item[0].get<std::string>())));
    }
    const ModulePtr model = build_tree(test["root"], tensors);
    InferOptions options{.max_memory = parse_max_memory(test["max_memory"].get<std::string>()),
                         .no_split_module_classes = test["no_split_module_classes"],
                         .clean_result = test["clean_result"],
                         .fallback_allocation = test["fallback_allocation"]};
    if (!test["dtype"].is_null()) options.dtype = parse_dtype(test["dtype"].get<std::string>());
    const DeviceMap map = infer_auto_device_map(model, options);
    expect_valid(model, options, map);
    if (test["map"].is_null()) continue;
    EXPECT_EQ(nlohmann::json::parse(to_json(map)).dump(), test["map"].dump());
    ++compared;
  }
  EXPECT_GE(compared, 100);
  RecordProperty("compared", compared);
}

TEST(RandomTrees, EveryTensorIsPlacedWithinBudgetBesideItsTies) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<at::Tensor> tensors;
    const ModulePtr model = random_tree(random, tensors);
    const std::int64_t most = compute_module_sizes(model).at("") + 1;
    InferOptions options{.no_split_module_classes = seed % 2 == 0 ? Names{"A"} : Names{},
                         .clean_result = seed % 5 != 0,
                         .fallback_allocation = seed % 3 == 0};
    for (const Placement device : {Placement(0), Placement(1), Placement::cpu()})
      options.max_memory.set(device, random() % most);
    expect_valid(model, options, infer_auto_device_map(model, options));
  }
}

}  // namespace bigtorch
