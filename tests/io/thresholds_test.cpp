// A read is right on both sides of every size at which the library changes its method.

#include <random>

#include "support/direct_reads.h"
#include "support/models.h"

namespace bigtorch {
namespace {

constexpr std::int64_t kOneKiB = 1024;

/// Where a read gets a thread, joins a run, stays resident first, goes direct in a file and in a
/// buffer, and is cut into chunks.
constexpr std::array kTensorThresholds{16 * kOneKiB,  32 * kOneKiB,  64 * kOneKiB,
                                       128 * kOneKiB, 256 * kOneKiB, 2048 * kOneKiB};

/// A staging buffer is 1/128 of the budget. These put it below the smallest tensor, at the size of
/// a direct read, at that plus its page, and at its largest.
constexpr std::array kBudgetThresholds{128 * (8 * kOneKiB), 128 * (128 * kOneKiB),
                                       128 * (256 * kOneKiB), 128 * (260 * kOneKiB),
                                       128 * (2048 * kOneKiB)};

/// Matrices of about each threshold's size in fp32, with odd lengths between them.
StateDict matrices_near_thresholds(std::mt19937& random) {
  StateDict tensors;
  for (const std::int64_t bytes : kTensorThresholds) {
    for (const std::int64_t change : {-1, 0, 1}) {
      const std::int64_t columns = std::int64_t{2} << random() % 7;
      tensors.set(c10::str("m", tensors.size()),
                  torch::randn({bytes / 4 / columns + change, columns}));
    }
    tensors.set(c10::str("m", tensors.size()),
                torch::randn({2, 1 + static_cast<int>(random() % 600)}));
  }
  // A read that passes the end of its buffer shows only in a neighbour that is being read too, so
  // enough tensors to keep all readers busy fill a buffer exactly.
  for (int i = 0; i < 32; ++i) tensors.set(c10::str("m", tensors.size()), torch::randn({256, 256}));
  return tensors;
}

void expect_right_load(const StateDict& tensors, const fs::path& file, LoadOptions options,
                       bool transposed) {
  if (transposed) options.rules = {rules::transpose("*")};
  const auto as_in_model = [&](const at::Tensor& tensor) {
    return transposed ? tensor.t() : tensor;
  };
  const ModulePtr model = init_empty_weights([&] {
    StateDict parameters;
    for (const auto& [name, tensor] : tensors)
      parameters.set(name, torch::empty(as_in_model(tensor).sizes()));
    return group({}, parameters);
  });
  load_checkpoint_and_dispatch(model, file, options);
  for (const auto& [name, weight] : state_dict(model)) {
    ASSERT_TRUE(identical(weight, as_in_model(tensors.at(name)).to(*options.dtype))) << name;
  }
}

}  // namespace

TEST(Thresholds, EveryBudgetLoadsTheFilesValues) {
  std::mt19937 random(12);
  const StateDict tensors = matrices_near_thresholds(random);
  const TempFolder folder;
  folder.save(tensors);
  const fs::path file = misalign(folder);
  for (const std::int64_t threshold : kBudgetThresholds) {
    // A staging buffer grows in steps of 64 bytes.
    for (const std::int64_t budget : {threshold - 1, threshold, threshold + 128 * 64}) {
      for (const auto dtype : {at::kFloat, at::kBFloat16, at::kDouble}) {
        LoadOptions options{.max_memory = {{"cpu", budget}}, .dtype = dtype};
        const bool streams = budget != threshold && random() % 3 != 0;
        const bool transposed = budget > 2048 * kOneKiB && random() % 3 == 0;
        if (streams) options.device_map = {{"", "disk"}};
        if (random() % 2 == 0) drop_from_cache(file);
        SCOPED_TRACE(
            c10::str(budget, " ", dtype, " streams ", streams, " transposed ", transposed));
        expect_right_load(tensors, file, options, transposed);
      }
    }
  }
}

}  // namespace bigtorch
