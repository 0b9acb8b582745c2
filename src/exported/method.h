#pragma once

#include <mutex>

#include "bigtorch/exported.h"
#include "exported/copy_state.h"
#include "exported/interpreter.h"
#include "exported/leaf_names.h"
#include "exported/shape_rules.h"
#include "exported/state.h"

namespace bigtorch::detail {

/// For each tensor, whether any method reads or writes it.
using TensorUses = std::unordered_map<const c10::TensorImpl*, bool>;

/// The names for a message, with "cache.0 ... cache.59" for a numbered run.
[[nodiscard]] std::string list_inputs(const std::vector<ExportedInput>& inputs);

/// One program of an archive, bound to the module's tensors.
class ExportedMethod {
 public:
  /// `program` is the archive's JSON for `stored`.
  ExportedMethod(const nlohmann::json& program, const Pt2Archive::Program& stored,
                 StateBuilder& state);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& training_op() const { return code_.training_op; }
  [[nodiscard]] std::vector<ExportedInput> inputs() const;
  [[nodiscard]] std::vector<std::string> output_names() const;
  [[nodiscard]] std::vector<at::Tensor> call(const std::vector<at::Tensor>& inputs) const;

  /// Enters each of the method's own tensors in `uses`.
  void note_uses(TensorUses& uses) const;
  /// Makes a copy of a method independent of the original.
  void bind_to_copies(StateCopier& copier);

 private:
  /// One input of the graph.
  struct Binding {
    enum class Kind : std::uint8_t { kFixed, kTensor, kNumber, kParameter, kBuffer, kConstant };

    Kind kind = Kind::kFixed;
    std::string name{};
    /// As at export.
    at::ScalarType dtype = at::kLong;
    /// The module's own tensor. A load changes what this handle shows.
    at::Tensor tensor{};
    /// Whether an op writes to it.
    bool is_written = false;
    /// Whether the graph reads it or gives it a new value.
    bool is_used = false;
    /// If an op depends on an input's strides, its dimensions from the outermost in memory.
    std::optional<std::vector<std::int64_t>> memory_order{};
  };

  /// An output of the graph that the caller gets.
  struct Result {
    std::size_t output = 0;
    std::string name{};
  };

  /// An output of the graph that is the new value of an input.
  struct Mutation {
    std::size_t output = 0;
    std::size_t binding = 0;
    /// Whether an earlier mutation could change it.
    bool may_alias_input = false;
  };

  // Opening, in read_method.cpp.
  void read_inputs(const nlohmann::json& module, const LeafNames& names, Compiled& compiled,
                   std::vector<StateInput>& state_inputs);
  void read_caller_input(const nlohmann::json& graph, const nlohmann::json& argument,
                         std::size_t leaf, Binding& binding);
  void read_layouts(const nlohmann::json& graph, Compiled& compiled);
  void read_outputs(const nlohmann::json& module, const LeafNames& names, Compiled& compiled);
  void bind_state(const std::vector<at::Tensor>& tensors);

  // Calling, in call_method.cpp.
  [[nodiscard]] CallSetting setting(const std::vector<at::Tensor>& inputs) const;
  [[nodiscard]] bool changes(const Binding& binding) const;
  [[nodiscard]] c10::IValue caller_value(const Binding& binding, const at::Tensor& input,
                                         const CallSetting& setting) const;
  [[nodiscard]] at::Tensor state_value(std::size_t index, const CallSetting& setting) const;
  void write_back(const std::vector<at::Tensor>& originals, const Stack& used,
                  Stack& outputs) const;

  std::string name_;
  Code code_;
  ShapeRules shapes_;
  std::vector<Binding> bindings_;
  /// The indices of the bindings that the caller gives.
  std::vector<std::size_t> caller_inputs_;
  std::vector<Result> results_;
  std::vector<Mutation> mutations_;
  /// The largest parameter of the dtype that most weights had, which tells what they have now.
  std::optional<std::size_t> typical_weight_;

  struct Uploads {
    std::mutex mutex;
    /// For a constant's binding, its copy on the accelerator that last ran the program.
    std::unordered_map<std::size_t, at::Tensor> constants;
  };
  std::shared_ptr<Uploads> uploads_ = std::make_shared<Uploads>();
};

}  // namespace bigtorch::detail
