#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "bigtorch/detail/core/system.h"

namespace bigtorch::detail {

/// Fills `out`, which is at least two pages long, with one read of a file opened with O_DIRECT.
///
/// Such a read takes whole pages of the file and of memory. So the ragged ends go to pages of their
/// own, and the rest lands on the whole pages of `out`, from where it is moved into place unless
/// the address and the offset agree modulo a page. Returns false if it fell short for any reason.
[[nodiscard]] inline bool read_direct(int fd, std::int64_t offset, std::span<std::byte> out) {
  const auto address = reinterpret_cast<std::intptr_t>(out.data());
  const std::int64_t skipped = round_up(address, kPage) - address;
  const std::int64_t end = offset + std::ssize(out);
  const std::int64_t first = round_down(offset, kPage);
  const std::int64_t body = round_down(offset + skipped, kPage);
  const std::int64_t tail = body + round_down(std::ssize(out) - skipped, kPage);

  alignas(kPage) std::array<std::byte, 3 * kPage> ends;
  const std::array<iovec, 3> parts{
      {{ends.data(), static_cast<std::size_t>(body - first)},
       {out.data() + skipped, static_cast<std::size_t>(tail - body)},
       {ends.data() + kPage, static_cast<std::size_t>(round_up(end, kPage) - tail)}}};
  if (::preadv(fd, parts.data(), parts.size(), first) < end - first) return false;

  const auto settle = [&](const iovec& part, std::int64_t start) {
    const std::int64_t from = std::max(start, offset);
    const std::int64_t to = std::min(start + static_cast<std::int64_t>(part.iov_len), end);
    const std::byte* source = static_cast<std::byte*>(part.iov_base) + (from - start);
    std::byte* target = out.data() + (from - offset);
    if (from < to && source != target) std::memmove(target, source, to - from);
  };
  settle(parts[1], body);
  settle(parts[0], first);
  settle(parts[2], tail);
  return true;
}

}  // namespace bigtorch::detail
