#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "config.h"

namespace generate {

using Tokens = std::vector<std::int64_t>;

/// Byte-level byte-pair encoding: the "model" entry of a tokenizer.json.
///
/// Its vocabulary is *spelled*: each byte is written as one visible character, so a space is "Ġ".
class Bpe {
 public:
  explicit Bpe(const Config& model);

  /// Appends the tokens of one word, given as raw bytes.
  void encode(std::string_view word, Tokens& tokens) const;

  /// The token's raw bytes; empty for an id that the vocabulary lacks.
  [[nodiscard]] std::string decode(std::int64_t token) const;

  [[nodiscard]] std::optional<std::int64_t> find(const std::string& spelled) const;
  [[nodiscard]] std::int64_t size() const { return std::ssize(ids_); }

 private:
  struct Merge {
    std::size_t rank;
    std::int64_t token;
  };

  void read_merges();
  [[nodiscard]] std::int64_t id_of(const std::string& spelled, const char* user) const;
  [[nodiscard]] Tokens byte_tokens(std::string_view word) const;
  void merge(const Tokens& bytes, Tokens& tokens) const;

  Config model_;
  std::unordered_map<std::string, std::int64_t> ids_;
  std::unordered_map<std::int64_t, std::string> spellings_;
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  /// Whether a word that is in the vocabulary is taken whole.
  bool ignore_merges_;
  /// Whether a run of bytes that the vocabulary lacks becomes one unknown token.
  bool fuse_unknown_;
};

}  // namespace generate
