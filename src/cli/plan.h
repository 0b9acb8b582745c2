#pragma once

#include "inspect.h"

namespace cli {

inline constexpr const char* kPlanCaveat =
    "Headers do not show a module's classes or ties, so a real load may differ: it reads embedding "
    "tables by row, and keeps tied weights once.";

inline void plan_as_json(const bigtorch::PlanPreview& plan) {
  nlohmann::json result{{"device_map", nlohmann::json::parse(bigtorch::to_json(plan.device_map))},
                        {"window_bytes", plan.window_bytes},
                        {"streamed_bytes_per_pass", plan.streamed_bytes},
                        {"note", kPlanCaveat}};
  for (const auto& [device, bytes] : plan.bytes) result["bytes"][device.str()] = bytes;
  print_json(result);
}

inline void plan(const bigtorch::PlanPreview& plan) {
  for (const auto& [name, device] : plan.device_map) {
    std::cout << std::setw(6) << device.str() << "  "
              << (name.empty() ? "(everything)" : bigtorch::printable(name)) << '\n';
  }
  std::int64_t total = -plan.window_bytes;
  for (const auto& [device, bytes] : plan.bytes) total += bytes;
  std::cout << '\n';
  for (const auto& [device, bytes] : plan.bytes) {
    const bigtorch::ByteSize* budget = plan.max_memory.find(device);
    std::cout << std::setw(6) << device.str() << "  "
              << terminal::bar(bytes, budget != nullptr ? std::int64_t{*budget} : total) << ' '
              << terminal::human_bytes(bytes);
    std::cout << (budget != nullptr ? " of " + terminal::human_bytes(*budget) : "") << '\n';
  }
  std::cout << "\nstreamed per pass: " << terminal::human_bytes(plan.streamed_bytes)
            << ", through a window of " << terminal::human_bytes(plan.window_bytes) << '\n'
            << kPlanCaveat << '\n';
}

}  // namespace cli
