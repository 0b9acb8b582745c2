#pragma once

// The programs that tests/python/make_exported_fixtures.py writes, and Python's results for them.

#include "support/files.h"

namespace bigtorch {

inline fs::path program_file(const std::string& name) {
  return fixture("exported/" + name + ".pt2");
}

/// One call of the eager model in Python.
struct RecordedCall {
  StateDict inputs;
  StateDict outputs;
  /// The inputs and the buffers as the call left them.
  StateDict after;
};

inline std::vector<RecordedCall> recorded_calls(const std::string& name) {
  std::vector<RecordedCall> calls;
  for (const auto& [key, tensor] : load_state_dict(fixture("exported/" + name + ".safetensors"))) {
    const std::size_t index = key[0] - '0';
    calls.resize(std::max(calls.size(), index + 1));
    RecordedCall& call = calls[index];
    StateDict& part = key[2] == 'i' ? call.inputs : key[2] == 'o' ? call.outputs : call.after;
    part.set(key.substr(key.find('/', 2) + 1), tensor);
  }
  return calls;
}

inline ExportedModule loaded_program(const std::string& name, const LoadOptions& options = {}) {
  ExportedModule model(program_file(name));
  load_checkpoint_and_dispatch(model, program_file(name), options);
  return model;
}

/// Makes the call, on copies of its inputs, and compares all that it returns or changes.
inline void expect_as_recorded(const ExportedModule& model, const RecordedCall& call,
                               double tolerance = 1e-5) {
  StateDict inputs;
  for (const auto& [name, tensor] : call.inputs) inputs.set(name, tensor.clone());
  const StateDict outputs = model.call_named(inputs);
  ASSERT_EQ(outputs.size(), call.outputs.size());
  for (const auto& [name, expected] : call.outputs) {
    ASSERT_EQ(outputs[name].dtype(), expected.dtype()) << name;
    EXPECT_TRUE(close(outputs[name], expected, tolerance)) << name;
  }
  for (const auto& [name, expected] : call.after) {
    const at::Tensor now = inputs.contains(name) ? inputs[name] : model.named_buffers()[name];
    EXPECT_TRUE(close(now.to(expected.scalar_type()), expected, tolerance)) << name;
  }
}

}  // namespace bigtorch
