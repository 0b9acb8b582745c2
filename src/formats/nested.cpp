#include "formats/nested.h"

#include <algorithm>
#include <array>
#include <set>

#include "bigtorch/detail/core/names.h"

namespace bigtorch::detail {
namespace {

using NestedEntries = std::vector<const NestedEntry*>;

bool is_training_entry(const NestedEntry& entry) {
  constexpr auto kNames = std::to_array<std::string_view>({"optimizer",
                                                           "optimizers",
                                                           "optimizer_state",
                                                           "optimizer_states",
                                                           "optimizer_state_dict",
                                                           "opt",
                                                           "optim",
                                                           "scheduler",
                                                           "lr_scheduler",
                                                           "lr_schedulers",
                                                           "scheduler_state_dict",
                                                           "scaler",
                                                           "grad_scaler",
                                                           "loss_scaler",
                                                           "rng",
                                                           "rng_state",
                                                           "rng_states",
                                                           "cuda_rng_state",
                                                           "cuda_rng_states",
                                                           "callbacks",
                                                           "loops",
                                                           "hyper_parameters"});
  return entry.is_optimizer ||
         std::count(kNames.begin(), kNames.end(), last_component(entry.name)) > 0;
}

bool is_named_like_a_weight(std::string_view key) {
  return last_component(key) == "weight" || last_component(key) == "bias";
}

auto tensors_in(const FileContents& contents, const NestedEntry& entry) {
  return std::span(contents.tensors.begin(), contents.tensors.end())
      .subspan(entry.first, entry.count);
}

/// Keeps the entries that pass the test, unless none does.
template <class Test>
void prefer_entries(NestedEntries& entries, const Test& test) {
  if (std::any_of(entries.begin(), entries.end(), test)) std::erase_if(entries, std::not_fn(test));
}

/// The entries that seem to hold a model's weights, rather than losses, metrics or the like.
NestedEntries entries_with_weights(const FileContents& contents) {
  NestedEntries entries;
  for (const NestedEntry& entry : contents.entries) {
    if (!is_training_entry(entry)) entries.push_back(&entry);
  }
  prefer_entries(entries, [&](const NestedEntry* entry) {
    const auto tensors = tensors_in(contents, *entry);
    return is_usual_weights_entry(entry->name) ||
           std::any_of(tensors.begin(), tensors.end(),
                       [](const auto& item) { return is_named_like_a_weight(item.first); });
  });
  prefer_entries(entries, [](const NestedEntry* entry) { return entry->is_plain; });
  return entries;
}

/// The name of the entry that each tensor lies in, or "" for a tensor at the top level.
std::vector<std::string_view> entry_of_each_tensor(const FileContents& contents) {
  std::vector<std::string_view> names(contents.tensors.size());
  for (const NestedEntry& entry : contents.entries)
    std::ranges::fill(std::span(names).subspan(entry.first, entry.count), entry.name);
  return names;
}

/// Whether the tensors at the top level are weights too, and not just a loss or a step count.
bool has_weights_at_top(const FileContents& contents, const NestedEntry& entry) {
  const auto entry_names = entry_of_each_tensor(contents);
  auto entry_name = entry_names.begin();
  std::int64_t excess = 0;
  for (const auto& [key, tensor] : contents.tensors) {
    if (!(entry_name++)->empty()) continue;
    if (is_named_like_a_weight(key) || contents.tensors.contains(entry.name + "." + key))
      return true;
    if (c10::isFloatingType(tensor.scalar_type())) excess += tensor.nbytes();
  }
  for (const auto& [key, tensor] : tensors_in(contents, entry)) excess -= tensor.nbytes();
  return excess > 0 && !is_usual_weights_entry(entry.name);
}

std::string names_of_entries(const FileContents& contents) {
  std::set<std::string_view> names;
  for (const NestedEntry* entry : entries_with_weights(contents)) names.insert(entry->name);
  return join(names);
}

}  // namespace

void count_last_tensor_in(FileContents& contents, const std::string& entry, bool is_plain) {
  if (entry.empty()) return;
  auto& entries = contents.entries;
  if (entries.empty() || entries.back().name != entry)
    entries.push_back({.name = entry, .first = contents.tensors.size() - 1});
  entries.back().count = contents.tensors.size() - entries.back().first;
  entries.back().is_plain = entries.back().is_plain || is_plain;
}

bool is_usual_weights_entry(std::string_view name) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"state_dict", "model", "model_state_dict", "model_state",
                                       "module", "net", "ema", "weights", "params"});
  return std::count(kNames.begin(), kNames.end(), last_component(name)) > 0;
}

std::optional<std::string> default_entry(const FileContents& contents) {
  const auto is_usual = [](const NestedEntry* entry) {
    return is_usual_weights_entry(entry->name);
  };
  const NestedEntries weights = entries_with_weights(contents);
  if (std::count_if(weights.begin(), weights.end(), is_usual) > 1) return std::nullopt;
  // Taking the whole file loses nothing, so it is the answer wherever there is doubt.
  if (weights.size() != 1 || has_weights_at_top(contents, *weights[0])) return "";
  const bool is_from_training =
      std::any_of(contents.entries.begin(), contents.entries.end(),
                  [](const auto& entry) { return entry.is_plain && is_training_entry(entry); });
  return is_usual(weights[0]) || is_from_training ? weights[0]->name : "";
}

FileContents select_entry(const FileContents& contents, const std::optional<std::string>& key,
                          const std::string& origin) {
  const std::optional<std::string> chosen = key ? key : default_entry(contents);
  if (!chosen) {
    fail<CheckpointError>(origin, " holds several sets of weights: ", names_of_entries(contents),
                          ". Choose one with the option 'key'");
  }
  FileContents result = contents;
  result.entries.clear();
  if (chosen->empty()) return result;
  if (!contents.format.starts_with("torch")) {
    fail<CheckpointError>(origin, " has no nested entries, so the key '", *chosen,
                          "' means nothing in it");
  }
  result.key = *chosen;
  result.tensors = {};
  const auto entry_names = entry_of_each_tensor(contents);
  auto entry_name = entry_names.begin();
  for (const auto& [name, tensor] : contents.tensors) {
    const std::string_view entry = *entry_name++;
    if (is_within(name, *chosen) && name != *chosen) {
      result.tensors.set(name.substr(chosen->size() + 1), tensor);
    } else if (is_within(*chosen, entry)) {
      result.left_out.push_back(name);
    } else if (result.left_out.empty() || result.left_out.back() != entry) {
      result.left_out.emplace_back(entry);
    }
  }
  if (!result.tensors.empty()) return result;
  fail<CheckpointError>(origin, " has no weights under '", *chosen, "'. It has: ",
                        join(std::set(result.left_out.begin(), result.left_out.end())));
}

}  // namespace bigtorch::detail
