#pragma once

#include "support/files.h"

namespace bigtorch {

namespace nn = torch::nn;

/// accelerate's test model: 64, 72 and 100 bytes.
struct ModelForTestImpl : nn::Cloneable<ModelForTestImpl> {
  ModelForTestImpl() { ModelForTestImpl::reset(); }

  void reset() override {
    linear1 = register_module("linear1", nn::Linear(3, 4));
    batchnorm = register_module("batchnorm", nn::BatchNorm1d(4));
    linear2 = register_module("linear2", nn::Linear(4, 5));
  }

  at::Tensor forward(const at::Tensor& x) { return linear2(batchnorm(linear1(x))); }

  nn::Linear linear1{nullptr};
  nn::BatchNorm1d batchnorm{nullptr};
  nn::Linear linear2{nullptr};
};
TORCH_MODULE(ModelForTest);

inline ModelForTest empty_model_for_test() {
  ModelForTest model = init_empty_weights([] { return ModelForTest(); });
  model->eval();
  return model;
}

/// Whether the model computes what Python's did, with the weights in fixtures/model_for_test.
template <class Model>
testing::AssertionResult computes_as_python(Model& model) {
  const StateDict expected = load_state_dict(fixture("model_for_test/expected.safetensors"));
  return close(model->forward(expected.at("input")), expected.at("output"));
}

using ModulePtr = std::shared_ptr<nn::Module>;

struct Child {
  Child(std::string name, ModulePtr module) : name(std::move(name)), module(std::move(module)) {}
  template <class Impl>
  Child(std::string name, const nn::ModuleHolder<Impl>& holder)
      : Child(std::move(name), holder.ptr()) {}

  std::string name;
  ModulePtr module;
};

/// A module that only holds things.
inline ModulePtr group(const std::vector<Child>& children, const StateDict& parameters = {},
                       const StateDict& buffers = {}) {
  auto module = std::make_shared<nn::Module>();
  for (const auto& [name, value] : parameters)
    module->register_parameter(name, value, value.is_floating_point());
  for (const auto& child : children) module->register_module(child.name, child.module);
  for (const auto& [name, value] : buffers) module->register_buffer(name, value);
  return module;
}

inline at::Tensor bytes(std::int64_t count) { return torch::zeros({count}, at::kByte); }

inline nn::Sequential mlp(std::int64_t width, int layers) {
  nn::Sequential model;
  for (int i = 0; i < layers; ++i) model->push_back(nn::Linear(width, width));
  return model;
}

inline void freeze(nn::Module& model) {
  model.eval();
  for (const auto& parameter : model.parameters()) parameter.set_requires_grad(false);
}

/// A frozen model in memory, its checkpoint, and a way to load others from that.
template <class Model>
struct Saved {
  explicit Saved(std::function<Model()> factory, const fs::path& parent = fs::temp_directory_path())
      : make(std::move(factory)), reference(make()), folder(parent) {
    freeze(*reference);
    save_model(*reference, folder);
  }

  [[nodiscard]] Model empty() const {
    Model model = init_empty_weights(make);
    model->eval();
    return model;
  }

  [[nodiscard]] Model load(const LoadOptions& options) {
    Model model = empty();
    report = load_checkpoint_and_dispatch(*model, folder, options);
    return model;
  }

  [[nodiscard]] std::int64_t size() const { return compute_module_sizes(*reference).at(""); }

  std::function<Model()> make;
  Model reference;
  TempFolder folder;
  LoadReport report;
};

/// Eight layers of 256 KiB, which is where direct reads begin.
struct SavedMlp : Saved<nn::Sequential> {
  explicit SavedMlp(std::int64_t width = 256, int layers = 8,
                    const fs::path& parent = fs::temp_directory_path())
      : Saved([=] { return mlp(width, layers); }, parent),
        input(torch::randn({2, width})),
        output(reference->forward(input)) {}

  [[nodiscard]] testing::AssertionResult is_exact(nn::Sequential model) const {
    return identical(model->forward(input), output);
  }

  at::Tensor input;
  at::Tensor output;
};

inline LoadOptions on_cpu() { return {.device_map = {{"", "cpu"}}}; }
inline LoadOptions on_disk() { return {.device_map = {{"", "disk"}}}; }
inline LoadOptions within(ByteSize bytes) { return {.max_memory = {{"cpu", bytes}}}; }

/// The weight of a model that has only that one, loaded from a file with these values.
inline at::Tensor loaded_weight(const at::Tensor& values, const LoadOptions& options = on_disk()) {
  const ModulePtr model = init_empty_weights([&] {
    return group({}, {{"w", torch::empty(values.sizes(), values.options())}});
  });
  load_checkpoint_and_dispatch(model, TempFolder().save({{"w", values}}), options);
  return model->parameters()[0];
}

}  // namespace bigtorch
