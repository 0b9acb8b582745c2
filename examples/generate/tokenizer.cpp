#include "tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <queue>

namespace generate {
namespace {

constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

auto splitter(const std::string& pattern, const Config& origin) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
      &pcre2_code_free);
  if (!code) origin.refuse("its split pattern is not valid: " + pcre2_message(error));
  return [code](std::string_view text, std::vector<std::string_view>& pieces) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), &pcre2_match_data_free);
    for (std::size_t start = 0; start < text.size();) {
      const int result =
          pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                      PCRE2_NOTEMPTY | (start > 0 ? PCRE2_NO_UTF_CHECK : 0), match.get(), nullptr);
      if (result == PCRE2_ERROR_NOMATCH) return pieces.push_back(text.substr(start));
      if (result < 0)
        throw std::runtime_error("the prompt cannot be split: " + pcre2_message(result));
      const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match.get());
      if (found[0] > start) pieces.push_back(text.substr(start, found[0] - start));
      pieces.push_back(text.substr(found[0], found[1] - found[0]));
      start = found[1];
    }
  };
}

/// The vocabulary spells each byte as a character: visible Latin-1 as itself, the rest from U+0100.
std::string raw_bytes(std::string_view spelled) {
  static const std::string shifted = [] {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) {
      if (byte <= 0x20 || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD)
        bytes += static_cast<char>(byte);
    }
    return bytes;
  }();
  std::string bytes;
  for (std::size_t i = 0; i < spelled.size(); ++i) {
    unsigned point = static_cast<unsigned char>(spelled[i]);
    if (point >= 0xE0) return std::string(spelled);
    if (point >= 0xC0)
      point = (point & 0x1FU) << 6U | (static_cast<unsigned char>(spelled.at(++i)) & 0x3FU);
    if (point >= 256 + shifted.size()) return std::string(spelled);
    bytes += point < 256 ? static_cast<char>(point) : shifted[point - 256];
  }
  return bytes;
}

}  // namespace

Tokenizer::Tokenizer(const Config& file) {
  file.require("normalizer", nullptr);
  read_pre_tokenizer(file.child("pre_tokenizer"));
  if (!is_byte_level_) file.refuse("only byte-level BPE is implemented; use --token-ids");
  read_model(file.child("model"));
  if (file.has("post_processor")) read_post_processor(file.child("post_processor"));
  for (const auto& item : file.get("added_tokens", nlohmann::json::array())) {
    const Config token = file.within(item);
    for (const char* flag : {"single_word", "lstrip", "rstrip"}) token.require(flag, false);
    const auto& [text, id] =
        added_.emplace_back(token.get<std::string>("content"), token.get<std::int64_t>("id"));
    if (text.empty()) file.refuse("an added token is empty");
    bytes_[id] = text;
  }
  std::stable_sort(added_.begin(), added_.end(),
                   [](const auto& a, const auto& b) { return a.first.size() > b.first.size(); });
}

void Tokenizer::read_model(const Config& model) {
  model.require("type", "BPE");
  model.require("dropout", 0.0);
  model.require("continuing_subword_prefix", "");
  model.require("end_of_word_suffix", "");
  ignore_merges_ = model.get("ignore_merges", false);
  for (const auto& [spelled, id] : model.get<std::map<std::string, std::int64_t>>("vocab"))
    ids_[bytes_[id] = raw_bytes(spelled)] = id;
  const auto id_of = [&](const std::string& spelled) {
    const auto found = ids_.find(raw_bytes(spelled));
    if (found == ids_.end())
      model.refuse("a merge uses '" + spelled + "', which is not in the vocabulary");
    return found->second;
  };
  for (const auto& merge : model.raw("merges")) {
    const std::string text =
        merge.is_string() ? merge.get<std::string>()
                          : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>();
    const std::string left = text.substr(0, text.find(' '));
    const std::string right = text.substr(text.find(' ') + 1);
    merges_.try_emplace({id_of(left), id_of(right)}, Merge{merges_.size(), id_of(left + right)});
  }
}

