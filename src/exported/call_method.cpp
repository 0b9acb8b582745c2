// Brings a call's inputs into the form that the graph expects, and its outputs back.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/scalar_tensor.h>

#include "exported/method.h"

namespace bigtorch::detail {
namespace {

at::Tensor converted_to(const at::Tensor& tensor, c10::Device device, at::ScalarType dtype) {
  if (tensor.device() == device && tensor.scalar_type() == dtype) return tensor;
  return tensor.device() == device && can_cast_lazily(tensor, dtype) ? cast_weight(tensor, dtype)
                                                                     : tensor.to(device, dtype);
}

at::Tensor result_as_tensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  return at::scalar_tensor(value.toScalar(), value.toScalar().type());
}

/// Whether the dtype, which is an integer or bool, has each of the tensor's values.
bool holds_values_of(at::ScalarType dtype, const at::Tensor& tensor) {
  // A value that wraps changes by far more than a double rounds it.
  return tensor.to(dtype).to(at::kDouble).equal(tensor.to(at::kDouble));
}

}  // namespace

std::string list_inputs(const std::vector<ExportedInput>& inputs) {
  constexpr std::size_t kLongestListedRun = 3;
  std::vector<std::string> parts;
  for (std::size_t first = 0; first < inputs.size();) {
    const std::string_view list = parent_name(inputs[first].name);
    std::size_t count = 0;
    while (first + count < inputs.size() && inputs[first + count].name == text(list, '.', count))
      ++count;
    parts.push_back(inputs[first].name);
    if (count > kLongestListedRun) parts.back() += " ... " + inputs[first + count - 1].name;
    first += count > kLongestListedRun ? count : 1;
  }
  return join(parts);
}

CallSetting ExportedMethod::setting(const std::vector<at::Tensor>& inputs) const {
  CallSetting setting;
  bool has_state = false;
  for (const Binding& binding : bindings_) {
    const bool is_parameter = binding.kind == Binding::Kind::kParameter;
    if (!binding.is_used || (!is_parameter && binding.kind != Binding::Kind::kBuffer)) continue;
    has_state = true;
    if (setting.device.is_cpu() && !binding.tensor.is_meta())
      setting.device = binding.tensor.device();
    if (is_parameter && binding.tensor.scalar_type() != binding.dtype) setting.converts = true;
  }
  for (const at::Tensor& input : inputs) {
    if (!has_state && setting.device.is_cpu() && input.defined()) setting.device = input.device();
  }
  if (typical_weight_) {
    setting.exported_dtype = bindings_[*typical_weight_].dtype;
    setting.weight_dtype = bindings_[*typical_weight_].tensor.scalar_type();
  }
  return setting;
}

std::vector<ExportedInput> ExportedMethod::inputs() const {
  const CallSetting now = setting({});
  std::vector<ExportedInput> result;
  for (const std::size_t index : caller_inputs_) {
    const Binding& binding = bindings_[index];
    const c10::Device device = binding.kind == Binding::Kind::kNumber ? c10::kCPU : now.device;
    result.push_back(
        {binding.name, now.dtype_for(binding.dtype), device, shapes_.sizes(result.size())});
  }
  return result;
}

std::vector<std::string> ExportedMethod::output_names() const {
  std::vector<std::string> names;
  names.reserve(results_.size());
  for (const Result& result : results_) names.push_back(result.name);
  return names;
}

bool ExportedMethod::changes(const Binding& binding) const {
  return binding.is_written ||
         std::any_of(mutations_.begin(), mutations_.end(), [&](const Mutation& mutation) {
           return &bindings_[mutation.binding] == &binding;
         });
}

c10::IValue ExportedMethod::caller_value(const Binding& binding, const at::Tensor& input,
                                         const CallSetting& setting) const {
  if (!input.defined()) fail("the input '", binding.name, "' is an undefined tensor");
  const at::ScalarType dtype = input.scalar_type();
  if (binding.kind == Binding::Kind::kNumber) {
    if (input.numel() != 1 || !c10::isIntegralType(dtype, /*includeBool=*/false))
      fail("the input '", binding.name, "' is an int, so it must be a tensor of one integer");
    return input.item<std::int64_t>();
  }
  const bool follows_weights =
      binding.dtype == setting.exported_dtype && dtype == setting.weight_dtype;
  if (dtype != binding.dtype && !follows_weights) {
    // What the program writes to an input might not fit in the caller's dtype.
    const bool may_convert = c10::isIntegralType(dtype, /*includeBool=*/true) &&
                             c10::isIntegralType(binding.dtype, /*includeBool=*/true) &&
                             !changes(binding);
    if (!may_convert || !holds_values_of(binding.dtype, input)) {
      fail("the input '", binding.name, "' has the dtype ", dtype_name(dtype),
           ", but the program takes ", dtype_name(setting.dtype_for(binding.dtype)),
           may_convert ? ", which cannot hold its values" : "");
    }
  }
  at::Tensor value = converted_to(input, setting.device, setting.dtype_for(binding.dtype));
  if (!binding.memory_order || std::ssize(*binding.memory_order) != value.dim()) return value;
  if (value.storage_offset() == 0 && value.permute(*binding.memory_order).is_contiguous())
    return value;
  return at::empty_permuted(value.sizes(), *binding.memory_order, value.options()).copy_(value);
}

