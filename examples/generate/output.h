#pragma once

// How bigtorch-generate prints its texts.

#include <bigtorch/error.h>

#include <bit>
#include <iostream>

#include "generator.h"
#include "tokenizer.h"

namespace generate {

/// Writes text as it comes: whole characters only, and no control codes but newline and tab.
class TextStream {
 public:
  void write(const std::string& bytes) {
    pending_ += bytes;
    const auto lead = std::find_if(pending_.rbegin(), pending_.rend(),
                                   [](unsigned char c) { return c < 0x80 || c >= 0xC0; });
    const int length =
        lead == pending_.rend() ? 0 : std::countl_one(static_cast<unsigned char>(*lead));
    if (length > lead - pending_.rbegin() + 1) return;
    for (std::string_view rest = pending_; !rest.empty();) {
      const std::string_view line = rest.substr(0, rest.find_first_of("\n\t"));
      std::cout << bigtorch::printable(line) << rest.substr(line.size(), 1);
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    }
    pending_.clear();
    std::cout.flush();
  }

 private:
  std::string pending_;
};

/// Prints each prompt and its new text, in order. The first that has not ended is printed as it
/// comes, and the others wait for it.
class Printer {
 public:
  /// Without a tokenizer, it prints the ids of the new tokens.
  Printer(std::vector<std::string> prompts, const std::optional<Tokenizer>& tokenizer, Tokens stops)
      : waiting_(std::move(prompts)), tokenizer_(tokenizer), stops_(std::move(stops)) {
    flush();
  }

  void add(const Step& step) {
    for (const auto& [number, tokens] : step.tokens) {
      for (const std::int64_t token : tokens) {
        if (!tokenizer_)
          waiting_[number] += std::to_string(token) + " ";
        else if (std::ranges::count(stops_, token) == 0)
          waiting_[number] += tokenizer_->decode(token);
      }
    }
    finished_.insert(step.finished.begin(), step.finished.end());
    flush();
  }

 private:
  void flush() {
    while (current_ < waiting_.size()) {
      out_.write(std::exchange(waiting_[current_], ""));
      if (!finished_.contains(current_)) return;
      out_ = {};
      std::cout << (++current_ < waiting_.size() ? "\n---\n" : "\n") << std::flush;
    }
  }

  std::vector<std::string> waiting_;
  const std::optional<Tokenizer>& tokenizer_;
  Tokens stops_;
  std::set<std::size_t> finished_;
  std::size_t current_ = 0;
  TextStream out_;
};

}  // namespace generate
