// A TorchScript module that streams its weights from its own file.
// Try it on tests/fixtures/model_for_test/script.pt.

#include <bigtorch/bigtorch.h>
#include <torch/script.h>

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: torchscript FILE\n", 1;

  // torch::jit::load reads every weight. The dispatch then frees those that it streams.
  torch::jit::Module model = torch::jit::load(argv[1]);
  const torch::Tensor input = torch::ones({1, 3});
  const torch::Tensor before = model.forward({input}).toTensor().detach();

  const auto report =
      bigtorch::load_checkpoint_and_dispatch(model, argv[1], {.device_map = {{"", "disk"}}});
  std::cout << report.streamed_bytes << " bytes streamed\n";
  return model.forward({input}).toTensor().allclose(before) ? 0 : 1;
}
