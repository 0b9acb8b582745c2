#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/pytorch/deflate.h"

namespace bigtorch::detail {

/// The directory of a zip file, zip64 included. LibTorch's own reader unpacks some records whole as
/// it opens a file, whatever size they claim, so it cannot be given files from strangers.
class ZipArchive {
 public:
  /// Where a record's bytes can be read.
  struct Record {
    FilePtr source;
    std::int64_t offset = 0;
    std::int64_t size = 0;
  };

  /// `scratch_folder` is for compressed records, as CheckpointOptions::offload_folder describes.
  ZipArchive(FilePtr file, const std::filesystem::path& scratch_folder);

  /// The shortest name whose last component is this.
  [[nodiscard]] std::optional<std::string> find_by_basename(const std::string& basename) const;
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  /// In the order in which the records lie in the file.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] std::uint32_t checksum(const std::string& name) const { return entry(name).crc; }
  [[nodiscard]] Record record(const std::string& name);
  [[nodiscard]] std::string read(const std::string& name, std::int64_t most_bytes) const;

 private:
  struct Entry {
    std::int64_t header = 0;
    std::int64_t packed_size = 0;
    std::int64_t size = 0;
    std::uint32_t crc = 0;
    std::uint16_t method = 0;
    bool encrypted = false;
    std::optional<Record> record{};
  };

  void read_directory(std::string_view directory);
  [[nodiscard]] const Entry& entry(const std::string& name) const;
  [[nodiscard]] std::int64_t data_offset(const std::string& name) const;

  FilePtr file_;
  std::shared_ptr<ScratchFile> scratch_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace bigtorch::detail
