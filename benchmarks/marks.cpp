// bigtorch-bench-marks: the host's time for a resident model on one GPU, beside a plain module's.

#include <bigtorch/bigtorch.h>
#include <torch/library.h>

#include <ctime>
#include <future>

#include "cli/terminal.h"
#include "generate/models.h"
#include "simulator/streams.h"

// An op that does nothing, so that its time is the dispatcher's and the library's alone.
TORCH_LIBRARY(bigtorch_bench, library) {
  library.def("nothing(Tensor a, Tensor b) -> Tensor");
  library.impl("nothing", c10::DispatchKey::CompositeExplicitAutograd,
               [](const at::Tensor& a, const at::Tensor& /*b*/) { return a; });
}

namespace marks {
namespace {

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

/// Holds up the simulator's streams until the promise is kept. Waking their threads would take
/// more of the host's time than the ops do.
std::promise<void> hold_simulated_streams() {
  std::promise<void> hold;
  if (!bigtorch::Placement(0).device().is_privateuseone()) return hold;
  const std::shared_future<void> released = hold.get_future();
  for (int device = 0; device < simulator::kDevices; ++device) {
    for (int stream = 0; stream < simulator::kStreams; ++stream)
      simulator::queue_of(device, stream).push([released] { released.wait(); });
  }
  return hold;
}

/// The median time of `work(0)` and of `work(1)`, which take turns. What `work` returns is waited
/// for outside the time.
template <class Work>
nlohmann::ordered_json plain_and_dispatched(const Work& work) {
  constexpr int kRounds = 41;
  std::array<std::vector<double>, 2> seconds;
  for (int i = 0; i < 2 * kRounds; ++i) {
    std::promise<void> hold = hold_simulated_streams();
    const double start = thread_seconds();
    const at::Tensor result = work(i % 2);
    seconds.at(i % 2).push_back(thread_seconds() - start);
    hold.set_value();
    (void)result.cpu();
  }
  for (auto& times : seconds) std::ranges::sort(times);
  const double plain = seconds[0][kRounds / 2];
  const double dispatched = seconds[1][kRounds / 2];
  return {{"plain_s", plain}, {"dispatched_s", dispatched}, {"ratio", dispatched / plain}};
}

void run() {
  const generate::Config config(nlohmann::json::parse(R"({
      "model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8,
      "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64})"),
                                "the benchmark");
  at::globalContext().setSDPUseCuDNN(false);
  const std::array models{generate::make_model(config), generate::make_model(config)};
  const c10::Device device = bigtorch::Placement(0).device();
  bigtorch::dispatch_model(models[1], bigtorch::DeviceMap{{"", 0}});
  models[0]->to(device);

  const c10::InferenceMode inference;
  const at::Tensor token = torch::ones({1, 1}, at::kLong).to(device);
  std::array<generate::Cache, 2> caches;
  std::array<at::Tensor, 2> logits;
  nlohmann::ordered_json result;
  result["token"] = plain_and_dispatched(
      [&](int i) { return logits.at(i) = models.at(i)->forward(token, caches.at(i), 1); });
  const auto nothing = c10::Dispatcher::singleton()
                           .findSchemaOrThrow("bigtorch_bench::nothing", "")
                           .typed<at::Tensor(const at::Tensor&, const at::Tensor&)>();
  result["1000 empty ops"] = plain_and_dispatched([&](int i) {
    for (int call = 0; call < 1000; ++call) nothing.call(logits.at(i), logits.at(i));
    return logits.at(i);
  });
  std::cout << result.dump() << '\n';
}

}  // namespace
}  // namespace marks

int main(int argc, char** argv) {
  bool simulate = false;
  return terminal::run_program("bigtorch-bench-marks", argc, argv, [&](CLI::App& app) {
    app.add_flag("--simulate", simulate, "Use the tests' simulated GPU");
    app.callback([&] {
      if (simulate) simulator::install();
      marks::run();
      if (simulate) simulator::drain_all();
    });
  });
}
