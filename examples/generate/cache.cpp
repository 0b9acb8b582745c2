#include "cache.h"

#include <algorithm>

namespace generate {
namespace {

constexpr int kSlotDim = 2;

KeysAndValues slots_of(const KeysAndValues& all, std::int64_t from, std::int64_t to) {
  return {all.keys.slice(kSlotDim, from, to), all.values.slice(kSlotDim, from, to)};
}

void copy_slots(const KeysAndValues& to, const KeysAndValues& from) {
  to.keys.copy_(from.keys);
  to.values.copy_(from.values);
}

/// Memory on the device of `like`, and with its heads.
KeysAndValues new_slots(const KeysAndValues& like, std::int64_t batch, std::int64_t slots) {
  const auto allocate = [&](const torch::Tensor& tensor) {
    return tensor.new_empty({batch, tensor.size(1), slots, tensor.size(3)});
  };
  return {allocate(like.keys), allocate(like.values)};
}

}  // namespace

bool Cache::has_padding() const {
  return std::ranges::any_of(padding_, [](std::int64_t slots) { return slots > 0; });
}

torch::Tensor Cache::offsets(std::int64_t from, std::int64_t to, torch::Device device) const {
  torch::Tensor slots = torch::arange(from, to, torch::dtype(torch::kLong).device(device));
  if (!has_padding()) return slots.unsqueeze(0);
  return slots - torch::tensor(padding_).to(device, /*non_blocking=*/true).unsqueeze(1);
}

torch::Tensor Cache::positions(std::int64_t count, torch::Device device) const {
  torch::Tensor all = offsets(length, length + count, device);
  return has_padding() ? all.clamp_min(0) : all;
}

torch::Tensor Cache::is_token(std::int64_t count, torch::Device device) const {
  return offsets(0, length + count, device) >= 0;
}

KeysAndValues Cache::reserve(std::size_t layer, const KeysAndValues& like, std::int64_t count,
                             std::int64_t window) {
  if (layer >= layers_.size()) layers_.resize(layer + 1);
  auto& [memory, first] = layers_[layer];
  const std::int64_t end = length + count;
  const std::int64_t seen = std::max<std::int64_t>(length - (window - 1), 0);
  TORCH_CHECK(seen >= first, "the cache was cut back to before its sliding window");
  if (!memory.keys.defined() || end - first > memory.keys.size(kSlotDim)) {
    const std::int64_t kept = std::max(first, seen - kMostCut);
    KeysAndValues larger = new_slots(like, like.keys.size(0), end - kept + kSlotsAhead);
    if (length > kept)
      copy_slots(slots_of(larger, 0, length - kept),
                 slots_of(memory, kept - first, length - first));
    memory = std::move(larger);
    first = kept;
  }
  return slots_of(memory, seen - first, end - first);
}

KeysAndValues Cache::append(std::size_t layer, const KeysAndValues& fresh, std::int64_t window) {
  const std::int64_t count = fresh.keys.size(kSlotDim);
  KeysAndValues seen = reserve(layer, fresh, count, window);
  const std::int64_t end = seen.keys.size(kSlotDim);
  copy_slots(slots_of(seen, end - count, end), fresh);
  return seen;
}

void Cache::rearrange(const std::vector<std::int64_t>& rows,
                      const std::vector<std::int64_t>& padding, std::int64_t new_length) {
  std::vector<std::int64_t> shifts;
  bool stays = true;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    shifts.push_back(padding.at(i) - (padding_.empty() ? 0 : padding_.at(rows[i])));
    stays = stays && shifts[i] == 0 && std::cmp_equal(rows[i], i);
  }
  if (new_length == 0) layers_.clear();
  for (auto& [memory, first] : layers_) {
    if (stays && memory.keys.size(0) == std::ssize(rows)) break;
    const std::int64_t new_first =
        first == 0 ? 0 : std::max<std::int64_t>(first + std::ranges::min(shifts), 0);
    const std::int64_t count = new_length - new_first;
    // A slot with no source is padding or outside the window. It needs finite values all the same.
    const torch::Tensor sources =
        (torch::arange(new_first, new_length) - first - torch::tensor(shifts).unsqueeze(1))
            .clamp(0, length - first - 1);
    const auto moved = [&](const torch::Tensor& old) {
      const auto there = [&](const torch::Tensor& index) { return index.to(old.device(), true); };
      return old.transpose(1, kSlotDim)
          .index({there(torch::tensor(rows).unsqueeze(1)), there(sources)})
          .transpose(1, kSlotDim);
    };
    KeysAndValues target = new_slots(memory, std::ssize(rows), count + kSlotsAhead);
    copy_slots(slots_of(target, 0, count), {moved(memory.keys), moved(memory.values)});
    memory = std::move(target);
    first = new_first;
  }
  padding_ = padding;
  length = new_length;
}

std::int64_t Cache::bytes() const {
  std::size_t total = 0;
  for (const Layer& layer : layers_)
    total += layer.memory.keys.nbytes() + layer.memory.values.nbytes();
  return static_cast<std::int64_t>(total);
}

}  // namespace generate
