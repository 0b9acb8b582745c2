#pragma once

// Makes the parameters, buffers and constants of an archive's programs, and the module tree.

#include <torch/nn/module.h>

#include "exported/compile.h"
#include "formats/pytorch/pt2.h"

namespace bigtorch::detail {

/// One input of a graph that is not the caller's.
struct StateInput {
  enum class Kind : std::uint8_t { kParameter, kPersistentBuffer, kOtherBuffer, kConstant };

  Kind kind = Kind::kParameter;
  std::string name{};
  /// Null if no node takes it.
  const InputUse* use = nullptr;
};

class StateBuilder {
 public:
  explicit StateBuilder(Pt2Archive& archive) : archive_(archive) {}

  /// Returns a tensor for each of the program's inputs. Programs share the tensors of one name.
  [[nodiscard]] std::vector<at::Tensor> add_program(const Pt2Archive::Program& program,
                                                    const std::vector<StateInput>& inputs,
                                                    const Compiled& compiled);

  /// Registers all but the constants, in the order of their first use, which the planner presumes.
  void register_in(torch::nn::Module& root);

 private:
  struct Entry {
    std::string name{};
    at::Tensor tensor{};
    StateInput::Kind kind = StateInput::Kind::kParameter;
    /// The program, and the time within it.
    std::pair<std::size_t, std::size_t> first_use{};
  };

  [[nodiscard]] const Entry* find_shared(const StateInput& input, const Pt2Tensor& stored,
                                         const std::string& name);
  [[nodiscard]] at::Tensor make_tensor(const StateInput& input, const Pt2Tensor& stored,
                                       const std::string& name);
  [[nodiscard]] at::Tensor read_values(const Pt2Tensor& stored);
  [[nodiscard]] torch::nn::Module& module_at(torch::nn::Module& root, const std::string& name);

  Pt2Archive& archive_;
  std::size_t programs_ = 0;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::size_t> entry_by_name_;
  std::unordered_map<std::string, std::string> classes_;
  /// The records that have been read, whole, so that their tensors alias as they did in Python.
  std::unordered_map<std::string, c10::Storage> records_;
  std::int64_t bytes_read_ = 0;
};

}  // namespace bigtorch::detail
