#include "harness.h"

void fuzz::one_input(std::string_view bytes) { open_and_read(write("model.safetensors", bytes)); }
