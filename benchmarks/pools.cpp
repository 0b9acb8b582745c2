// bigtorch-bench-pools TASK PATH: measures what follows from use, on real models. pools.py runs it.

#include <bigtorch/bigtorch.h>
#include <torch/utils.h>

#include <thread>

#include "cli/terminal.h"
#include "generate/generator.h"
#include "generate/measure.h"
#include "generate/model_files.h"
#include "generate/models.h"
#include "generate/program.h"

namespace pools {
namespace {

namespace fs = std::filesystem;
using bigtorch::LoadOptions;
using generate::seconds_of;
using Json = nlohmann::ordered_json;

/// A loaded model, and one request to it.
struct Service {
  bigtorch::LoadReport report;
  std::function<at::Tensor()> request;

  [[nodiscard]] double megabytes_for_request() const {
    report.counters.reset();
    request();
    return static_cast<double>(report.counters().bytes_read) / 1e6;
  }
};

/// A request encodes `inputs`, and then decodes greedily. It gives the logits of every step.
Service encoder_decoder(const fs::path& program, const char* id,
                        const std::vector<at::Tensor>& inputs, std::int64_t first_token, int tokens,
                        const LoadOptions& options) {
  const auto model = std::make_shared<bigtorch::ExportedModule>(program);
  return {bigtorch::load_checkpoint_and_dispatch(model, id, options), [=] {
            std::vector<at::Tensor> arguments = inputs;
            arguments[0] = model->call("encode", inputs)[0];
            arguments.insert(arguments.begin(), at::full({1, 1}, first_token, at::kLong));
            at::Tensor logits;
            for (int i = 0; i < tokens; ++i) {
              logits = model->call("decode", arguments)[0];
              arguments[0] = at::cat({arguments[0], logits.narrow(1, -1, 1).argmax(-1)}, 1);
            }
            return logits;
          }};
}

Service t5(const fs::path& programs, int tokens, const LoadOptions& options) {
  const at::Tensor text =
      at::tensor({13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1}, at::kLong).unsqueeze(0);
  return encoder_decoder(programs / "flan-t5-base.pt2", "google/flan-t5-base",
                         {text, at::ones_like(text)}, 0, tokens, options);
}

/// A request continues the prompt. `program` may be empty for a model that is ported.
Service causal(const fs::path& name, const fs::path& program, const generate::Tokens& prompt,
               int tokens, LoadOptions options, const generate::Generator::OnStep& on_step = {}) {
  const generate::ModelFiles files = generate::open_model(name);
  const auto model =
      program.empty()
          ? bigtorch::init_empty_weights([&] { return generate::make_model(files.config); })
          : generate::open_program(program, files.config);
  options.compute_dtype = at::kFloat;
  return {bigtorch::load_checkpoint_and_dispatch(model->weights(), files.path, options), [=] {
            generate::Generator generator(model, {.max_new_tokens = tokens, .ends_at_stop = false});
            return at::tensor(generator.generate({prompt}, on_step)[0], at::kLong);
          }};
}

void in_four_threads(const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&, i] {
      at::init_num_threads();
      work(i);
    });
}

/// Three models in one pool of 1 GB.
Json three_models(const fs::path& programs) {
  at::set_num_threads(1);
  const at::Tensor sound = at::randn({1, 80, 3000});
  const auto open = [&](int i, const LoadOptions& options) {
    if (i == 0)
      return encoder_decoder(programs / "whisper-small.pt2", "openai/whisper-small", {sound}, 50258,
                             4, options);
    if (i == 1) return t5(programs, 4, options);
    return causal("HuggingFaceTB/SmolLM2-360M-Instruct", programs / "smollm2-360M.pt2",
                  {504, 3575, 282}, 4, options);
  };
  const std::array alone{open(0, {}).request(), open(1, {}).request(), open(2, {}).request()};
  bigtorch::clear_device_cache();
  std::ofstream("/proc/self/clear_refs") << "5";
  const std::int64_t baseline = generate::status_bytes("VmRSS");
  const bigtorch::MemoryPool pool(bigtorch::MaxMemory{{"cpu", "1GB"}});
  const std::array services{open(0, {.pool = pool}), open(1, {.pool = pool}),
                            open(2, {.pool = pool})};
  std::atomic<int> wrong = 0;
  in_four_threads([&](int thread) {
    for (int i = thread; i < thread + 3; ++i)
      wrong += services.at(i % 3).request().equal(alone.at(i % 3)) ? 0 : 1;
  });
  bigtorch::clear_device_cache();
  Json result{{"wrong_results", wrong.load()},
              {"rss_at_rest", generate::status_bytes("VmRSS") - baseline},
              {"rss_peak_with_activations", generate::status_bytes("VmHWM") - baseline}};
  std::cerr << pool.summary();
  for (int i = 0; i < 3; ++i)
    result["megabytes_after_switch_to_smollm2"].push_back(services[2].megabytes_for_request());
  return result;
}

