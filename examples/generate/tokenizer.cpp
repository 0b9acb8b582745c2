#include "tokenizer.h"

#include "unicode.h"

namespace generate {
namespace {

constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse_step(const Config& step, const std::string& kind) {
  step.refuse("the " + kind + " " + Config::quote(step.get<std::string>("type", "none")) +
              " is not implemented; use --token-ids");
}

}  // namespace

Tokenizer::Tokenizer(const Config& file, std::optional<bool> add_prefix_space)
    : bpe_(file.child("model")), next_id_(bpe_.size()) {
  if (file.has("normalizer")) read_normalizer(file.child("normalizer"));
  read_pre_tokenizer(file.child("pre_tokenizer"), add_prefix_space);
  if (!is_byte_level_) file.refuse("only byte-level BPE is implemented; use --token-ids");
  if (file.has("post_processor")) read_post_processor(file.child("post_processor"));
  if (const Config decoder = file.child("decoder"); decoder.has("type"))
    if (decoder.raw("type") != "ByteLevel") refuse_step(decoder, "decoder");
  for (const Config& entry : file.children("added_tokens")) add_token(entry);
  // transformers neither truncates nor pads unless the caller asks it to.
  file.ignore("version truncation padding");
  file.refuse_unread();
}

void Tokenizer::read_normalizer(const Config& step) {
  const auto type = step.get<std::string>("type");
  if (type == "Sequence") {
    for (const Config& item : step.children("normalizers")) read_normalizer(item);
  } else if (type == "NFC") {
    composes_ = true;
  } else {
    refuse_step(step, "normalizer");
  }
}

void Tokenizer::add_split(std::string_view pattern, const Config& step) {
  steps_.emplace_back([regex = SplitPattern(pattern, step)](std::string_view text, Words& words) {
    regex.split(text, words);
  });
}

void Tokenizer::read_pre_tokenizer(const Config& step, std::optional<bool> add_prefix_space) {
  const auto type = step.get<std::string>("type", "none");
  // A step after ByteLevel would see the spelled bytes rather than the text.
  if (is_byte_level_) refuse_step(step, "pre-tokenizer after ByteLevel");
  if (type == "Sequence") {
    for (const Config& item : step.children("pretokenizers"))
      read_pre_tokenizer(item, add_prefix_space);
  } else if (type == "ByteLevel") {
    if (add_prefix_space.value_or(step.get("add_prefix_space", false))) {
      steps_.emplace_back([](std::string_view text, Words& words) {
        words.emplace_back(text.starts_with(' ') ? "" : " ").append(text);
      });
    }
    if (step.get("use_regex", true)) add_split(kGpt2Pattern, step);
    step.ignore("trim_offsets");
    is_byte_level_ = true;
  } else if (type == "Digits") {
    add_split(step.get("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)", step);
  } else if (type == "Split") {
    step.require("behavior", "Isolated");
    // `invert` swaps the matches with the text between them, and Isolated keeps both.
    step.ignore("invert");
    step.child("pattern").require("String", nullptr);
    add_split(step.child("pattern").get<std::string>("Regex"), step);
  } else {
    refuse_step(step, "pre-tokenizer");
  }
  step.refuse_unread();
}

void Tokenizer::read_post_processor(const Config& step) {
  const auto type = step.get<std::string>("type");
  if (type == "Sequence") {
    for (const Config& item : step.children("processors")) read_post_processor(item);
  } else if (type == "TemplateProcessing") {
    if (!prefix_.empty() || !suffix_.empty()) step.refuse("a second template is not implemented");
    int prompts = 0;
    for (const Config& item : step.children("single")) {
      if (item.has("Sequence")) {
        ++prompts;
        continue;
      }
      const auto name = item.child("SpecialToken").get<std::string>("id");
      const auto ids = step.child("special_tokens").child(name).get<Tokens>("ids");
      Tokens& side = prompts == 0 ? prefix_ : suffix_;
      side.insert(side.end(), ids.begin(), ids.end());
    }
    if (prompts != 1) step.refuse("its template must hold the prompt once");
  } else if (type != "ByteLevel") {
    refuse_step(step, "post-processor");
  }
}

std::optional<std::int64_t> Tokenizer::find(const std::string& text) const {
  return is_added(text) ? added_.at(text).id : bpe_.find(text);
}

void Tokenizer::add_token(const Config& entry) {
  const auto text = entry.get<std::string>("content");
  if (text.empty() || !code_points(text)) entry.refuse("an added token is empty or not UTF-8");
  const std::int64_t id = find(text).value_or(next_id_);
  if (entry.get("id", id) != id) {
    entry.refuse("the added token " + Config::quote(text) + " is listed with id " +
                 entry.raw("id").dump() + ", but the vocabulary gives it " + std::to_string(id));
  }
  if (id == next_id_) ++next_id_;
  const bool normalized = entry.get("normalized", !entry.get("special", false));
  added_.insert_or_assign(text,
                          AddedToken{id, normalized, normalized ? normalize(text) : text, entry});
  added_texts_[id] = text;
}

std::string Tokenizer::normalize(std::string_view text) const {
  return composes_ ? to_nfc(text) : std::string(text);
}

Tokens Tokenizer::encode(const std::string& text) const {
  if (!code_points(text)) throw std::runtime_error("the prompt is not valid UTF-8");
  Tokens tokens = prefix_;
  encode_around_added(text, /*normalized=*/false, tokens);
  tokens.insert(tokens.end(), suffix_.begin(), suffix_.end());
  return tokens;
}

/// Cuts out the added tokens of one kind, leftmost first and then longest, and hands what lies
/// between them to the next step.
void Tokenizer::encode_around_added(std::string_view text, bool normalized, Tokens& tokens) const {
  const auto encode_between = [&](std::string_view between) {
    if (between.empty()) return;
    if (normalized)
      encode_words(between, tokens);
    else
      encode_around_added(normalize(between), /*normalized=*/true, tokens);
  };
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size();) {
    const AddedToken* longest = nullptr;
    for (const auto& [content, token] : added_) {
      if (token.normalized == normalized && text.substr(at).starts_with(token.match) &&
          (longest == nullptr || token.match.size() > longest->match.size()))
        longest = &token;
    }
    if (longest == nullptr) {
      ++at;
      continue;
    }
    // These flags matter only for a token that is in the prompt.
    for (const char* flag : {"single_word", "lstrip", "rstrip"})
      longest->entry.require(flag, false);
    encode_between(text.substr(start, at - start));
    tokens.push_back(longest->id);
    start = at += longest->match.size();
  }
  encode_between(text.substr(start));
}

void Tokenizer::encode_words(std::string_view text, Tokens& tokens) const {
  Words words{std::string(text)};
  for (const Step& step : steps_) {
    for (const std::string& piece : std::exchange(words, {})) step(piece, words);
  }
  for (const std::string& word : words) bpe_.encode(word, tokens);
}

std::string Tokenizer::decode(std::int64_t token) const {
  const auto added = added_texts_.find(token);
  return added == added_texts_.end() ? bpe_.decode(token) : added->second;
}

}  // namespace generate