at::Tensor ExportedMethod::state_value(std::size_t index, const CallSetting& setting) const {
  const Binding& binding = bindings_[index];
  at::Tensor tensor = binding.tensor;
  if (tensor.is_meta()) {
    const auto* empty = backing_as<Empty>(tensor);
    fail(empty != nullptr ? empty->refusal() : "'" + binding.name + "' is on the meta device");
  }
  if (tensor.scalar_type() != binding.dtype &&
      !(tensor.is_floating_point() && c10::isFloatingType(binding.dtype))) {
    fail("'", binding.name, "' was exported as ", dtype_name(binding.dtype), " and is now ",
         dtype_name(tensor.scalar_type()), ". Unlike Module::to, cast_floating spares integers");
  }
  if (binding.kind == Binding::Kind::kParameter) return tensor;
  if (binding.kind == Binding::Kind::kConstant && !binding.is_written && !setting.device.is_cpu()) {
    const c10::InferenceMode outlives_the_call(false);
    const std::lock_guard lock(uploads_->mutex);
    at::Tensor& upload = uploads_->constants[index];
    if (!upload.defined() || upload.device() != setting.device) upload = tensor.to(setting.device);
    tensor = upload;
  }
  // On another accelerator a buffer is marked, and ops bring it to where they run.
  const c10::Device device = tensor.is_cpu() ? setting.device : tensor.device();
  return converted_to(tensor, device, setting.dtype_for(binding.dtype));
}

/// `originals` are the tensors that the graph may change, and `used` what it got for them.
void ExportedMethod::write_back(const std::vector<at::Tensor>& originals, const Stack& used,
                                Stack& outputs) const {
  const at::NoGradGuard no_grad;
  for (const Mutation& mutation : mutations_) {
    if (mutation.may_alias_input)
      outputs[mutation.output] = result_as_tensor(outputs[mutation.output]).clone();
  }
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (used[i].isTensor() && !used[i].toTensor().is_same(originals[i]))
      originals[i].copy_(used[i].toTensor());
  }
  for (const Mutation& mutation : mutations_)
    originals[mutation.binding].copy_(result_as_tensor(outputs[mutation.output]));
}

std::vector<at::Tensor> ExportedMethod::call(const std::vector<at::Tensor>& inputs) const {
  if (inputs.size() != caller_inputs_.size()) {
    fail("the program takes ", caller_inputs_.size(), " inputs (", list_inputs(this->inputs()),
         "), but got ", inputs.size());
  }
  const CallSetting now = setting(inputs);
  if (now.widens() && code_.reinterprets_bits) {
    fail("the program takes the bits of one dtype for another, so it runs only in the ",
         dtype_name(now.exported_dtype), " that it was exported in");
  }
  Stack given;
  for (const std::size_t index : caller_inputs_)
    given.push_back(caller_value(bindings_[index], inputs[given.size()], now));
  shapes_.check(given);

  Stack values(bindings_.size());
  Stack written(bindings_.size());
  std::vector<at::Tensor> originals(bindings_.size());
  for (std::size_t i = 0; i < caller_inputs_.size(); ++i) {
    values[caller_inputs_[i]] = std::move(given[i]);
    originals[caller_inputs_[i]] = inputs[i];
  }
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    if (bindings_[i].is_used && bindings_[i].tensor.defined()) {
      values[i] = state_value(i, now);
      originals[i] = bindings_[i].tensor;
    }
    if (bindings_[i].is_written) written[i] = values[i];
  }
  Stack outputs = run_code(code_, now, std::move(values));
  write_back(originals, written, outputs);
  std::vector<at::Tensor> results;
  results.reserve(results_.size());
  for (const Result& result : results_) results.push_back(result_as_tensor(outputs[result.output]));
  return results;
}

}  // namespace bigtorch::detail
