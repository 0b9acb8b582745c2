// The safetensors files of two ranks.

#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  write_each({"shard-1-model-1-of-1.safetensors", "shard-2-model-1-of-1.safetensors"}, bytes);
  open_and_read(folder(), {.allow_partial = true});
}
