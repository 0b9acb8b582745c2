// Your own model under a budget. Nothing in the model knows of bigtorch.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

struct NetImpl : torch::nn::Module {
  NetImpl() {
    for (int i = 0; i < 16; ++i) layers->push_back(torch::nn::Linear(512, 512));
  }

  torch::Tensor forward(torch::Tensor x) {
    for (const auto& layer : *layers) x = x + layer->as<torch::nn::Linear>()->forward(x).relu();
    return x;
  }

  torch::nn::ModuleList layers = register_module("layers", torch::nn::ModuleList());
};
TORCH_MODULE(Net);

int main() {
  Net trained;
  bigtorch::save_model(trained, "own_model_weights", {.max_shard_size = "10MB"});

  Net model = bigtorch::init_empty_weights([] { return Net(); });
  const auto report = bigtorch::load_checkpoint_and_dispatch(model, "own_model_weights",
                                                             {.max_memory = {{"cpu", "8MB"}}});
  model->eval();

  const torch::Tensor input = torch::randn({4, 512});
  const bool same = model(input).equal(trained(input));
  std::cout << report.resident_bytes << " bytes resident, " << report.streamed_bytes
            << " streamed; the output is " << (same ? "the same\n" : "different\n");
  return same ? 0 : 1;
}
