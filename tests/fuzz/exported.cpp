// A .pt2 archive, as a program and as a checkpoint. The program is not run, since it may loop or
// allocate as much as it likes.

#include "bigtorch/exported.h"
#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  const bigtorch::ExportedModule model(in_memory(bytes));
  for (const std::string& method : model.methods()) (void)model.inputs(method);
  open_and_read(in_memory(bytes));
}
