// Reads a program's signature: which inputs are weights, and what becomes of each output.

#include <numeric>

#include "exported/method.h"
#include "exported/operands.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

/// A newer minor version only adds to the schema, and what is unknown is refused where it is met.
void check_schema_version(const json& program) {
  constexpr std::int64_t kKnownMajor = 8;
  const json& version = program.at("schema_version");
  const auto major = json_int(version.at("major"));
  if (major == kKnownMajor) return;
  fail("it has the schema version ", major, ".", json_int(version.at("minor")), ", which is ",
       major > kKnownMajor ? "newer" : "older", " than the version ", kKnownMajor,
       " that bigtorch reads. PyTorch 2.11 to 2.13 write that one");
}

/// The type of the first device other than the CPU that a tensor of the graph was on.
std::string exported_device(const json& graph) {
  for (const json& tensor : graph.at("tensor_values")) {
    const auto& type = tensor.at("device").at("type").get_ref<const std::string&>();
    if (type != "cpu") return type;
  }
  return "cpu";
}

/// The dimensions by falling stride. A stride that varies counts with its value at export.
std::vector<std::int64_t> memory_order_of(const json& meta) {
  std::vector<std::int64_t> strides;
  for (const json& stride : meta.at("strides")) {
    const json& known = stride.contains("as_int") ? stride : stride.at("as_expr").at("hint");
    strides.push_back(json_int(known.at("as_int")));
  }
  std::vector<std::int64_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return strides[a] > strides[b]; });
  return order;
}

}  // namespace

ExportedMethod::ExportedMethod(const json& program, const Pt2Archive::Program& stored,
                               StateBuilder& state)
    : name_(stored.name) {
  check_schema_version(program);
  const json& module = program.at("graph_module");
  const json& graph = module.at("graph");
  Compiled compiled = compile_graph(graph, exported_device(graph));
  const LeafNames names(module);
  std::vector<StateInput> state_inputs;
  read_inputs(module, names, compiled, state_inputs);
  shapes_.add_conditions(program);
  read_layouts(graph, compiled);
  read_outputs(module, names, compiled);
  bind_state(state.add_program(stored, state_inputs, compiled));
  code_ = std::move(compiled.code);
}

void ExportedMethod::read_inputs(const json& module, const LeafNames& names, Compiled& compiled,
                                 std::vector<StateInput>& state_inputs) {
  const json& specs = module.at("signature").at("input_specs");
  const std::vector<SlotIndex>& slots = compiled.code.graph.inputs;
  if (specs.size() != slots.size()) fail("its signature and its graph differ in their inputs");
  std::size_t leaf = 0;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const auto [tag, spec] = Tagged(specs.at(i));
    Binding& binding = bindings_.emplace_back();
    binding.is_used = slots[i] != kNoSlot;
    binding.is_written = compiled.aliases.has(slots[i], AliasGroups::kWritten);
    if (tag == "user_input" || tag == "constant_input") {
      if (leaf == names.inputs.size()) fail("its signature has more inputs than its arguments");
      binding.name = names.inputs[leaf];
      read_caller_input(module.at("graph"), module.at("graph").at("inputs").at(i), leaf++, binding);
      continue;
    }
    if (tag == "token") continue;
    if (tag == "custom_obj") fail("it holds a custom object, which is a pickle and is never run");
    if (tag != "parameter" && tag != "buffer" && tag != "tensor_constant")
      fail("it has an input of the kind '", tag, "', which is not supported");
    binding.name = spec.at(tag + "_name").get<std::string>();
    StateInput& input = state_inputs.emplace_back(StateInput{.name = binding.name});
    if (const auto use = compiled.uses.find(slots[i]); use != compiled.uses.end())
      input.use = &use->second;
    binding.kind = Binding::Kind::kParameter;
    if (tag == "buffer") {
      binding.kind = Binding::Kind::kBuffer;
      input.kind = spec.at("persistent").get<bool>() ? StateInput::Kind::kPersistentBuffer
                                                     : StateInput::Kind::kOtherBuffer;
    } else if (tag == "tensor_constant") {
      binding.kind = Binding::Kind::kConstant;
      input.kind = StateInput::Kind::kConstant;
    }
  }
}

void ExportedMethod::read_caller_input(const json& graph, const json& argument, std::size_t leaf,
                                       Binding& binding) {
  const std::string* value = value_name(argument);
  if (value == nullptr) return;
  caller_inputs_.push_back(bindings_.size() - 1);
  // A strict export's guards count the inputs. Those of any other call `*xs` by its own name, where
  // the signature has "xs_0" and "xs_1".
  std::vector<std::string> aliases{text("flat_args.", leaf), "kwargs." + binding.name,
                                   binding.name};
  const std::size_t number = binding.name.rfind('_', binding.name.find('.'));
  if (number != std::string::npos) aliases.back()[number] = '.';
  if (!argument.contains("as_tensor")) {
    binding.kind = Binding::Kind::kNumber;
    const json size = json::array({graph.at("sym_int_values").at(*value)});
    return shapes_.add_input(binding.name, aliases, size, /*is_number=*/true);
  }
  const json& meta = graph.at("tensor_values").at(*value);
  binding.kind = Binding::Kind::kTensor;
  binding.dtype = pt2_dtype(meta.at("dtype"));
  shapes_.add_input(binding.name, aliases, meta.at("sizes"), /*is_number=*/false);
}

