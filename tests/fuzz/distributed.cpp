// A distributed checkpoint's metadata and the data of its two ranks.

#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  write_each({".metadata", "__0_0.distcp", "__1_0.distcp"}, bytes);
  open_and_read(folder());
}
