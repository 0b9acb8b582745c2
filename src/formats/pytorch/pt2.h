#pragma once

// The container that torch.export.save writes: a zip file with a JSON graph for each program, and
// raw tensors. torch/export/pt2_archive defines it, and torch/_export/serde/schema.py the JSON.

#include "formats/formats.h"
#include "formats/json/json.h"
#include "formats/pytorch/zip.h"

namespace bigtorch::detail {

/// A tensor of a program's state dict, or one of its constants.
struct Pt2Tensor {
  std::string name{};
  bool is_parameter = false;
  /// Such an object is never unpickled, so none of the members below is set.
  bool is_pickled = false;
  at::ScalarType dtype = at::kFloat;
  Shape sizes{};
  Shape strides{};
  /// Elements from the start of the record.
  std::int64_t offset = 0;
  /// The record's name. Tensors that shared a storage in Python share it.
  std::string record{};
  std::int64_t record_bytes = 0;
  /// False if the program was exported without its weights.
  bool has_values = false;
};

class Pt2Archive {
 public:
  struct Program {
    std::string name{};
    /// What the module's names have before this program's. It is "" unless the archive holds
    /// several models that give one name to different tensors.
    std::string prefix{};
    /// Parameters and persistent buffers.
    std::vector<Pt2Tensor> state{};
    /// Other buffers, and tensors that are no buffers.
    std::vector<Pt2Tensor> constants{};
  };

  /// Throws CheckpointError unless the zip file has at least one exported program.
  Pt2Archive(ZipArchive zip, std::string origin);

  [[nodiscard]] const std::string& origin() const { return origin_; }
  /// In the order in which they were written.
  [[nodiscard]] const std::vector<Program>& programs() const { return programs_; }
  [[nodiscard]] nlohmann::json graph(const Program& program) const;
  /// A file of torch.export.save's `extra_files`, or null.
  [[nodiscard]] nlohmann::json extra(const std::string& name) const;
  [[nodiscard]] ZipArchive::Record record(const std::string& name) { return zip_.record(name); }

 private:
  void check_version() const;
  [[nodiscard]] nlohmann::json read_json(const std::string& name) const;
  [[nodiscard]] std::vector<Pt2Tensor> read_tensors(const std::string& kind,
                                                    const std::string& program);
  [[nodiscard]] bool names_conflict() const;

  ZipArchive zip_;
  std::string origin_;
  std::string root_;
  std::vector<Program> programs_;
};

/// Whether torch.export.save or AOTInductor wrote the zip file.
[[nodiscard]] bool is_pt2(const ZipArchive& zip);

/// The state dicts of the archive's programs.
[[nodiscard]] FileContents read_pt2_weights(ZipArchive zip, const std::string& origin);

/// The archive numbers dtypes in its own way. Throws Error for a number that is not known.
[[nodiscard]] at::ScalarType pt2_dtype(const nlohmann::json& number);

}  // namespace bigtorch::detail
