#include "harness.h"

// Under this name, an input that claims to be a part of a split model is joined with others too.
void fuzz::one_input(std::string_view bytes) {
  write("model-00002-of-00002.gguf", bytes);
  open_and_read(write("model-00001-of-00002.gguf", bytes));
}
