#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  [[maybe_unused]] static const auto shard = write("a", kOneTensor);
  open_and_read(write("model.index.json", bytes));
}
