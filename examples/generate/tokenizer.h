#pragma once

#include <functional>

#include "bpe.h"
#include "config.h"

namespace generate {

/// Byte-level BPE, from a tokenizer.json. Throws for any feature of that file that it lacks.
///
/// Text passes through the steps of Hugging Face's tokenizers: added tokens are cut out, the rest
/// is normalised and cut into words, each word is encoded, and a template puts tokens around all.
class Tokenizer {
 public:
  /// `add_prefix_space`, if given, replaces the file's.
  explicit Tokenizer(const Config& file, std::optional<bool> add_prefix_space = {});

  /// Makes a text that is always one token, from an entry like those of "added_tokens". It keeps
  /// the id that it has, or takes the next free one; an entry that states another id is refused.
  void add_token(const Config& entry);
  [[nodiscard]] bool is_added(const std::string& text) const { return added_.contains(text); }
  [[nodiscard]] std::optional<std::int64_t> find(const std::string& text) const;

  [[nodiscard]] Tokens encode(const std::string& text) const;

  /// The token's bytes, which may be part of a character.
  [[nodiscard]] std::string decode(std::int64_t token) const;

 private:
  using Words = std::vector<std::string>;
  /// One step of the pre-tokenizer. It appends what it makes of a piece of text.
  using Step = std::function<void(std::string_view, Words&)>;

  struct AddedToken {
    std::int64_t id;
    /// Whether it is looked for in the normalised text, after the others have been cut out.
    bool normalized;
    /// The text that is looked for.
    std::string match;
    Config entry;
  };

  void read_normalizer(const Config& step);
  void read_pre_tokenizer(const Config& step, std::optional<bool> add_prefix_space);
  void read_post_processor(const Config& step);
  void add_split(std::string_view pattern, const Config& step);
  [[nodiscard]] std::string normalize(std::string_view text) const;
  void encode_around_added(std::string_view text, bool normalized, Tokens& tokens) const;
  void encode_words(std::string_view text, Tokens& tokens) const;

  Bpe bpe_;
  bool composes_ = false;
  std::vector<Step> steps_;
  bool is_byte_level_ = false;
  std::map<std::string, AddedToken> added_;
  std::unordered_map<std::int64_t, std::string> added_texts_;
  std::int64_t next_id_;
  Tokens prefix_;
  Tokens suffix_;
};

}  // namespace generate
