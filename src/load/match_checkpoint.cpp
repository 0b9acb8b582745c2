// Chooses the nested entry of a checkpoint by trying each against the model.

#include "bigtorch/detail/load/match_checkpoint.h"

#include <torch/nn/module.h>

#include <exception>

#include "bigtorch/detail/load/match.h"
#include "bigtorch/detail/load/own_rules.h"
#include "formats/composite/composite.h"
#include "formats/nested.h"

namespace bigtorch {
namespace detail {
namespace {

/// One entry of a checkpoint, or all of it, paired with the model.
struct EntryAttempt {
  std::string key{};
  std::vector<std::string> left_out{};
  /// Null if a rule failed, which `rule_error` then holds.
  std::unique_ptr<const Matcher> matcher{};
  std::exception_ptr rule_error{};
};

/// The keys to try, the likeliest first. "" stands for the whole file.
std::vector<std::string> keys_to_try(const FileContents& contents) {
  // A file with more entries than this has one for each layer, and is taken whole.
  constexpr std::size_t kMostTried = 32;
  std::vector<NestedEntry> entries = contents.entries;
  std::stable_sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) {
    return std::pair(is_usual_weights_entry(a.name), a.count) >
           std::pair(is_usual_weights_entry(b.name), b.count);
  });
  entries.resize(std::min(entries.size(), kMostTried));
  std::vector<std::string> keys;
  const auto add = [&](const std::string& key) {
    if (std::count(keys.begin(), keys.end(), key) == 0) keys.push_back(key);
  };
  if (const auto key = default_entry(contents)) add(*key);
  for (const NestedEntry& entry : entries) add(entry.name);
  add("");
  return keys;
}

/// Applies the model's own rules, if it has any, and then the caller's.
RuleResults run_all_rules(const ModuleTree& tree, const LoadOptions& options, LazyTensors tensors) {
  if (const auto* model = dynamic_cast<const HasOwnRules*>(tree[0].module))
    tensors = run_rules(model->own_rules(), std::move(tensors)).tensors;
  return run_rules(options.rules, std::move(tensors));
}

/// The composite weights of which the model declares a lesser part, such as a scale. It wants all
/// their parts as they are stored.
KeptAsParts declared_as_parts(const ModuleTree& tree, const LazyTensors& tensors,
                              const LoadOptions& options) {
  KeptAsParts declared;
  try {
    const Matcher matcher(tree, run_all_rules(tree, options, tensors), "", options.allow_missing);
    for (const LazyTensor* tensor : matcher.used()) {
      for (const Piece& piece : tensor->pieces()) {
        if (piece.part.key > 0) declared.insert(piece.part.weight.get());
      }
    }
  } catch (const CheckpointError&) {
    // The rules do not suit the parts, so they are meant for the values.
    return {};
  }
  return declared;
}

/// Puts the values of each composite weight in the place of its parts, unless the model wants
/// those. It may want weight_norm's in the other spelling.
LazyTensors with_whole_weights(const ModuleTree& tree, const OpenedCheckpoint& opened,
                               LazyTensors tensors, const LoadOptions& options) {
  if (!may_be_quantised(tensors) && !has_reparametrised(tensors)) return tensors;
  KeptAsParts kept = declared_as_parts(tree, tensors, options);
  if (has_reparametrised(tensors, kept)) {
    const auto is_left = [&](const CompositeWeight* weight) { return !kept.contains(weight); };
    KeptAsParts respelled =
        declared_as_parts(tree, respell_weight_norms(tensors, is_left), options);
    tensors = respell_weight_norms(tensors, [&](const CompositeWeight* weight) {
      return is_left(weight) && respelled.contains(weight);
    });
    kept.merge(respelled);
  }
  if (may_be_quantised(tensors, kept)) tensors = decode_quantised(tensors, opened, kept);
  if (has_reparametrised(tensors, kept)) tensors = compute_reparametrised(tensors, opened, kept);
  return tensors;
}

EntryAttempt try_entry(const ModuleTree& tree, OpenedCheckpoint& opened, const std::string& key,
                       const LoadOptions& options) {
  // A file without entries is tried only once, so its tensors need no copy.
  FileContents& all = opened.contents;
  FileContents entry = all.entries.empty() && key.empty()
                           ? FileContents{.tensors = std::move(all.tensors),
                                          .key = all.key,
                                          .left_out = all.left_out}
                           : select_entry(all, key, opened.path);
  std::string origin = opened.path;
  if (!entry.key.empty()) origin = text("the entry '", entry.key, "' of ", origin);
  if (!opened.missing_part.empty()) origin += " (a part, without " + opened.missing_part + ")";
  if (!opened.doubt.empty()) origin += " (perhaps a part, since " + opened.doubt + ")";
  EntryAttempt attempt{std::move(entry.key), std::move(entry.left_out)};
  try {
    entry.tensors = with_whole_weights(tree, opened, std::move(entry.tensors), options);
    attempt.matcher =
        std::make_unique<Matcher>(tree, run_all_rules(tree, options, std::move(entry.tensors)),
                                  origin, options.allow_missing);
  } catch (const CheckpointError&) {
    attempt.rule_error = std::current_exception();
  }
  return attempt;
}

/// The attempts that fit the model, each with other weights than those before it.
std::vector<EntryAttempt*> fitting_entries(std::vector<EntryAttempt>& attempts) {
  std::vector<EntryAttempt*> fitting;
  for (EntryAttempt& attempt : attempts) {
    if (!attempt.matcher || !attempt.matcher->fits()) continue;
    const Matcher& matcher = *attempt.matcher;
    const bool is_first = &attempt == &attempts.front();
    // Entries that fit make the whole file ambiguous, and it is they that the error should name.
    if (attempt.key.empty() && matcher.is_ambiguous() && attempts.size() > 1) continue;
    // The entry "decoder" must not fill a model's "encoder" by having that name put before it.
    if (matcher.adds_prefix() && !is_first && !is_usual_weights_entry(attempt.key) &&
        !attempt.key.empty())
      continue;
    if (std::none_of(fitting.begin(), fitting.end(), [&](const EntryAttempt* other) {
          return matcher.has_same_sources(*other->matcher);
        }))
      fitting.push_back(&attempt);
  }
  // Rules that name one entry's keys say that this entry is meant.
  std::size_t fewest = SIZE_MAX;
  const auto idle = [](const EntryAttempt* attempt) { return attempt->matcher->idle_rules(); };
  for (const EntryAttempt* attempt : fitting) fewest = std::min(fewest, idle(attempt));
  std::erase_if(fitting, [&](const EntryAttempt* attempt) { return idle(attempt) > fewest; });
  return fitting;
}

/// Of attempts that all fail, the one whose error says the most.
EntryAttempt& nearest_entry(std::vector<EntryAttempt>& attempts) {
  const auto nearness = [](const EntryAttempt& attempt) {
    if (!attempt.matcher) return SIZE_MAX;
    // What fits here was passed over, and must not load now.
    const bool passed_over = attempt.matcher->fits() && !attempt.matcher->is_ambiguous();
    return passed_over ? 0 : 1 + attempt.matcher->names_found();
  };
  return *std::max_element(attempts.begin(), attempts.end(),
                           [&](const auto& a, const auto& b) { return nearness(a) < nearness(b); });
}

}  // namespace