Json t5_requests(const fs::path& programs) {
  const Service service = t5(programs, 10, {.max_memory = {{"cpu", "600MB"}}});
  Json result;
  for (int i = 0; i < 5; ++i)
    result["megabytes_for_request"].push_back(service.megabytes_for_request());
  std::cerr << service.report.counters.summary();
  return result;
}

/// granite, with the experts that follow use and then with those that it began with.
Json experts(const fs::path& programs, const std::string& text, std::int64_t budget) {
  const char* id = "ibm-granite/granite-3.1-1b-a400m-instruct";
  const generate::Tokens prompt = generate::open_model(id).tokenizer().encode(text);
  constexpr int kTokens = 64;
  LoadOptions options{.max_memory = {{"cpu", budget}}};
  Json result;
  for (const char* name : {"following_use", "fixed_set"}) {
    generate::Stopwatch watch;
    bigtorch::LiveCounters counters;
    const Service service = causal(id, programs / "granite.pt2", prompt, kTokens + 1, options,
                                   [&](const generate::Step& step) {
                                     watch.mark();
                                     if (step.is_first) counters.reset();
                                   });
    counters = service.report.counters;
    watch.mark();
    service.request();
    watch.add_to(result[name]);
    result[name]["read_bytes_per_token"] = counters().bytes_read / kTokens;
    std::cerr << counters.summary();
    options.device_map = service.report.device_map;
  }
  return result;
}

/// One thread and then four, which start at different points of a pass, decode on one model.
Json shared_reads(const fs::path& folder) {
  at::set_num_threads(1);
  const Service service = causal(folder, {}, {1}, 8, {.max_memory = {{"cpu", "2GB"}}});
  Json result;
  const double alone =
      seconds_of([&] { result["megabytes_for_one"] = service.megabytes_for_request(); });
  service.report.counters.reset();
  std::array<double, 4> together{};
  in_four_threads([&](int thread) {
    std::this_thread::sleep_for(std::chrono::duration<double>(thread * alone / 8 / 3));
    together.at(thread) = seconds_of(service.request);
  });
  result["megabytes_for_four"] = static_cast<double>(service.report.counters().bytes_read) / 1e6;
  result["seconds_for_one"] = alone;
  result["seconds_for_each_of_four"] = together;
  return result;
}

}  // namespace
}  // namespace pools

int main(int argc, char** argv) {
  std::string task;
  std::string path;
  std::string prompt;
  std::int64_t budget = 0;
  const std::map<std::string, std::function<pools::Json(const std::filesystem::path&)>> tasks{
      {"three", pools::three_models},
      {"t5", pools::t5_requests},
      {"experts", [&](const auto& programs) { return pools::experts(programs, prompt, budget); }},
      {"threads", pools::shared_reads}};
  return terminal::run_program("bigtorch-bench-pools", argc, argv, [&](CLI::App& app) {
    app.add_option("task", task)->required()->check(CLI::IsMember(tasks));
    app.add_option("path", path, "The folder of the programs, or for threads that of a model")
        ->required();
    app.add_option("prompt", prompt, "For experts");
    app.add_option("budget", budget, "For experts, in bytes");
    app.callback([&] { std::cout << tasks.at(task)(path).dump() << '\n'; });
  });
}
