// bigtorch-bench TASK [ARGUMENT...]: times one task once, and prints JSON. peer_tasks.py has the
// same tasks in Python.

#include <bigtorch/bigtorch.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include "cli/terminal.h"
#include "generate/measure.h"
#include "generate/models.h"

namespace bench {
namespace {

using Arguments = std::vector<std::string>;
using LanguageModel = std::shared_ptr<generate::LanguageModel>;

template <class Work>
void time(const Work& work) {
  generate::Stopwatch watch;
  [[maybe_unused]] const auto kept = work();
  watch.mark();
  watch.mark();
  nlohmann::ordered_json result;
  watch.add_to(result);
  std::cout << result.dump() << '\n';
}

torch::nn::Sequential linears(int count, int width) {
  torch::nn::Sequential model;
  for (int i = 0; i < count; ++i) model->push_back(torch::nn::Linear(width, width));
  return model;
}

torch::nn::Sequential empty_linears(int count, int width) {
  return bigtorch::init_empty_weights([&] { return linears(count, width); });
}

LanguageModel empty_model(const std::filesystem::path& folder) {
  const auto config = generate::Config::read(folder / "config.json");
  return bigtorch::init_empty_weights([&] { return generate::make_model(config); });
}

LanguageModel load(const std::filesystem::path& folder, at::ScalarType dtype = at::kBFloat16) {
  LanguageModel model = empty_model(folder);
  bigtorch::load_checkpoint_and_dispatch(model, folder, {.dtype = dtype});
  return model;
}

/// Decodes with weights that LibTorch allocated and the library has let go of.
void decode_plainly(const Arguments& arguments) {
  const LanguageModel model = load(arguments.at(0));
  for (const auto& parameter : model->parameters()) parameter.set_data(parameter.clone());
  const torch::InferenceMode inference;
  generate::Cache cache;
  generate::Stopwatch watch;
  at::Tensor token = torch::ones({1, 1}, at::kLong);
  for (int i = 0; i <= std::stoi(arguments.at(1)); ++i) {
    if (i > 0) token = model->forward(token, cache, 1).argmax(-1);
    watch.mark();
  }
  nlohmann::ordered_json result;
  watch.add_to(result);
  std::cout << result.dump() << '\n';
}

void plan(const Arguments& arguments) {
  const int layers = std::stoi(arguments.at(0)) / 2;
  torch::nn::Module model;
  for (int i = 0; i < layers / 100; ++i)
    model.register_module(std::to_string(i), empty_linears(100, 8));
  const int share = layers * (8 * 8 + 8) * 4 / 4;
  time([&] {
    return bigtorch::infer_auto_device_map(model, {{{0, share}, {1, share}, {"cpu", share}}});
  });
}

void load_tiny(const Arguments& arguments) {
  const auto model = empty_linears(std::stoi(arguments.at(1)) / 2, 8);
  const std::int64_t half = bigtorch::compute_module_sizes(model).at("") / 2;
  time([&] {
    return bigtorch::load_checkpoint_and_dispatch(model, arguments[0],
                                                  {.max_memory = {{"cpu", half}}});
  });
}

void save(const Arguments& arguments) {
  const LanguageModel model = load(arguments.at(0));
  time([&] { return bigtorch::save_model(model, arguments.at(1)), true; });
}

void flatten(const Arguments& arguments) {
  const LanguageModel model = load(arguments.at(0));
  const LanguageModel other = empty_model(arguments[0]);
  time([&] {
    bigtorch::FlatModel flat = bigtorch::flatten_inference_model(model);
    bigtorch::restore_inference_model(flat.buffer, flat.metadata, other);
    return flat;
  });
}

void run(const std::string& task, const Arguments& a) {
  if (task == "plain") return decode_plainly(a);
  if (task == "plan") return plan(a);
  if (task == "tiny") return load_tiny(a);
  if (task == "save") return save(a);
  if (task == "flatten") return flatten(a);
  if (task == "open") return time([&] { return bigtorch::Checkpoint(a.at(0)); });
  if (task == "open_program") return time([&] { return bigtorch::ExportedModule(a.at(0)); });
  if (task == "read") return time([&] { return bigtorch::load_state_dict(a.at(0)); });
  if (task == "cast") return time([&] { return load(a.at(0), at::kFloat); });
  if (task == "init_linear") return time([&] { return empty_linears(1000, 10'000); });
  if (task == "init_llama") return time([&] { return empty_model(a.at(0)); });
  if (task == "convert")
    return time([&] {
      return bigtorch::save_tensors(bigtorch::Checkpoint(a.at(0)).tensors(), a.at(1)), true;
    });
  if (task != "fill") throw std::runtime_error("there is no task '" + task + "'");
  const bigtorch::EmptyInit guard(a.at(0) == "skip");
  time([&] { return linears(1, 10'000); });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  std::string task;
  bench::Arguments arguments;
  return terminal::run_program("bigtorch-bench", argc, argv, [&](CLI::App& app) {
    app.add_option("task", task)->required();
    app.add_option("arguments", arguments);
    app.callback([&] { bench::run(task, arguments); });
  });
}
