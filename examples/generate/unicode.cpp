#include "unicode.h"

// Without these, the header defines `UChar`, and names that the C library's <regex.h> has too.
#define ONIG_ESCAPE_UCHAR_COLLISION
#define ONIG_ESCAPE_REGEX_T_COLLISION
#define re_registers onig_registers
#include <oniguruma.h>
#undef re_registers
#include <utf8proc.h>

#include <array>
#include <cstdlib>

namespace generate {
namespace {

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string oniguruma_message(int code, OnigErrorInfo* details) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  onig_error_code_to_str(message.data(), code, details);
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

SplitPattern::SplitPattern(std::string_view pattern, const Config& origin) {
  OnigEncoding utf8 = ONIG_ENCODING_UTF8;
  [[maybe_unused]] static const int initialised = onig_initialize(&utf8, 1);
  OnigRegex regex = nullptr;
  OnigErrorInfo details{};
  const int result =
      onig_new(&regex, unsigned_bytes(pattern), unsigned_bytes(pattern) + pattern.size(),
               ONIG_OPTION_NONE, utf8, ONIG_SYNTAX_ONIGURUMA, &details);
  if (result != ONIG_NORMAL)
    origin.refuse("its split pattern is not valid: " + oniguruma_message(result, &details));
  regex_.reset(regex, &onig_free);
}

void SplitPattern::split(std::string_view text, std::vector<std::string>& pieces) const {
  const std::shared_ptr<OnigRegion> match(onig_region_new(),
                                          [](OnigRegion* region) { onig_region_free(region, 1); });
  const unsigned char* begin = unsigned_bytes(text);
  const unsigned char* end = begin + text.size();
  std::ptrdiff_t done = 0;
  const auto cut_at = [&](std::ptrdiff_t position) {
    if (position <= done) return;
    pieces.emplace_back(text.substr(done, position - done));
    done = position;
  };
  for (const unsigned char* from = begin; from < end;) {
    const int found = onig_search(regex_.get(), begin, end, from, end, match.get(), 0);
    if (found == ONIG_MISMATCH) break;
    if (found < 0)
      throw std::runtime_error("the prompt cannot be split: " + oniguruma_message(found, nullptr));
    cut_at(match->beg[0]);
    cut_at(match->end[0]);
    // An empty match cuts too, and then the search moves on by one character.
    from = std::max(begin + match->end[0], from + utf8proc_utf8class[*from]);
  }
  cut_at(end - begin);
}

std::optional<std::u32string> code_points(std::string_view text) {
  std::u32string points;
  while (!text.empty()) {
    utf8proc_int32_t point = 0;
    const auto length = utf8proc_iterate(unsigned_bytes(text), std::ssize(text), &point);
    if (length < 0) return std::nullopt;
    points += static_cast<char32_t>(point);
    text.remove_prefix(length);
  }
  return points;
}

std::string to_utf8(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::string to_nfc(std::string_view text) {
  utf8proc_uint8_t* composed = nullptr;
  const auto length = utf8proc_map(unsigned_bytes(text), std::ssize(text), &composed,
                                   utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::shared_ptr<void> owner(composed, &std::free);
  if (length < 0) throw std::runtime_error(utf8proc_errmsg(length));
  return {composed, composed + length};
}

}  // namespace generate
