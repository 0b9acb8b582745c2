// Trains a LoRA adapter on a model that streams from disk, and saves it for PEFT.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

torch::nn::Sequential make_model() {
  using torch::nn::Linear, torch::nn::Tanh;
  return torch::nn::Sequential(Linear(256, 256), Tanh(), Linear(256, 256), Tanh(),
                               Linear(256, 256));
}

int main() {
  torch::manual_seed(0);
  bigtorch::save_model(make_model(), "train_adapter_base");
  torch::nn::Sequential model = bigtorch::init_empty_weights(make_model);
  bigtorch::load_checkpoint_and_dispatch(model, "train_adapter_base",
                                         {.device_map = {{"", "disk"}}});

  const torch::Tensor input = torch::randn({4, 256});
  const torch::Tensor wanted = torch::randn({4, 256});
  const auto loss = [&] { return torch::mse_loss(model->forward(input), wanted); };

  const bigtorch::Adapter adapter =
      bigtorch::make_adapter(model, {.target_modules = {"0", "2", "4"}});
  torch::optim::AdamW optimizer(adapter.parameters(), 1e-2);
  for (int step = 0; step < 50; ++step) {
    const auto guard = bigtorch::use_adapter(adapter);
    optimizer.zero_grad();
    loss().backward();
    optimizer.step();
  }
  bigtorch::save_adapter(adapter, "train_adapter_lora");

  const auto before = loss().item<float>();
  const auto guard = bigtorch::use_adapter(bigtorch::load_adapter(model, "train_adapter_lora"));
  const auto after = loss().item<float>();
  std::cout << "The loss is " << before << " without the adapter and " << after << " with it\n";
  return after < before / 10 ? 0 : 1;
}
