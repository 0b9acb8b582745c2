#include "exported/state.h"

#include <numeric>

#include "bigtorch/detail/core/origin.h"
#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/weight/hollow.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {
namespace {

constexpr std::size_t kNeverUsed = SIZE_MAX;

/// Whether the strides are those of a contiguous tensor with its dimensions in some order.
bool is_dense_in_some_order(const Pt2Tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> dims;
  for (std::size_t d = 0; d < tensor.sizes.size(); ++d) {
    if (tensor.sizes[d] != 1) dims.emplace_back(tensor.strides[d], tensor.sizes[d]);
  }
  std::sort(dims.begin(), dims.end());
  std::int64_t expected = 1;
  for (const auto& [stride, size] : dims) {
    if (stride != expected || size == 0) return false;
    expected *= size;
  }
  return true;
}

std::vector<const Pt2Tensor*> find_stored(const Pt2Archive::Program& program,
                                          const std::vector<StateInput>& inputs) {
  std::unordered_map<std::string_view, const Pt2Tensor*> by_name;
  for (const auto* list : {&program.state, &program.constants}) {
    for (const Pt2Tensor& tensor : *list) by_name.emplace(tensor.name, &tensor);
  }
  std::vector<const Pt2Tensor*> stored;
  for (const StateInput& input : inputs) {
    const auto found = by_name.find(input.name);
    if (found == by_name.end()) fail("it takes '", input.name, "', which the archive lacks");
    if (found->second->is_pickled)
      fail("'", input.name, "' is stored as a pickle, which is never run. Export plain tensors");
    stored.push_back(found->second);
  }
  return stored;
}

/// Meta and fake tensors all share one empty record, which hides their ties. But export gives the
/// uses of tied parameters to one of them, so the module of another is seen to take that one.
void find_hidden_ties(const std::vector<StateInput>& inputs,
                      const std::vector<const Pt2Tensor*>& stored,
                      std::vector<std::size_t>& owners) {
  const auto is_hidden = [&](std::size_t i) {
    return inputs[i].kind == StateInput::Kind::kParameter && stored[i]->record_bytes == 0;
  };
  std::unordered_map<std::string, std::size_t> unused;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (is_hidden(i) && inputs[i].use == nullptr) unused.emplace(inputs[i].name, i);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!is_hidden(i) || inputs[i].use == nullptr) continue;
    for (const std::string& module : inputs[i].use->modules) {
      const auto other =
          unused.find(child_name(module, std::string(last_component(inputs[i].name))));
      if (other != unused.end() && stored[other->second]->sizes == stored[i]->sizes &&
          stored[other->second]->dtype == stored[i]->dtype)
        owners[other->second] = i;
    }
  }
}

/// For each input, the one that stands for all that are tied to it.
std::vector<std::size_t> find_owners(const std::vector<StateInput>& inputs,
                                     const std::vector<const Pt2Tensor*>& stored) {
  std::vector<std::size_t> owners(inputs.size());
  std::iota(owners.begin(), owners.end(), 0);
  std::unordered_map<std::string, std::size_t> first;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Pt2Tensor& tensor = *stored[i];
    if (tensor.record_bytes == 0) continue;
    const std::string view =
        text(tensor.record, ' ', tensor.offset, at::IntArrayRef(tensor.sizes),
             at::IntArrayRef(tensor.strides), tensor.dtype, static_cast<int>(inputs[i].kind));
    owners[i] = first.try_emplace(view, i).first->second;
  }
  find_hidden_ties(inputs, stored, owners);
  return owners;
}

}  // namespace

std::vector<at::Tensor> StateBuilder::add_program(const Pt2Archive::Program& program,
                                                  const std::vector<StateInput>& inputs,
                                                  const Compiled& compiled) {
  const std::vector<const Pt2Tensor*> stored = find_stored(program, inputs);
  const std::vector<std::size_t> owners = find_owners(inputs, stored);
  std::vector<at::Tensor> tensors(inputs.size());
  std::vector<std::size_t> times(inputs.size(), kNeverUsed);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const Entry* known = find_shared(inputs[i], *stored[i], program.prefix + inputs[i].name))
      tensors[owners[i]] = known->tensor;
    if (inputs[i].use != nullptr)
      times[owners[i]] = std::min(times[owners[i]], inputs[i].use->first_time);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::string name = program.prefix + inputs[i].name;
    if (!tensors[owners[i]].defined())
      tensors[owners[i]] = make_tensor(inputs[i], *stored[i], name);
    tensors[i] = tensors[owners[i]];
    if (inputs[i].kind == StateInput::Kind::kConstant) continue;
    if (entry_by_name_.try_emplace(name, entries_.size()).second) {
      entries_.push_back({name, tensors[i], inputs[i].kind, {kNeverUsed, 0}});
    }
    Entry& entry = entries_[entry_by_name_.at(name)];
    if (times[owners[i]] == kNeverUsed) continue;
    // A tied head is used when its own module runs, and not with the embedding.
    const auto module = compiled.modules.find(std::string(parent_name(inputs[i].name)));
    const std::size_t called = module == compiled.modules.end() ? 0 : module->second.first_time;
    entry.first_use = std::min(entry.first_use, {programs_, std::max(times[owners[i]], called)});
  }
  for (const auto& [path, module] : compiled.modules)
    classes_.try_emplace(program.prefix + path, module.class_name);
  ++programs_;
  return tensors;
}

