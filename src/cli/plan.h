#pragma once

#include "inspect.h"

namespace cli {

inline constexpr const char* kPlanCaveat =
    "Headers do not show a module's classes or ties, so a real load may differ: it reads embedding "
    "tables by row, and keeps tied weights once. Give --program to count those.";

inline std::int64_t bytes_per_pass(const bigtorch::PlanPreview& plan) {
  return plan.streamed_bytes - plan.streamed_table_bytes;
}

inline void plan_as_json(const bigtorch::PlanPreview& plan, bool knows_model) {
  nlohmann::json result{{"device_map", nlohmann::json::parse(bigtorch::to_json(plan.device_map))},
                        {"resident_bytes", plan.resident_bytes},
                        {"window_bytes", plan.window_bytes},
                        {"streamed_bytes_per_pass", bytes_per_pass(plan)},
                        {"streamed_table_bytes", plan.streamed_table_bytes},
                        {"streamed_expert_bytes", plan.streamed_expert_bytes}};
  if (!knows_model) result["note"] = kPlanCaveat;
  for (const auto& [device, bytes] : plan.bytes) result["bytes"][device.str()] = bytes;
  print_json(result);
}

inline void plan(const bigtorch::PlanPreview& plan, bool knows_model) {
  using terminal::human_bytes;
  const std::int64_t total = plan.resident_bytes + plan.streamed_bytes;
  std::cout << human_bytes(plan.resident_bytes) << " of " << human_bytes(total)
            << " is resident. Each pass reads "
            << (plan.streamed_expert_bytes > 0 ? "at most " : "")
            << human_bytes(bytes_per_pass(plan)) << ", through a window of "
            << human_bytes(plan.window_bytes) << ".\n";
  if (plan.streamed_expert_bytes > 0)
    std::cout << human_bytes(plan.streamed_expert_bytes)
              << " of that is experts, of which only those in use are read.\n";
  if (plan.streamed_table_bytes > 0)
    std::cout << "Another " << human_bytes(plan.streamed_table_bytes)
              << " is embedding tables, which are read by row.\n";
  if (!knows_model) std::cout << kPlanCaveat << '\n';
  std::cout << '\n';
  for (const auto& [device, bytes] : plan.bytes) {
    const bigtorch::ByteSize* budget = plan.max_memory.find(device);
    std::cout << std::setw(6) << device.str() << "  "
              << terminal::bar(bytes, budget != nullptr ? std::int64_t{*budget} : total) << ' '
              << human_bytes(bytes) << (budget != nullptr ? " of " + human_bytes(*budget) : "")
              << '\n';
  }
  std::cout << '\n';
  for (const auto& [name, device] : plan.device_map) {
    std::cout << std::setw(6) << device.str() << "  "
              << (name.empty() ? "(everything)" : bigtorch::printable(name)) << '\n';
  }
}

}  // namespace cli
