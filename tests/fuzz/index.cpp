#include "harness.h"

void fuzz::one_input(std::string_view bytes) {
  constexpr std::string_view kShard(
      "\x35\0\0\0\0\0\0\0"
      R"({"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}x)",
      62);
  [[maybe_unused]] static const auto shard = write("a", kShard);
  open_and_read(write("model.index.json", bytes));
}
