// A model that Python exported runs with no port, and streams its weights from its own archive.
// Try it on tests/fixtures/exported/language.pt2.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: exported PROGRAM.pt2\n", 1;

  const bigtorch::ExportedModule model(argv[1]);
  const auto report =
      bigtorch::load_checkpoint_and_dispatch(model, argv[1], {.device_map = {{"", "disk"}}});

  std::vector<torch::Tensor> inputs;
  for (bigtorch::ExportedInput input : model.inputs()) {
    std::ranges::replace(input.sizes, -1, 4);  // A size of -1 may vary.
    inputs.push_back(torch::ones(input.sizes, input.dtype));
  }
  for (const torch::Tensor& output : model.forward(inputs)) std::cout << output.sizes() << '\n';
  std::cout << report.streamed_bytes << " bytes streamed\n";
  return 0;
}
