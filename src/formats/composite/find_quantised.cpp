// Pairs quantised codes with their scales. No standard names them, so a scale is known by the words
// of its name together with the narrow dtype of the tensor beside it.

#include <algorithm>
#include <map>
#include <unordered_map>

#include "bigtorch/detail/core/names.h"
#include "bigtorch/detail/core/strings.h"
#include "formats/composite/composite.h"

namespace bigtorch::detail {
namespace {

/// The characters between the words of a name.
constexpr std::string_view kWordBreaks = "._";

/// Codes are 8-bit floats, or integers. Tables of positions and counters are int64, and are none.
bool can_be_codes(const LazyTensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return (dtype_byte_size(dtype) == 1 && dtype != at::kBool) || dtype == at::kInt ||
         dtype == at::kUInt32 || dtype == at::kShort || dtype == at::kUInt16;
}

/// Whether one of the words of `name` is among `words`, in any letter case.
bool has_word(std::string_view name, std::initializer_list<std::string_view> words) {
  for (std::size_t start = 0; start < name.size();) {
    const std::size_t end = std::min(name.find_first_of(kWordBreaks, start), name.size());
    const std::string word = lower_case(name.substr(start, end - start));
    if (std::find(words.begin(), words.end(), word) != words.end()) return true;
    start = end + 1;
  }
  return false;
}

bool names_a_scale(std::string_view name) {
  return has_word(name, {"scale", "scales", "scaling", "scaler", "qscale", "wscale", "wscales",
                         "scale2", "scaleinv", "absmax", "amax", "scb"});
}

/// The scales of a layer's inputs and of its key-value cache leave the weight's values alone.
bool is_for_activations(std::string_view name) {
  return has_word(name, {"input", "output", "act", "activation", "kv", "k", "v", "q", "prob"});
}

class ScaleFinder {
 public:
  explicit ScaleFinder(const LazyTensors& tensors) : tensors_(tensors) {
    for (const auto& [name, tensor] : tensors) {
      if (!can_be_codes(tensor)) continue;
      codes_below_top_.emplace(name, name);
      codes_below_top_.emplace(std::string_view(name).substr(name.find('.') + 1), name);
    }
  }

  [[nodiscard]] bool has_codes() const { return !codes_below_top_.empty(); }

  /// The key of the codes that `name` is a scale of, or "".
  [[nodiscard]] std::string codes_for_scale(const std::string& name) const {
    if (!names_a_scale(name)) return "";
    // The codes that share the longest start with the scale are the ones meant.
    constexpr int kMostWords = 8;
    std::size_t split = name.size();
    for (int words = 0; words < kMostWords && split != std::string::npos && split > 0; ++words) {
      split = name.find_last_of(kWordBreaks, split - 1);
      const std::string rest = name.substr(split + 1);
      if (!names_a_scale(rest) || is_for_activations(rest)) continue;
      std::string codes = codes_beside(name.substr(0, split + 1), rest);
      if (!codes.empty()) return codes;
    }
    return codes_in_parallel_entry(name);
  }

  /// A smaller float beside an fp8 matrix, other than its bias, is a scale whatever its name.
  [[nodiscard]] std::string codes_for_unknown(const std::string& name) const {
    const LazyTensor& tensor = tensors_.at(name);
    const std::string_view own_name = last_component(name);
    if (parent_name(name).empty() || !c10::isFloatingType(tensor.scalar_type()) ||
        can_be_codes(tensor) || has_word(own_name, {"bias", "b"}) || is_for_activations(own_name))
      return "";
    std::string codes(parent_name(name));
    if (!tensors_.contains(codes)) codes += ".weight";
    const LazyTensor* weight = tensors_.find(codes);
    const bool fits = weight != nullptr && c10::isFloat8Type(weight->scalar_type()) &&
                      weight->dim() >= 2 &&
                      c10::multiply_integers(tensor.sizes()) < weight->nbytes();
    return fits ? codes : "";
  }

