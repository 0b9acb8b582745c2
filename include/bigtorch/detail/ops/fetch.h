#pragma once

#include <deque>
#include <map>
#include <vector>

#include "bigtorch/detail/weight/weight.h"

namespace bigtorch::detail {

/// The data behind some offloaded views, for as long as this lives.
class Fetched {
 public:
  /// `in_sequence` says that these are blocks of a weight, taken in a fixed order.
  explicit Fetched(const std::vector<at::Tensor>& views, bool in_sequence = false) {
    for (const at::Tensor& view : views) {
      const auto& weight = *backing_as<Offloaded>(view);
      if (!weight.window || view.numel() == 0) continue;
      auto& wanted = wanted_[weight.window];
      const Rows rows = weight.rows_of(view);
      if (std::find(wanted.begin(), wanted.end(), rows) == wanted.end()) wanted.push_back(rows);
    }
    // Two models' windows are always taken in the same order, so ops cannot deadlock on them.
    for (const auto& [window, wanted] : wanted_) {
      reservations_.try_emplace(window.get(), window, wanted, in_sequence);
    }
  }

  /// The view, in the dtype in which the weight is stored.
  [[nodiscard]] at::Tensor stored(const at::Tensor& view) const {
    const auto& weight = *backing_as<Offloaded>(view);
    const Rows rows = weight.rows_of(view);
    const at::Tensor flat = stored_rows(weight, rows);
    return view_of(
        flat.storage(), flat.scalar_type(), view.sizes(), view.strides(),
        flat.storage_offset() + view.storage_offset() - rows.begin * weight.row_length());
  }

  /// The view as an op must see it.
  [[nodiscard]] at::Tensor real(const at::Tensor& view) const {
    if (view.numel() == 0) return at::empty(view.sizes(), view.options());
    const auto& weight = *backing_as<Offloaded>(view);
    const Rows rows = weight.rows_of(view);
    const at::Tensor flat = weight.convert(stored_rows(weight, rows));
    const std::int64_t skipped = rows.begin * weight.row_length() - flat.storage_offset();
    return view_like(view, flat.storage(), skipped * flat.element_size());
  }

 private:
  [[nodiscard]] at::Tensor stored_rows(const Offloaded& weight, const Rows& rows) const {
    const std::int64_t length = weight.row_length();
    const std::int64_t count = (rows.end - rows.begin) * length;
    if (!weight.window) {
      return view_of(weight.held.storage(), weight.dtypes[0], {count}, {},
                     weight.held.storage_offset() + rows.begin * length);
    }
    const auto& wanted = wanted_.at(weight.window);
    const auto position = std::find(wanted.begin(), wanted.end(), rows) - wanted.begin();
    return view_of(reservations_.at(weight.window.get()).storages()[position], weight.dtypes[0],
                   {count});
  }

  std::map<std::shared_ptr<Window>, std::vector<Rows>> wanted_;
  std::map<const Window*, Window::Reservation> reservations_;
};

/// Runs of rows of a weight, copied past the window into a tensor of their own.
[[nodiscard]] inline at::Tensor read_rows(const Offloaded& weight, const std::vector<Rows>& runs,
                                          c10::Device device) {
  return weight.convert(weight.window->gather(weight.index, runs).to(device));
}

/// A view of any size as an ordinary tensor.
[[nodiscard]] inline at::Tensor read_view(const at::Tensor& view) {
  const auto& weight = *backing_as<Offloaded>(view);
  if (!weight.window || view.numel() == 0) return Fetched({view}).real(view).clone();
  const Rows rows = weight.rows_of(view);
  const at::Tensor data = read_rows(weight, {rows}, view.device());
  return view_like(view, data.storage(), rows.begin * weight.row_length() * data.element_size());
}

}  // namespace bigtorch::detail
