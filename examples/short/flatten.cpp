// All weights in one buffer: saved as one tensor, and restored with no copy.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

int main() {
  const auto make = [] {
    return torch::nn::Sequential(torch::nn::Linear(64, 256), torch::nn::GELU(),
                                 torch::nn::Linear(256, 8));
  };
  torch::nn::Sequential model = make();
  bigtorch::save_flat_model(bigtorch::flatten_inference_model(model), "flat.safetensors");

  const bigtorch::FlatModel flat = bigtorch::load_flat_model("flat.safetensors");
  torch::nn::Sequential restored = bigtorch::init_empty_weights(make);
  bigtorch::restore_inference_model(flat.buffer, flat.metadata, restored);

  std::cout << flat.metadata.tensors.size() << " tensors in " << flat.buffer.numel() << " bytes\n";
  const torch::Tensor input = torch::randn({2, 64});
  return restored->forward(input).equal(model->forward(input)) ? 0 : 1;
}