 private:
  [[nodiscard]] bool is_codes(const std::string& name) const {
    const LazyTensor* tensor = tensors_.find(name);
    return tensor != nullptr && can_be_codes(*tensor) && !names_a_scale(last_component(name));
  }

  /// `start` is empty or ends in a word break, and `rest` says "scale".
  [[nodiscard]] std::string codes_beside(const std::string& start, const std::string& rest) const {
    // "fc.weight_scale" or "fc.weight.absmax". bitsandbytes may store its bytes under any dtype.
    std::string codes = start.substr(0, start.size() - 1);
    if (is_codes(codes) || (rest == "absmax" && tensors_.contains(codes))) return codes;
    if (rest.find('.') != std::string::npos) return "";
    // "fc.scale_weight".
    codes = start + rest.substr(rest.find('_') + 1);
    if (is_codes(codes)) return codes;
    // "fc.scales" beside "fc.qweight", or "up_proj_scales" beside "up_proj_blocks".
    for (const char* word : {"weight", "qweight", "weight_packed", "packed", "blocks", "qdata",
                             "data", "codes", "kernel", "w", "W_q", "weight_q", "q_weight"}) {
      if (is_codes(start + word)) return start + word;
    }
    return "";
  }

  /// "scales.fc" or "scales.fc.weight" beside "model.fc.weight", as a nested file may have them.
  [[nodiscard]] std::string codes_in_parallel_entry(const std::string& name) const {
    const std::size_t dot = name.find('.');
    if (dot == std::string::npos || !names_a_scale(name.substr(0, dot)) ||
        is_for_activations(name.substr(0, dot)))
      return "";
    for (const char* ending : {"", ".weight"}) {
      const auto codes = codes_below_top_.find(name.substr(dot + 1) + ending);
      if (codes != codes_below_top_.end() && codes->second != name)
        return std::string(codes->second);
    }
    return "";
  }

  const LazyTensors& tensors_;
  /// The keys of all possible codes, by their whole name and by their name after its first dot.
  std::unordered_map<std::string_view, std::string_view> codes_below_top_;
};

std::string quantisation_scheme(const std::string& codes, at::ScalarType dtype,
                                const std::string& scale) {
  if (scale.ends_with("absmax")) return "bitsandbytes 4-bit";
  if (scale.ends_with("SCB")) return "bitsandbytes int8";
  if (codes.ends_with("qweight")) return "GPTQ or AWQ";
  if (codes.ends_with("blocks")) return "MXFP4";
  if (codes.ends_with("weight_packed")) return "compressed-tensors";
  if (codes.ends_with("qdata")) return "torchao";
  return dtype == at::kUInt32 ? "MLX" : dtype_name(dtype) + " with a scale";
}

}  // namespace

std::vector<CompositeWeight> find_quantised_weights(const LazyTensors& tensors) {
  const ScaleFinder finder(tensors);
  std::map<std::string, std::vector<std::string>> named;
  std::map<std::string, std::vector<std::string>> unknown;
  for (const auto& [name, tensor] : tensors) {
    if (!finder.has_codes() && !name.ends_with("absmax")) continue;
    if (const std::string codes = finder.codes_for_scale(name); !codes.empty()) {
      named[codes].push_back(name);
    } else if (const std::string matrix = finder.codes_for_unknown(name); !matrix.empty()) {
      unknown[matrix].push_back(name);
    }
  }
  // Where codes have a scale that is named as one, the other tensors beside them are no scales.
  named.merge(unknown);
  std::vector<CompositeWeight> weights;
  for (auto& [codes, keys] : named) {
    std::string scheme = quantisation_scheme(codes, tensors.at(codes).scalar_type(), keys[0]);
    keys.insert(keys.begin(), codes);
    weights.push_back({CompositeWeight::Kind::kQuantised, std::move(scheme), codes, keys});
  }
  return weights;
}

}  // namespace bigtorch::detail