Match match_checkpoint(const ModuleTree& tree, const CheckpointLocation& location,
                       const LoadOptions& options) {
  CheckpointOptions open_options{.key = options.key,
                                 .offload_folder = options.offload_folder,
                                 .variant = options.variant,
                                 .revision = options.revision,
                                 .subfolder = options.subfolder};
  OpenedCheckpoint opened = open_checkpoint(location, open_options);
  std::vector<EntryAttempt> attempts;
  for (const std::string& key : keys_to_try(opened.contents))
    attempts.push_back(try_entry(tree, opened, key, options));
  const std::vector<EntryAttempt*> fitting = fitting_entries(attempts);
  if (fitting.empty() && !opened.contents.gguf.empty()) {
    // The model, or its rules, may use the names that the file stores.
    open_options.keep_gguf_names = true;
    OpenedCheckpoint stored = open_checkpoint(location, open_options);
    const EntryAttempt attempt = try_entry(tree, stored, "", options);
    if (attempt.matcher && attempt.matcher->fits()) return attempt.matcher->finish(options.strict);
  }
  if (fitting.size() > 1) {
    std::set<std::string> keys;
    for (const EntryAttempt* attempt : fitting)
      keys.insert(attempt->key.empty() ? "\"\" (the top level)" : attempt->key);
    fail<CheckpointError>(opened.path.string(),
                          " holds several sets of weights that fit the model: ", join(keys),
                          ". Choose one with the option 'key'");
  }
  EntryAttempt& chosen = fitting.empty() ? nearest_entry(attempts) : *fitting[0];
  if (!chosen.matcher) std::rethrow_exception(chosen.rule_error);
  Match match = chosen.matcher->finish(options.strict);
  match.report.key = std::move(chosen.key);
  match.report.left_out = std::move(chosen.left_out);
  return match;
}

}  // namespace detail

LazyTensors apply_rules(const KeyRules& rules, LazyTensors tensors) {
  return detail::run_rules(rules, detail::mark_composite_weights(std::move(tensors))).tensors;
}

}  // namespace bigtorch
