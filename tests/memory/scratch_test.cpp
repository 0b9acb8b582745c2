#include "bigtorch/detail/memory/scratch.h"

#include <gtest/gtest.h>

#include "bigtorch/detail/memory/streamed_weight.h"

namespace bigtorch {

TEST(Scratch, KeepsTheRoomForACastOnlyWhileItsModelLives) {
  detail::Scratch scratch(std::make_shared<detail::Ledger>());
  const detail::StreamedModel small;
  const detail::StreamedModel large;
  const auto room_after_new_layout = [&] {
    scratch.set_room(Placement::cpu(), 100);
    return scratch.room(c10::kCPU);
  };
  scratch.make_room(&small, c10::kCPU, 200);
  scratch.make_room(&large, c10::kCPU, 300);
  EXPECT_EQ(room_after_new_layout(), 300);
  scratch.forget(&large);
  EXPECT_EQ(room_after_new_layout(), 200);
  scratch.forget(&small);
  EXPECT_EQ(room_after_new_layout(), 100);
}

}  // namespace bigtorch
