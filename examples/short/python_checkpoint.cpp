// A file from Python's torch.save, whose keys are not this model's names.
// Try it on tests/fixtures/model_for_test/pt_model.bin.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: python_checkpoint FILE\n", 1;

  auto model = bigtorch::init_empty_weights([] {
    return torch::nn::Sequential(torch::nn::Linear(3, 4), torch::nn::BatchNorm1d(4),
                                 torch::nn::Linear(4, 5));
  });
  using bigtorch::rules::rename;
  const bigtorch::KeyRules rules{rename("linear1.*", "0.*"), rename("batchnorm.*", "1.*"),
                                 rename("linear2.*", "2.*")};
  try {
    bigtorch::load_checkpoint_and_dispatch(model, argv[1], {.strict = true, .rules = rules});
  } catch (const bigtorch::Error& error) {
    return std::cerr << error.what() << '\n', 1;
  }
  model->eval();
  std::cout << model->forward(torch::ones({1, 3})) << '\n';
  return 0;
}