/// The tensor that an earlier program has under this name, if it is the same one. The archive has
/// compared the state dicts. A buffer outside them that differs stays this program's own.
const StateBuilder::Entry* StateBuilder::find_shared(const StateInput& input,
                                                     const Pt2Tensor& stored,
                                                     const std::string& name) {
  using enum StateInput::Kind;
  const auto known = entry_by_name_.find(name);
  if (input.kind == kConstant || known == entry_by_name_.end()) return nullptr;
  const Entry& entry = entries_[known->second];
  if (input.kind != entry.kind) fail("'", name, "' is of another kind in an earlier program");
  if (input.kind != kOtherBuffer || !stored.has_values) return &entry;
  const at::Tensor values = read_values(stored);
  const bool is_same = !entry.tensor.is_meta() && values.dtype() == entry.tensor.dtype() &&
                       values.equal(entry.tensor);
  return is_same ? &entry : nullptr;
}

at::Tensor StateBuilder::make_tensor(const StateInput& input, const Pt2Tensor& stored,
                                     const std::string& name) {
  using enum StateInput::Kind;
  // A larger buffer is most likely a weight, and is left for the load to place.
  constexpr std::int64_t kLargestEagerBuffer = kMiB;
  if (input.kind == kConstant && !stored.has_values) {
    fail("the constant '", name, "' has no values, since it was a meta or fake tensor at export. ",
         "Export with bigtorch_export, which leaves out the parameters only");
  }
  const bool waits_for_load =
      input.kind == kParameter || !stored.has_values ||
      (input.kind == kPersistentBuffer && stored.record_bytes > kLargestEagerBuffer);
  if (waits_for_load) {
    // The graph may rely on the order of a weight's dimensions in memory.
    const bool is_reordered =
        is_dense_in_some_order(stored) && !is_dense(stored.sizes, stored.strides);
    return empty_tensor(stored.sizes, stored.dtype, name, is_reordered ? stored.strides : Shape());
  }
  at::Tensor tensor = read_values(stored);
  set_origin(tensor, input.kind == kPersistentBuffer ? Origin::kArbitrary : Origin::kNeverSaved);
  return tensor;
}

at::Tensor StateBuilder::read_values(const Pt2Tensor& stored) {
  constexpr std::int64_t kMostConstantBytes = std::int64_t{16} * 1024 * kMiB;
  // An expanded constant counts in full, since a copy to a GPU makes it so.
  bytes_read_ += std::max(byte_size(stored.sizes, stored.dtype),
                          records_.contains(stored.record) ? 0 : stored.record_bytes);
  if (bytes_read_ > kMostConstantBytes) fail("its constants take more than 16 GiB");
  if (c10::multiply_integers(stored.sizes) == 0) return at::empty(stored.sizes, stored.dtype);
  c10::Storage& storage = records_[stored.record];
  if (!storage) {
    const ZipArchive::Record record = archive_.record(stored.record);
    const Piece all{.file = record.source, .offset = record.offset, .sizes = {record.size}};
    storage = LazyTensor(at::kByte, all).read().storage();
  }
  return view_of(storage, stored.dtype, stored.sizes, stored.strides, stored.offset);
}

/// The module that holds the tensor of this name. Those on the way are made if need be.
torch::nn::Module& StateBuilder::module_at(torch::nn::Module& root, const std::string& name) {
  torch::nn::Module* module = &root;
  std::size_t begin = 0;
  for (int depth = 1;; ++depth) {
    ModuleTree::check_depth(depth + 1);
    const std::size_t dot = name.find('.', begin);
    const std::string key = name.substr(begin, dot - begin);
    const Registry registry = registry_of(*module);
    const bool is_last = dot == std::string::npos;
    if (key.empty() || registry.parameters.contains(key) || registry.buffers.contains(key) ||
        (is_last && registry.children.contains(key)))
      fail<CheckpointError>(archive_.origin(), " has a tensor of the impossible name '", name, "'");
    if (is_last) return *module;
    if (!registry.children.contains(key)) {
      const auto known = classes_.find(name.substr(0, dot));
      module->register_module(key, std::make_shared<torch::nn::Module>(
                                       known == classes_.end() ? "Module" : known->second));
    }
    module = registry.children[key].get();
    begin = dot + 1;
  }
}

void StateBuilder::register_in(torch::nn::Module& root) {
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.first_use < b.first_use; });
  for (const Entry& entry : entries_) {
    torch::nn::Module& module = module_at(root, entry.name);
    const std::string key(last_component(entry.name));
    if (entry.kind == StateInput::Kind::kParameter) {
      module.register_parameter(key, entry.tensor, /*requires_grad=*/false);
    } else {
      module.register_buffer(key, entry.tensor);
    }
  }
}

}  // namespace bigtorch::detail
