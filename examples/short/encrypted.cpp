// Streams a model from storage that the application decrypts itself, so that the weights are never
// on the disk in the clear. Try it on tests/fixtures/model_for_test/pt_model.bin.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

#include <fstream>

namespace {

// This is no real cipher. Use one that can start at any offset, such as AES in counter mode.
std::byte key_at(std::int64_t offset) { return static_cast<std::byte>(offset * 167 + 13); }

class EncryptedStorage : public bigtorch::ByteSource {
 public:
  // An application would be given the encrypted bytes. This example makes them from a plain file.
  explicit EncryptedStorage(std::string path) : name_(std::move(path)) {
    std::ifstream file(name_, std::ios::binary);
    for (char byte = 0; file.get(byte);)
      bytes_.push_back(static_cast<std::byte>(byte) ^ key_at(std::ssize(bytes_)));
  }

  // Several threads call this at once.
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    for (std::int64_t i = 0; i < std::ssize(out); ++i)
      out[i] = bytes_[offset + i] ^ key_at(offset + i);
  }
  [[nodiscard]] std::int64_t size() const override { return std::ssize(bytes_); }
  [[nodiscard]] const std::string& name() const override { return name_; }

 private:
  std::string name_;
  std::vector<std::byte> bytes_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: encrypted FILE\n", 1;

  auto model = bigtorch::init_empty_weights([] {
    return torch::nn::Sequential({{"linear1", torch::nn::Linear(3, 4)},
                                  {"batchnorm", torch::nn::BatchNorm1d(4)},
                                  {"linear2", torch::nn::Linear(4, 5)}});
  });
  try {
    // "disk" means that a weight is read from the storage at each use.
    bigtorch::load_checkpoint_and_dispatch(model, std::make_shared<EncryptedStorage>(argv[1]),
                                           {.device_map = {{"", "disk"}}});
  } catch (const bigtorch::Error& error) {
    return std::cerr << error.what() << '\n', 1;
  }
  model->eval();
  std::cout << model->forward(torch::ones({1, 3})) << '\n';
  return 0;
}