/// An op such as as_strided has the strides and the offset of the example written into it.
void ExportedMethod::read_layouts(const json& graph, Compiled& compiled) {
  std::size_t caller_input = 0;
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    Binding& binding = bindings_[i];
    const bool is_callers =
        binding.kind == Binding::Kind::kTensor || binding.kind == Binding::Kind::kNumber;
    const bool is_guarded = is_callers && shapes_.layout_matters(caller_input++);
    const std::string* value = value_name(graph.at("inputs").at(i));
    const SlotIndex slot = compiled.code.graph.inputs[i];
    if (value == nullptr ||
        !(is_guarded || compiled.aliases.has(slot, AliasGroups::kLayoutMatters)))
      continue;
    const json& meta = graph.at("tensor_values").at(*value);
    if (meta.at("storage_offset").value("as_int", json(0)) != 0 &&
        binding.kind != Binding::Kind::kConstant) {
      fail("it depends on where '", binding.name, "' lay within a larger tensor at export. ",
           "Export it with a copy of that tensor");
    }
    if (is_callers) binding.memory_order = memory_order_of(meta);
  }
}

void ExportedMethod::read_outputs(const json& module, const LeafNames& names, Compiled& compiled) {
  const json& specs = module.at("signature").at("output_specs");
  const std::vector<Operand>& outputs = compiled.code.graph.outputs;
  if (specs.size() != outputs.size()) fail("its signature and its graph differ in their outputs");
  std::unordered_map<std::string, std::size_t> targets;
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    if (bindings_[i].kind == Binding::Kind::kTensor) {
      targets["user_input " + *value_name(module.at("graph").at("inputs").at(i))] = i;
    } else if (bindings_[i].kind >= Binding::Kind::kParameter) {
      targets[(bindings_[i].kind == Binding::Kind::kParameter ? "parameter " : "buffer ") +
              bindings_[i].name] = i;
    }
  }
  std::size_t leaf = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto [tag, spec] = Tagged(specs.at(i));
    if (tag == "user_output") {
      if (leaf == names.outputs.size()) fail("its signature has more outputs than its results");
      if (outputs[i].slot != kNoSlot || outputs[i].constant.isScalar())
        results_.push_back({i, names.outputs[leaf]});
      ++leaf;
      continue;
    }
    if (tag == "token") continue;
    if (!tag.ends_with("_mutation"))
      fail("it has an output of the kind '", tag, "', which is not for inference");
    const std::string kind = tag.substr(0, tag.rfind('_'));
    const auto target = targets.find(kind + " " + spec.at(kind + "_name").get<std::string>());
    if (target == targets.end()) fail("it writes to an input that it does not have");
    bindings_[target->second].is_used = true;
    mutations_.push_back(
        {i, target->second, compiled.aliases.has(outputs[i].slot, AliasGroups::kIsInput)});
  }
}

void ExportedMethod::bind_state(const std::vector<at::Tensor>& tensors) {
  struct Share {
    double elements = 0;
    std::size_t largest = 0;
  };
  std::map<at::ScalarType, Share> shares;
  auto tensor = tensors.begin();
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    Binding& binding = bindings_[i];
    if (binding.kind < Binding::Kind::kParameter) continue;
    binding.tensor = *tensor++;
    binding.dtype = binding.tensor.scalar_type();
    // An 8-bit float is a code that the graph scales, and says nothing of the activations.
    if (binding.kind != Binding::Kind::kParameter || !binding.is_used ||
        !binding.tensor.is_floating_point() || binding.tensor.element_size() == 1)
      continue;
    Share& share = shares.try_emplace(binding.dtype, Share{0, i}).first->second;
    share.elements += static_cast<double>(binding.tensor.numel());
    if (binding.tensor.numel() > bindings_[share.largest].tensor.numel()) share.largest = i;
  }
  const auto most = std::max_element(
      shares.begin(), shares.end(),
      [](const auto& a, const auto& b) { return a.second.elements < b.second.elements; });
  if (most != shares.end()) typical_weight_ = most->second.largest;
}

void ExportedMethod::note_uses(TensorUses& uses) const {
  for (const Binding& binding : bindings_) {
    if (binding.tensor.defined()) uses[binding.tensor.unsafeGetTensorImpl()] |= binding.is_used;
  }
}

void ExportedMethod::bind_to_copies(StateCopier& copier) {
  uploads_ = std::make_shared<Uploads>();
  for (Binding& binding : bindings_) {
    if (binding.tensor.defined()) binding.tensor = copier.copy_of(binding.tensor);
  }
}

}  // namespace bigtorch::detail
