// Both containers of torch.save, and the pickles in them.

#include "harness.h"

void fuzz::one_input(std::string_view bytes) { open_and_read(in_memory(bytes)); }
