// Counters as tables for people.

#include <iomanip>

#include "bigtorch/detail/memory/pool.h"
#include "bigtorch/offload/pool.h"

namespace bigtorch {
namespace {

using SummaryRows = std::vector<std::pair<std::string, Counters>>;

std::string megabytes(std::int64_t bytes) {
  return detail::text(std::fixed, std::setprecision(1), std::setw(12),
                      static_cast<double>(bytes) / 1e6);
}

/// The rows that read the most come first.
std::string summary_table(SummaryRows rows, const char* title) {
  constexpr std::size_t kMostRows = 12;
  std::ranges::stable_sort(rows, std::greater(), [](auto& row) { return row.second.bytes_read; });
  std::string table =
      detail::text("     read MB   wasted MB resident MB   waited s   late  ", title, '\n');
  for (std::size_t i = 0; i < std::min(rows.size(), kMostRows); ++i) {
    const auto& [name, sum] = rows[i];
    table += detail::text(megabytes(sum.bytes_read), megabytes(sum.bytes_wasted),
                          megabytes(sum.resident_bytes), std::fixed, std::setprecision(3),
                          std::setw(11), sum.stall_seconds, std::setw(7), sum.prefetch_misses, "  ",
                          printable(name), '\n');
  }
  if (rows.size() > kMostRows) table += detail::text("and ", rows.size() - kMostRows, " more\n");
  return table;
}

/// "layers.*.mlp" for "layers.3.mlp.weight", so that repeated layers make one row.
std::string module_pattern(std::string_view weight) {
  const std::string_view module = detail::parent_name(weight);
  std::string pattern;
  for (std::string_view left = module.empty() ? weight : module; !left.empty();) {
    const std::string_view part = left.substr(0, left.find('.'));
    left.remove_prefix(std::min(part.size() + 1, left.size()));
    pattern += part.find_first_not_of("0123456789") == std::string_view::npos ? "*" : part;
    pattern += left.empty() ? "" : ".";
  }
  return pattern;
}

}  // namespace

std::string LiveCounters::summary() const {
  if (!tally_ || tally_->weights.empty()) return "Nothing is streamed.\n";
  std::map<std::string, Counters> modules;
  for (const detail::Tally& weight : tally_->weights)
    weight.add_to(modules[module_pattern(weight.name)]);
  const Counters sum = (*this)();
  const std::chrono::duration<double> elapsed = detail::Clock::now() - tally_->since.load();
  return detail::text(std::fixed, std::setprecision(2), "In ", elapsed.count(), " s, ",
                      printable(tally_->name), " read ", static_cast<double>(sum.bytes_read) / 1e6,
                      " MB, and its ops waited ", sum.stall_seconds, " s for that.\nOf ",
                      sum.resident_hits + sum.prefetch_hits + sum.prefetch_misses,
                      " uses of a weight, ", sum.resident_hits, " found it resident, ",
                      sum.prefetch_hits, " found it on its way, and ", sum.prefetch_misses,
                      " were late.\n", summary_table({modules.begin(), modules.end()}, "module"));
}

std::string MemoryPool::summary() const {
  detail::Pool::Snapshot state = pool_->snapshot();
  std::string devices = "   budget MB    fixed MB resident MB   window MB     peak MB  device\n";
  detail::DeviceBytes peaks = pool_->ledger()->peaks();
  for (const auto& [device, budget] : state.budgets) {
    const detail::Layout& layout = state.layouts[device];
    devices +=
        detail::text(megabytes(budget), megabytes(state.fixed[device]), megabytes(layout.residents),
                     megabytes(layout.window), megabytes(peaks[device]), "  ", device, '\n');
  }
  SummaryRows models;
  for (const auto& model : state.models)
    model->add_to(models.emplace_back(model->name, Counters()).second);
  return devices + summary_table(std::move(models), "model");
}

}  // namespace bigtorch
