#pragma once

// Loads the model and its draft as the command line asks.

#include <ATen/cpu/Utils.h>
#include <bigtorch/init/empty_weights.h>
#include <bigtorch/load.h>
#include <bigtorch/plan/budget.h>

#include "arguments.h"
#include "cli/terminal.h"
#include "model_files.h"
#include "models.h"

namespace generate {

inline bool computes_in_fp32(const ModelFiles& files, const bigtorch::MaxMemory& budgets) {
  for (const auto& [device, bytes] : bigtorch::get_max_memory(budgets))
    if (device.is_accelerator()) return false;
  auto cpu = at::cpu::get_cpu_capabilities();
  const auto has = [&](const char* name) { return cpu[name].isBool() && cpu[name].toBool(); };
  return is_faster_in_fp32(files, has("avx512_bf16") || has("amx_bf16") || has("bf16"));
}

inline bool on_any_rank(bool condition, const std::optional<bigtorch::Ranks>& ranks) {
  return ranks ? std::ranges::max(ranks->all_gather(condition ? 1 : 0)) > 0 : condition;
}

/// What the files call for, with the command line's choices over it.
inline bigtorch::LoadOptions load_options(const Arguments& arguments, const ModelArguments& model,
                                          const ModelFiles& files) {
  bigtorch::LoadOptions options = files.options;
  const bigtorch::MaxMemory budgets = bigtorch::parse_max_memory(arguments.max_memory);
  options.pool = arguments.pool;
  if (!options.pool) options.max_memory = budgets;
  options.multiply_on_cpu = arguments.multiply_on_cpu;
  options.mmap = arguments.mmap;
  options.ranks = arguments.ranks;
  options.quantize = model.quantize;
  options.offload_folder = arguments.offload_folder;
  if (!model.dtype.empty() || !model.compute_dtype.empty()) {
    options.dtype = terminal::dtype_if_given(model.dtype);
    options.compute_dtype = terminal::dtype_if_given(model.compute_dtype);
  } else if (on_any_rank(computes_in_fp32(files, budgets), arguments.ranks)) {
    options.compute_dtype = at::kFloat;
  } else if (options.dtype == at::kBFloat16) {
    // This selects the library's own products on a CPU.
    options.compute_dtype = at::kBFloat16;
  }
  // A tensor that the model has no place for means that the config does not describe the weights.
  options.strict = true;
  if (!arguments.json) options.progress = terminal::progress_bar("loading");
  return options;
}

inline std::shared_ptr<LanguageModel> empty_model(const ModelFiles& files) {
  return bigtorch::init_empty_weights([&] { return make_model(files.config); });
}

inline bigtorch::LoadReport load_model(LanguageModel& model, const ModelFiles& files,
                                       const Arguments& arguments, const ModelArguments& choices) {
  return bigtorch::load_checkpoint_and_dispatch(model.weights(), files.path,
                                                load_options(arguments, choices, files));
}

/// A draft that leaves the model a quarter of the first device is fixed there. If it were movable,
/// it would start out streamed after each rest, and would lose its memory to the model in any pass
/// for which it proposes nothing. Reading it again would then make it seem too slow to use.
inline std::shared_ptr<LanguageModel> load_draft_model(const ModelFiles& files,
                                                       const Arguments& arguments) {
  // Its weights outlive the generator's pass, which is in inference mode.
  const c10::InferenceMode ordinary(false);
  const auto [device, budget] = *arguments.pool->max_memory().begin();
  ModelFiles fixed = files;
  fixed.options.device_map = bigtorch::DeviceMap{{"", device}};
  auto model = empty_model(files);
  bool is_fixed = false;
  try {
    is_fixed =
        load_model(*model, fixed, arguments, arguments.draft).resident_bytes < budget / 4 * 3;
  } catch (const bigtorch::BudgetError&) {
    is_fixed = false;
  }
  if (!is_fixed) load_model(*(model = empty_model(files)), files, arguments, arguments.draft);
  return model;
}

/// A draft model opens the pool, which the model then joins.
inline std::shared_ptr<Draft> load_draft(Arguments& arguments) {
  if (arguments.draft.name.empty()) return nullptr;
  if (arguments.draft.name == "lookup") return std::make_shared<LookupDraft>();
  const ModelFiles files = open_model(arguments.draft.name);
  arguments.pool.emplace(bigtorch::parse_max_memory(arguments.max_memory));
  const auto model = load_draft_model(files, arguments);
  files.config.note_unread();
  // A progress bar would break into the text.
  Arguments silent = arguments;
  silent.json = true;
  return std::make_shared<ModelDraft>(model, [=] { return load_draft_model(files, silent); });
}

}  // namespace generate
