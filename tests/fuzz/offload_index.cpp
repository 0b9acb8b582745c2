#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  [[maybe_unused]] static const auto data = write("w.dat", "12345678");
  open_and_read(write("index.json", bytes));
}
