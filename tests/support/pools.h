#pragma once

#include "support/devices.h"

namespace bigtorch {

/// That many bytes for weights on the best device, and none in RAM if that is an accelerator.
inline MaxMemory on_best_device(ByteSize bytes) { return {{best_device(), bytes}}; }

/// The bytes that `work` makes a model read.
template <class Work>
std::int64_t bytes_read_by(const LiveCounters& counters, const Work& work) {
  const std::int64_t before = counters().bytes_read;
  work();
  return counters().bytes_read - before;
}

/// A saved MLP that is loaded once, with its result on the device where it runs.
struct RunningMlp : SavedMlp {
  explicit RunningMlp(const LoadOptions& options, int layers = 16, std::int64_t width = 256)
      : SavedMlp(width, layers), model(load(options)) {
    nn::Sequential plain = empty();
    load_checkpoint_and_dispatch(plain, folder,
                                 {.device_map = {{"", model->parameters()[0].device()}}});
    output = plain->forward(input);
  }

  /// Returns the bytes that these passes read.
  std::int64_t run(int passes = 1) {
    return bytes_read_by(report.counters, [&] {
      for (int pass = 0; pass < passes; ++pass) EXPECT_TRUE(is_exact(model));
    });
  }

  /// A letter for each layer: R if it is resident, and a dot if not.
  [[nodiscard]] std::string residents() const {
    std::string letters;
    for (std::size_t i = 0; i < model->size(); ++i)
      letters += report.counters(std::to_string(i) + ".weight").resident_bytes > 0 ? 'R' : '.';
    return letters;
  }

  nn::Sequential model;
};

}  // namespace bigtorch
