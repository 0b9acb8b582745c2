#include "bpe.h"

#include <queue>

#include "unicode.h"

namespace generate {
namespace {

/// The character for each byte: visible Latin-1 stands for itself, and the rest start at U+0100.
const std::u32string& byte_alphabet() {
  static const std::u32string alphabet = [] {
    std::u32string characters;
    char32_t next = 0x100;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool invisible = byte <= 0x20 || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD;
      characters += invisible ? next++ : byte;
    }
    return characters;
  }();
  return alphabet;
}

std::string spell(std::string_view bytes) {
  std::string spelled;
  for (const unsigned char byte : bytes) spelled += to_utf8(byte_alphabet()[byte]);
  return spelled;
}

}  // namespace

Bpe::Bpe(const Config& model)
    : model_(model),
      ids_(model.get<std::unordered_map<std::string, std::int64_t>>("vocab")),
      ignore_merges_(model.get("ignore_merges", false)),
      fuse_unknown_(model.get("fuse_unk", false)) {
  model.require("type", "BPE");
  model.require("dropout", 0.0);
  model.require("continuing_subword_prefix", "");
  model.require("end_of_word_suffix", "");
  // These matter only for a byte that the vocabulary lacks; see byte_tokens.
  model.ignore("unk_token byte_fallback");
  for (const auto& [spelled, id] : ids_) spellings_[id] = spelled;
  read_merges();
  model.refuse_unread();
}

void Bpe::read_merges() {
  std::size_t rank = 0;
  for (const auto& entry : model_.raw("merges")) {
    // A merge is "left right", or the two as a list.
    nlohmann::json pair = entry;
    if (const auto* text = entry.get_ptr<const std::string*>()) {
      const std::size_t space = text->find(' ');
      if (space != std::string::npos)
        pair = nlohmann::json::array({text->substr(0, space), text->substr(space + 1)});
    }
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
      model_.refuse("merge " + std::to_string(rank) + " is not a pair of tokens");
    const auto left = pair[0].get<std::string>();
    const auto right = pair[1].get<std::string>();
    // As in tokenizers, a merge that is listed twice has its last rank.
    merges_[{id_of(left, "a merge"), id_of(right, "a merge")}] = {rank++,
                                                                  id_of(left + right, "a merge")};
  }
}

std::optional<std::int64_t> Bpe::find(const std::string& spelled) const {
  const auto found = ids_.find(spelled);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::int64_t Bpe::id_of(const std::string& spelled, const char* user) const {
  if (const auto id = find(spelled)) return *id;
  model_.refuse(user + (" uses " + Config::quote(spelled)) + ", which is not in the vocabulary");
}

void Bpe::encode(std::string_view word, Tokens& tokens) const {
  if (const auto whole = find(spell(word)); whole && ignore_merges_)
    tokens.push_back(*whole);
  else
    merge(byte_tokens(word), tokens);
}

/// As in tokenizers, a byte that the vocabulary lacks becomes `unk_token`, or else is dropped.
Tokens Bpe::byte_tokens(std::string_view word) const {
  Tokens tokens;
  bool after_unknown = false;
  for (std::size_t i = 0; i < word.size(); ++i) {
    const auto id = find(spell(word.substr(i, 1)));
    if (id) {
      tokens.push_back(*id);
    } else {
      model_.require("byte_fallback", false);
      if (model_.has("unk_token") && !(fuse_unknown_ && after_unknown))
        tokens.push_back(id_of(model_.get<std::string>("unk_token"), "unk_token"));
    }
    after_unknown = !id;
  }
  return tokens;
}

/// The pair of lowest rank merges first, and the leftmost among equals.
void Bpe::merge(const Tokens& bytes, Tokens& tokens) const {
  // A linked list, by index. A symbol that has been merged away has nothing after it.
  struct Symbol {
    std::int64_t token;
    int before;
    int after;
  };
  const auto count = static_cast<int>(bytes.size());
  std::vector<Symbol> symbols;
  symbols.reserve(count);
  for (int i = 0; i < count; ++i) symbols.push_back({bytes[i], i - 1, i + 1});
  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || symbols[left].after >= count) return nullptr;
    const auto found = merges_.find({symbols[left].token, symbols[symbols[left].after].token});
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<std::size_t, int>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto consider = [&](int left) {
    if (const Merge* pair = merge_at(left)) queue.emplace(pair->rank, left);
  };
  for (int i = 0; i < count; ++i) consider(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* pair = merge_at(left);
    if (pair == nullptr || pair->rank != rank) continue;
    symbols[left].token = pair->token;
    symbols[left].after = std::exchange(symbols[symbols[left].after].after, count);
    if (symbols[left].after < count) symbols[symbols[left].after].before = left;
    consider(symbols[left].before);
    consider(left);
  }
  for (int i = 0; i < count; i = symbols[i].after) tokens.push_back(symbols[i].token);
}

std::string Bpe::decode(std::int64_t token) const {
  const auto found = spellings_.find(token);
  if (found == spellings_.end()) return "";
  std::string bytes;
  for (const char32_t character : code_points(found->second).value_or(U"")) {
    const std::size_t byte = byte_alphabet().find(character);
    // A token with a character from outside the alphabet is plain text.
    if (byte == std::u32string::npos) return found->second;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace generate
