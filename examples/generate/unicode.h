#pragma once

// The tokenizer's work on UTF-8 text.

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "config.h"

struct re_pattern_buffer;

namespace generate {

/// A regular expression that cuts text. It is compiled by Oniguruma, as in Hugging Face's
/// tokenizers, because other engines give `$`, `&&`, `{n}+` and more another meaning.
class SplitPattern {
 public:
  /// `origin` is named in the error for a pattern that is not valid.
  SplitPattern(std::string_view pattern, const Config& origin);

  /// Appends the matches in `text`, which is valid UTF-8, and what lies between them.
  void split(std::string_view text, std::vector<std::string>& pieces) const;

 private:
  std::shared_ptr<re_pattern_buffer> regex_;
};

/// The text's code points, or nothing if it is not valid UTF-8.
[[nodiscard]] std::optional<std::u32string> code_points(std::string_view text);

[[nodiscard]] std::string to_utf8(char32_t code_point);

/// Unicode's composed normal form, in which "e" and a combining accent become one character.
[[nodiscard]] std::string to_nfc(std::string_view text);

}  // namespace generate
