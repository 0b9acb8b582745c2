// A config.json, which may name the folder's weights.

#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  write("a", kOneTensor);
  write("config.json", bytes);
  open_and_read(folder());
}