void Tokenizer::read_pre_tokenizer(const Config& step) {
  const auto type = step.get<std::string>("type", "none");
  if (type == "Sequence") {
    for (const auto& item : step.raw("pretokenizers")) read_pre_tokenizer(step.within(item));
  } else if (type == "ByteLevel" && !is_byte_level_) {
    step.require("add_prefix_space", false);
    if (step.get("use_regex", true)) splitters_.emplace_back(splitter(kGpt2Pattern, step));
    is_byte_level_ = true;
  } else if (type == "Digits" && !is_byte_level_) {
    splitters_.emplace_back(
        splitter(step.get("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)", step));
  } else if (type == "Split" && !is_byte_level_) {
    step.require("behavior", "Isolated");
    step.require("invert", false);
    splitters_.emplace_back(splitter(step.child("pattern").get<std::string>("Regex"), step));
  } else {
    step.refuse("the pre-tokenizer '" + type + "' is not implemented; use --token-ids");
  }
}

void Tokenizer::read_post_processor(const Config& step) {
  const auto type = step.get<std::string>("type");
  if (type == "Sequence") {
    for (const auto& item : step.raw("processors")) read_post_processor(step.within(item));
  } else if (type == "TemplateProcessing") {
    const nlohmann::json& items = step.raw("single");
    if (items.empty() || !items.back().contains("Sequence"))
      step.refuse("tokens after the prompt are not implemented");
    for (std::size_t i = 0; i + 1 < items.size(); ++i) {
      const auto name = step.within(items[i]).child("SpecialToken").get<std::string>("id");
      const auto ids =
          step.child("special_tokens").child(name).get<std::vector<std::int64_t>>("ids");
      prefix_.insert(prefix_.end(), ids.begin(), ids.end());
    }
  } else if (type != "ByteLevel") {
    step.refuse("the post-processor '" + type + "' is not implemented");
  }
}

std::vector<std::int64_t> Tokenizer::encode(const std::string& text) const {
  std::vector<std::int64_t> tokens = prefix_;
  const std::string_view all = text;
  std::size_t start = 0;
  for (std::size_t at = 0; at < all.size();) {
    const auto added = std::find_if(added_.begin(), added_.end(), [&](const auto& token) {
      return all.substr(at).starts_with(token.first);
    });
    if (added == added_.end()) {
      ++at;
      continue;
    }
    encode_plain(all.substr(start, at - start), tokens);
    tokens.push_back(added->second);
    start = at += added->first.size();
  }
  encode_plain(all.substr(start), tokens);
  return tokens;
}

void Tokenizer::encode_plain(std::string_view text, std::vector<std::int64_t>& tokens) const {
  Pieces pieces{text};
  for (const auto& split : splitters_) {
    for (const std::string_view piece : std::exchange(pieces, {})) split(piece, pieces);
  }
  for (const std::string_view word : pieces) encode_word(word, tokens);
}

void Tokenizer::encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const {
  if (const auto whole = ids_.find(std::string(word)); ignore_merges_ && whole != ids_.end())
    return tokens.push_back(whole->second);
  // A linked list of symbols. The pair of lowest rank merges first, the leftmost among equals.
  struct Symbol {
    std::int64_t token;
    int before;
    int after;
  };
  std::vector<Symbol> symbols;
  for (const char byte : word) {
    // As in Python, a byte that the vocabulary lacks is dropped.
    const auto id = ids_.find(std::string(1, byte));
    const auto index = static_cast<int>(symbols.size());
    if (id != ids_.end()) symbols.push_back({id->second, index - 1, index + 1});
  }
  const auto count = static_cast<int>(symbols.size());
  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || symbols[left].after >= count) return nullptr;
    const auto merge = merges_.find({symbols[left].token, symbols[symbols[left].after].token});
    return merge == merges_.end() ? nullptr : &merge->second;
  };
  std::priority_queue<std::pair<std::size_t, int>, std::vector<std::pair<std::size_t, int>>,
                      std::greater<>>
      queue;
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };
  for (int i = 0; i < count; ++i) offer(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;
    symbols[left].token = merge->token;
    symbols[left].after = std::exchange(symbols[symbols[left].after].after, count);
    if (symbols[left].after < count) symbols[symbols[left].after].before = left;
    offer(symbols[left].before);
    offer(left);
  }
  for (int i = 0; i < count; i = symbols[i].after) tokens.push_back(symbols[i].token);
}

std::string Tokenizer::decode(std::int64_t token) const {
  const auto found = bytes_.find(token);
  return found == bytes_.end() ? "" : found->second;
}

}  // namespace generate
