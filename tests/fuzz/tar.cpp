// The tar container of torch.save. Its mark is put in place, so that every input reaches its
// reader.

#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  std::string file(bytes);
  file.resize(std::max<std::size_t>(file.size(), 512));
  open_and_read(in_memory(file.replace(257, 5, "ustar")));
}
