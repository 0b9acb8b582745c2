// bigtorch-bench-adapters TASK MODEL FOLDER: checks or times adapters, and prints JSON. FOLDER has
// what peer_adapters.py wrote for the same model.

#include <bigtorch/bigtorch.h>
#include <torch/nn/functional/loss.h>
#include <torch/optim/adamw.h>

#include <future>

#include "cli/terminal.h"
#include "generate/measure.h"
#include "generate/model_files.h"
#include "generate/models.h"
#include "generate/program.h"

namespace adapters {
namespace {

using generate::seconds_of;
using Json = nlohmann::ordered_json;

struct Arguments {
  std::string task;
  std::string model;
  std::filesystem::path folder;
  std::string max_memory;
  std::string program;
  std::string dtype = "fp32";
  int steps = 20;
  std::int64_t tokens = 0;
};

struct Subject {
  explicit Subject(const Arguments& arguments)
      : folder(arguments.folder), peer(bigtorch::load_state_dict(folder / "peer.safetensors")) {
    generate::ModelFiles files = generate::open_model(arguments.model);
    model = arguments.program.empty()
                ? bigtorch::init_empty_weights([&] { return generate::make_model(files.config); })
                : generate::open_program(arguments.program, files.config);
    files.options.dtype = bigtorch::parse_dtype(arguments.dtype);
    if (files.options.dtype != at::kFloat) files.options.compute_dtype = at::kFloat;
    files.options.max_memory = bigtorch::parse_max_memory(arguments.max_memory);
    report = bigtorch::load_checkpoint_and_dispatch(model->weights(), files.path, files.options);
  }

  [[nodiscard]] bigtorch::Adapter adapter(const std::string& name, bool trainable = false) const {
    return bigtorch::load_adapter(model->weights(), folder / name, {.trainable = trainable});
  }

  [[nodiscard]] at::Tensor logits(const at::Tensor& tokens) const {
    generate::Cache cache;
    return model->forward(tokens, cache, tokens.size(1));
  }

  std::filesystem::path folder;
  bigtorch::StateDict peer;
  std::shared_ptr<generate::LanguageModel> model;
  bigtorch::LoadReport report;
};

double median(const std::vector<double>& values) {
  return at::tensor(values).median().item<double>();
}

/// Four threads with an adapter each, and one with none, run at once.
Json compare_logits(const Subject& subject) {
  const auto difference = [&](const std::string& name) {
    const torch::InferenceMode inference;
    const auto guard =
        bigtorch::use_adapter(subject.adapter(name == "base" ? "0" : name), name == "base" ? 0 : 1);
    return (subject.logits(subject.peer.at("tokens")) - subject.peer.at(name))
        .abs()
        .max()
        .item<double>();
  };
  std::map<std::string, std::future<double>> threads;
  for (const char* name : {"base", "0", "1", "2", "3"})
    threads[name] = std::async(std::launch::async, difference, name);
  Json result;
  for (auto& [name, thread] : threads) result["largest_difference"][name] = thread.get();
  return result;
}

/// Tokens with and without the adapter take turns, so that both meet the same machine.
Json time_tokens(const Subject& subject, int steps) {
  const bigtorch::Adapter adapter = subject.adapter("0");
  const torch::InferenceMode inference;
  const at::Tensor token = at::ones({1, 1}, at::kLong);
  generate::Cache cache;
  const auto step = [&] { return seconds_of([&] { subject.model->forward(token, cache, 1); }); };
  std::vector<double> base, adapted, switches;
  for (int i = 0; i < steps; ++i) {
    base.push_back(step());
    switches.push_back(seconds_of([&] { (void)bigtorch::use_adapter(adapter); }));
    const auto guard = bigtorch::use_adapter(adapter);
    adapted.push_back(step());
  }
  return {{"base_s", median(base)},
          {"adapted_s", median(adapted)},
          {"ratio", median(adapted) / median(base)},
          {"switch_s", median(switches)}};
}

/// With `--tokens`, batches are longer than the peer's, so only time and memory mean anything.
Json train(const Subject& subject, const Arguments& arguments) {
  const bigtorch::Adapter adapter = subject.adapter("start", /*trainable=*/true);
  torch::optim::AdamW optimizer(adapter.parameters(), torch::optim::AdamWOptions(1e-3));
  const auto guard = bigtorch::use_adapter(adapter);
  const at::Tensor& batches = subject.peer.at("batches");
  std::vector<double> losses, seconds;
  for (int i = 0; i < arguments.steps; ++i) {
    const at::Tensor text =
        arguments.tokens > 0 ? batches.flatten().narrow(0, i, arguments.tokens + 1) : batches[i];
    seconds.push_back(seconds_of([&] {
      optimizer.zero_grad();
      const at::Tensor loss = torch::nn::functional::cross_entropy(
          subject.logits(text.slice(0, 0, -1).unsqueeze(0))[0], text.slice(0, 1));
      loss.backward();
      optimizer.step();
      losses.push_back(loss.item<double>());
    }));
  }
  Json result{{"steps_s", seconds}, {"losses", losses}};
  if (arguments.tokens > 0) return result;
  const at::Tensor differences =
      at::tensor(losses) - subject.peer.at("losses").slice(0, 0, arguments.steps);
  result["largest_difference"] = differences.abs().max().item<double>();
  bigtorch::save_adapter(adapter, subject.folder / "trained");
  const torch::NoGradGuard no_grad;
  bigtorch::LazyTensors logits;
  logits.set("logits", bigtorch::LazyTensor(subject.logits(subject.peer.at("tokens"))));
  bigtorch::save_tensors(logits, subject.folder / "trained_logits");
  return result;
}

void run(const Arguments& arguments) {
  const std::int64_t baseline = generate::status_bytes("VmRSS");
  const Subject subject(arguments);
  Json result = arguments.task == "logits"  ? compare_logits(subject)
                : arguments.task == "token" ? time_tokens(subject, arguments.steps)
                                            : train(subject, arguments);
  result["resident_bytes"] = subject.report.resident_bytes;
  result["streamed_bytes"] = subject.report.streamed_bytes;
  result["bytes_read"] = subject.report.counters().bytes_read;
  result["stall_s"] = subject.report.counters().stall_seconds;
  result["rss_growth_bytes"] = generate::status_bytes("VmHWM") - baseline;
  std::cout << result.dump() << '\n';
}

}  // namespace
}  // namespace adapters

int main(int argc, char** argv) {
  adapters::Arguments arguments;
  return terminal::run_program("bigtorch-bench-adapters", argc, argv, [&](CLI::App& app) {
    app.add_option("task", arguments.task)
        ->required()
        ->check(CLI::IsMember({"logits", "token", "train"}));
    app.add_option("model", arguments.model)->required();
    app.add_option("folder", arguments.folder)->required();
    app.add_option("--max-memory", arguments.max_memory);
    app.add_option("--program", arguments.program);
    app.add_option("--dtype", arguments.dtype, "How weights are kept. They are computed in fp32");
    app.add_option("--steps", arguments.steps)->check(CLI::PositiveNumber);
    app.add_option("--tokens", arguments.tokens);
    app.callback([&] { adapters::run(arguments); });
  });
}
