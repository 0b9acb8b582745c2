#include "formats/pytorch/pt2.h"

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/io/unreadable.h"

namespace bigtorch::detail {
namespace {

constexpr std::int64_t kMostProgramBytes = 256 * kMiB;
constexpr std::size_t kMostPrograms = 256;
constexpr const char* kPt2Marker = "archive_format";
/// The graph's name in the format that came before this one.
constexpr const char* kOldProgram = "serialized_exported_program.json";

[[noreturn]] void fail_for_old_export(const std::string& origin) {
  fail<CheckpointError>(origin, " was exported by an old PyTorch, which pickles the weights. ",
                        "Export it again with PyTorch 2.11 or later");
}

Shape fixed_sizes(const nlohmann::json& list) {
  if (list.size() > kMostDims) fail("a tensor has more than ", kMostDims, " dimensions");
  Shape sizes;
  for (const nlohmann::json& size : list) sizes.push_back(json_int(size.at("as_int")));
  return sizes;
}

void read_pt2_layout(Pt2Tensor& tensor, const nlohmann::json& meta) {
  constexpr int kStrided = 7;
  if (meta.at("layout") != kStrided) fail("'", tensor.name, "' is not a dense tensor");
  tensor.dtype = pt2_dtype(meta.at("dtype"));
  tensor.sizes = fixed_sizes(meta.at("sizes"));
  tensor.strides = fixed_sizes(meta.at("strides"));
  tensor.offset = json_int(meta.at("storage_offset").at("as_int"));
  const auto span = checked_extent(tensor.sizes, tensor.strides);
  if (!span || tensor.offset < 0)
    fail("'", tensor.name, "' has the absurd shape or strides of ", at::IntArrayRef(tensor.sizes));
  // A meta or fake tensor is saved as no bytes. The other way to export without weights is to
  // expand one element to each parameter's shape.
  const bool is_stand_in =
      tensor.is_parameter && *span == 1 && c10::multiply_integers(tensor.sizes) > 1;
  tensor.has_values = *span == 0 || (tensor.record_bytes > 0 && !is_stand_in);
  const std::int64_t stored = tensor.record_bytes / dtype_byte_size(tensor.dtype);
  if (tensor.has_values && *span > 0 && *span > stored - tensor.offset)
    fail("'", tensor.name, "' reaches past the end of its record. Export or download it again");
}

LazyTensor lazy_pt2_tensor(Pt2Archive& archive, const Pt2Tensor& tensor) {
  if (tensor.is_pickled) {
    return unreadable_tensor(
        text(archive.origin(), " stores '", tensor.name, "' as a pickle, which is never run"));
  }
  if (!tensor.has_values) {
    return unreadable_tensor(text(archive.origin(), " was exported without its weights, such as '",
                                  tensor.name, "'. Load them from the model's checkpoint"));
  }
  const ZipArchive::Record record = archive.record(tensor.record);
  const bool is_empty = c10::multiply_integers(tensor.sizes) == 0;
  const std::int64_t skipped = is_empty ? 0 : tensor.offset * dtype_byte_size(tensor.dtype);
  return {tensor.dtype,
          {.file = record.source,
           .offset = record.offset + skipped,
           .sizes = tensor.sizes,
           .strides = tensor.strides}};
}

}  // namespace

at::ScalarType pt2_dtype(const nlohmann::json& number) {
  static const std::map<std::int64_t, at::ScalarType> kDtypes{{1, at::kByte},
                                                              {2, at::kChar},
                                                              {3, at::kShort},
                                                              {4, at::kInt},
                                                              {5, at::kLong},
                                                              {6, at::kHalf},
                                                              {7, at::kFloat},
                                                              {8, at::kDouble},
                                                              {9, at::kComplexHalf},
                                                              {10, at::kComplexFloat},
                                                              {11, at::kComplexDouble},
                                                              {12, at::kBool},
                                                              {13, at::kBFloat16},
                                                              {28, at::kUInt16},
                                                              {29, at::kFloat8_e4m3fn},
                                                              {30, at::kFloat8_e5m2},
                                                              {31, at::kFloat8_e4m3fnuz},
                                                              {32, at::kFloat8_e5m2fnuz},
                                                              {33, at::kFloat8_e8m0fnu},
                                                              {34, at::kUInt32},
                                                              {35, at::kUInt64}};
  const auto found = kDtypes.find(json_int(number));
  if (found == kDtypes.end()) fail("the dtype number ", json_int(number), " is unknown");
  return found->second;
}

bool is_pt2(const ZipArchive& zip) {
  return zip.find_by_basename(kPt2Marker) || zip.find_by_basename(kOldProgram);
}

Pt2Archive::Pt2Archive(ZipArchive zip, std::string origin)
    : zip_(std::move(zip)), origin_(std::move(origin)) {
  const auto marker = zip_.find_by_basename(kPt2Marker);
  if (!marker && is_pt2(zip_)) fail_for_old_export(origin_);
  if (!marker) fail<CheckpointError>(origin_, " is not an archive that torch.export.save wrote");
  root_ = marker->substr(0, marker->rfind(kPt2Marker));
  check_version();
  const std::string folder = root_ + "models/";
  bool is_compiled = false;
  for (const std::string& name : zip_.names()) {
    is_compiled = is_compiled || name.starts_with(root_ + "data/aotinductor/");
    if (!name.starts_with(folder) || !name.ends_with(".json")) continue;
    if (programs_.size() == kMostPrograms)
      fail<CheckpointError>(origin_, " has more than ", kMostPrograms, " programs");
    const std::string program = name.substr(folder.size(), name.rfind('.') - folder.size());
    programs_.push_back(
        {program, "", read_tensors("weights", program), read_tensors("constants", program)});
  }
  if (programs_.empty() && is_compiled) {
    fail<CheckpointError>(origin_, " holds only code that AOTInductor compiled, which cannot ",
                          "offload its weights. Save the program with torch.export.save");
  }
  if (programs_.empty()) fail<CheckpointError>(origin_, " holds no exported program");
  if (!names_conflict()) return;
  for (Program& program : programs_) program.prefix = program.name + ".";
}

void Pt2Archive::check_version() const {
  const auto short_record = [&](const char* name, const char* otherwise) -> std::string {
    return zip_.contains(root_ + name) ? zip_.read(root_ + name, 64) : otherwise;
  };
  if (const std::string version = short_record("archive_version", "0"); version != "0") {
    fail<CheckpointError>(origin_, " has the archive version ", version,
                          ", which is newer than the version 0 that bigtorch reads");
  }
  if (short_record("byteorder", "little") != "little")
    fail<CheckpointError>(origin_, " was exported on a big-endian machine");
}

nlohmann::json Pt2Archive::read_json(const std::string& name) const {
  return with_origin_in_errors(text("'", name, "' in ", origin_), [&] {
    return parse_bounded_json(zip_.read(root_ + name, kMostProgramBytes));
  });
}

nlohmann::json Pt2Archive::graph(const Program& program) const {
  return read_json("models/" + program.name + ".json");
}

nlohmann::json Pt2Archive::extra(const std::string& name) const {
  return zip_.contains(root_ + "extra/" + name) ? read_json("extra/" + name) : nlohmann::json();
}

std::vector<Pt2Tensor> Pt2Archive::read_tensors(const std::string& kind,
                                                const std::string& program) {
  const std::string folder = "data/" + kind + "/";
  if (zip_.contains(root_ + folder + program + ".pt")) fail_for_old_export(origin_);
  const nlohmann::json list = read_json(folder + program + "_" + kind + "_config.json");
  return with_origin_in_errors(text("the list of ", kind, " in ", origin_), [&] {
    std::vector<Pt2Tensor> tensors;
    for (const auto& [name, entry] : list.at("config").items()) {
      Pt2Tensor& tensor = tensors.emplace_back();
      tensor.name = name;
      tensor.is_parameter = entry.at("is_param").get<bool>();
      tensor.is_pickled = entry.at("use_pickle").get<bool>();
      if (tensor.is_pickled) continue;
      tensor.record = root_ + folder + entry.at("path_name").get<std::string>();
      tensor.record_bytes = zip_.record(tensor.record).size;
      read_pt2_layout(tensor, entry.at("tensor_meta"));
    }
    return tensors;
  });
}

/// Each program has its own copy of the weights, so equal checksums tell that they are one model's.
bool Pt2Archive::names_conflict() const {
  const auto identity = [&](const Pt2Tensor& tensor) {
    return std::tuple(tensor.dtype, tensor.sizes, tensor.strides, tensor.offset,
                      tensor.has_values ? zip_.checksum(tensor.record) : 0);
  };
  std::unordered_map<std::string_view, const Pt2Tensor*> first;
  for (const Program& program : programs_) {
    for (const Pt2Tensor& tensor : program.state) {
      const Pt2Tensor& other = *first.try_emplace(tensor.name, &tensor).first->second;
      if (identity(other) != identity(tensor)) return true;
    }
  }
  return false;
}

FileContents read_pt2_weights(ZipArchive zip, const std::string& origin) {
  Pt2Archive archive(std::move(zip), origin);
  FileContents contents{.format = "torch.export"};
  for (const Pt2Archive::Program& program : archive.programs()) {
    for (const Pt2Tensor& tensor : program.state) {
      if (!contents.tensors.contains(program.prefix + tensor.name))
        contents.tensors.set(program.prefix + tensor.name, lazy_pt2_tensor(archive, tensor));
    }
  }
  return contents;
}

}  // namespace bigtorch::detail
