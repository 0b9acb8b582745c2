#pragma once

// Reading the compressed records of a zip file.

#include <mutex>
#include <optional>
#include <string>

#include "formats/formats.h"

namespace bigtorch::detail {

struct DeflatedRecord {
  FilePtr file;
  std::string name;
  std::int64_t offset;
  std::int64_t packed_size;
  std::int64_t size;
  std::uint32_t crc;
};

/// A file without a name, into which the records of one archive are unpacked.
struct ScratchFile {
  /// Empty for the temp folder.
  std::filesystem::path folder;
  std::mutex mutex;
  std::optional<OutputFile> file;
};

[[nodiscard]] std::string unpack_whole(const DeflatedRecord& record);

/// The record's unpacked bytes. The first read unpacks it into `scratch`. If that is null, nothing
/// is ever written, and each read unpacks the part that it needs.
[[nodiscard]] FilePtr unpacked_source(DeflatedRecord record, std::shared_ptr<ScratchFile> scratch);

}  // namespace bigtorch::detail
