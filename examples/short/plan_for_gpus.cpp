// Planning a 40 GB model for GPUs that this machine need not have.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

int main() {
  const auto model = bigtorch::init_empty_weights([] {
    torch::nn::Sequential layers;
    for (int i = 0; i < 10; ++i) layers->push_back(torch::nn::Linear(32'000, 32'000));
    return layers;
  });
  std::cout << bigtorch::compute_module_sizes(model).at("") << " bytes\n";

  const bigtorch::MaxMemory budgets{{0, "16GiB"}, {1, "16GiB"}, {"cpu", "8GiB"}};
  const bigtorch::DeviceMap filled =
      bigtorch::infer_auto_device_map(model, {.max_memory = budgets});
  std::cout << "in fp32: " << bigtorch::to_json(filled) << '\n';

  bigtorch::cast_floating(model, torch::kBFloat16);
  const bigtorch::MaxMemory balanced =
      bigtorch::get_balanced_memory(model, {.max_memory = budgets});
  const bigtorch::DeviceMap even = bigtorch::infer_auto_device_map(model, {.max_memory = balanced});
  std::cout << "in bf16, balanced: " << bigtorch::to_json(even) << '\n';
  return filled.at("9") == "disk" && even.at("9") == 1 ? 0 : 1;
}
