#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bigtorch/checkpoint/location.h"
#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/load/own_rules.h"
#include "bigtorch/module/tensors.h"

namespace bigtorch {

/// One input of an exported method.
struct ExportedInput {
  /// The argument's name. Within a nested argument, the keys and indices follow it: "cache.0".
  std::string name{};
  /// The dtype that the program expects.
  at::ScalarType dtype = at::kFloat;
  /// The device on which the program takes this input. One that is elsewhere is copied there.
  c10::Device device = c10::kCPU;
  /// The input's shape. A size that may vary is -1.
  std::vector<std::int64_t> sizes{};
};

/// A model that Python's torch.export saved as a .pt2 archive. It has empty parameters under their
/// Python names, so load it as any other module, from the archive itself or from a checkpoint.
///
/// Several threads may call it at once, unless the program writes to its own buffers. An input of
/// the wrong shape or dtype throws Error. Inputs are copied to the device of the weights.
class BIGTORCH_API ExportedModule : public torch::nn::Module, public detail::HasOwnRules {
 public:
  /// `archive` is a path or a ByteSource. Throws CheckpointError for a program that cannot be run.
  /// Register custom ops with TORCH_LIBRARY before this.
  explicit ExportedModule(const CheckpointLocation& archive);

  /// Runs the program. It takes and returns the tensors in the order of Python's arguments and
  /// results, with nested ones flattened. A number that may vary is a tensor of one element. Values
  /// that the export fixed, such as None, are left out.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) const;

  /// Runs one of methods(), as forward() does. For every member that takes a `method`, "" stands
  /// for the one that forward() runs.
  std::vector<at::Tensor> call(const std::string& method,
                               const std::vector<at::Tensor>& inputs) const;

  /// Runs a method with tensors that have the names of inputs() and output_names().
  StateDict call_named(const StateDict& inputs, const std::string& method = "") const;

  /// The programs in the archive. forward() runs the only one, or that named "forward" or "model".
  [[nodiscard]] std::vector<std::string> methods() const;
  /// Describes a method's inputs, in the order in which it takes them.
  [[nodiscard]] std::vector<ExportedInput> inputs(const std::string& method = "") const;
  /// Names a method's results: a dict's keys, or else "output", "output.0" and so on.
  [[nodiscard]] std::vector<std::string> output_names(const std::string& method = "") const;

  /// Export fixes the mode, so eval() throws if the program was exported with active dropout or
  /// with a batch norm that trains.
  void train(bool on = true) override;

  /// Returns an ExportedModule with copies of the tensors, tied as here and all in the memory of
  /// `device`. The default is the first device that this module computes on. A tensor that is empty
  /// stays so.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override;

  /// How the hub's checkpoint differs from the Python names, if bigtorch_export recorded that.
  /// Every load applies these rules before its own.
  [[nodiscard]] const KeyRules& own_rules() const override;

 private:
  [[nodiscard]] bool never_reads(const at::Tensor& tensor) const override;
  /// LibTorch calls this when it clones a module that holds this one.
  void clone_(torch::nn::Module& other, const std::optional<c10::Device>& device) override;

  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

/// Whether the path is a file that torch.export saved, going by its content. Throws CheckpointError
/// for a damaged zip file.
[[nodiscard]] BIGTORCH_API bool is_exported_program(const std::filesystem::path& path);

}  // namespace bigtorch
