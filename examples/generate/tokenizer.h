#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "config.h"

namespace generate {

/// Byte-level BPE, from a tokenizer.json. Throws for any feature of that file that it lacks.
class Tokenizer {
 public:
  explicit Tokenizer(const Config& file);

  [[nodiscard]] std::vector<std::int64_t> encode(const std::string& text) const;

  /// The token's bytes, which may be part of a character.
  [[nodiscard]] std::string decode(std::int64_t token) const;

 private:
  using Pieces = std::vector<std::string_view>;
  /// Cuts text into a pattern's matches and what lies between them.
  using Splitter = std::function<void(std::string_view, Pieces&)>;

  struct Merge {
    std::size_t rank;
    std::int64_t token;
  };

  void read_model(const Config& model);
  void read_pre_tokenizer(const Config& step);
  void read_post_processor(const Config& step);
  void encode_plain(std::string_view text, std::vector<std::int64_t>& tokens) const;
  void encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const;

  std::vector<Splitter> splitters_;
  bool is_byte_level_ = false;
  bool ignore_merges_ = false;
  /// By their raw bytes.
  std::unordered_map<std::string, std::int64_t> ids_;
  std::unordered_map<std::int64_t, std::string> bytes_;
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  /// Longest first.
  std::vector<std::pair<std::string, std::int64_t>> added_;
  std::vector<std::int64_t> prefix_;
};

}  // namespace generate
