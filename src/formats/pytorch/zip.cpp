// Field offsets follow PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.

#include "formats/pytorch/zip.h"

#include "bigtorch/detail/core/system.h"
#include "formats/pytorch/cursor.h"

namespace bigtorch::detail {

namespace {

constexpr std::int64_t kMostDirectoryBytes = 64 * kMiB;
constexpr std::uint16_t kStored = 0;
constexpr std::uint16_t kDeflated = 8;

/// Offsets count from the start of an archive. If the last one does not start where the file does,
/// they would lead into the first.
[[noreturn]] void fail_for_joined_archives(const ByteSource& file) {
  fail<CheckpointError>(
      file.name(),
      " is damaged, or is several zip archives in a row, as a file of a distributed "
      "checkpoint (torch.distributed.checkpoint) is");
}

/// The offset and size of the central directory.
std::pair<std::int64_t, std::int64_t> locate_directory(const ByteSource& file) {
  constexpr std::size_t kEndBytes = 22;
  constexpr std::size_t kLocatorBytes = 20;
  constexpr std::int64_t kEnd64Bytes = 56;
  std::string tail;
  std::size_t end = std::string::npos;
  // A comment may follow the last record. Few archives have one, so the short read comes first.
  for (const std::size_t comment_bytes : {0, UINT16_MAX}) {
    const auto length =
        std::min(file.size(), static_cast<std::int64_t>(kLocatorBytes + kEndBytes + comment_bytes));
    tail = read_string(file, file.size() - length, length);
    if (tail.size() >= kEndBytes) end = tail.rfind("PK\5\6", tail.size() - kEndBytes);
    if (end == kLocatorBytes) break;
  }
  if (end == std::string::npos) {
    fail<CheckpointError>(
        file.name(), " is truncated: it is a zip file without its directory. Download it again.");
  }
  const std::int64_t end_offset = file.size() - std::ssize(tail) + static_cast<std::int64_t>(end);
  if (end >= kLocatorBytes && tail.compare(end - kLocatorBytes, 4, "PK\6\7") == 0) {
    Cursor locator(std::string_view(tail).substr(end - kLocatorBytes + 8), file.name());
    const auto record_offset = locator.number<std::int64_t>();
    if (record_offset != end_offset - std::int64_t{kLocatorBytes} - kEnd64Bytes)
      fail_for_joined_archives(file);
    const std::string record = read_string(file, record_offset, kEnd64Bytes);
    Cursor fields(std::string_view(record).substr(40), file.name());
    const auto size = fields.number<std::int64_t>();
    return {fields.number<std::int64_t>(), size};
  }
  Cursor fields(std::string_view(tail).substr(end + 12), file.name());
  const std::int64_t size = fields.number<std::uint32_t>();
  const std::int64_t offset = fields.number<std::uint32_t>();
  if (offset + size != end_offset) fail_for_joined_archives(file);
  return {offset, size};
}

/// A field that is all ones has its value in the zip64 extra block, in this order.
void widen(std::initializer_list<std::int64_t*> fields, Cursor extra) {
  while (extra.rest().size() >= 4) {
    const auto id = extra.number<std::uint16_t>();
    Cursor block(extra.take(extra.number<std::uint16_t>()), extra.origin());
    for (std::int64_t* field : fields) {
      if (id == 1 && *field == UINT32_MAX) *field = block.number<std::int64_t>();
    }
  }
}

}  // namespace

ZipArchive::ZipArchive(FilePtr file, const std::filesystem::path& scratch_folder)
    : file_(std::move(file)) {
  // A source of the user's may be secret, so it is written only where the user says.
  if (!scratch_folder.empty() || dynamic_cast<const File*>(file_.get()) != nullptr) {
    scratch_ = std::make_shared<ScratchFile>();
    scratch_->folder = scratch_folder;
  }
  const auto [offset, size] = locate_directory(*file_);
  if (size > kMostDirectoryBytes)
    fail<CheckpointError>(file_->name(), " claims a zip directory of over 64 MiB");
  read_directory(read_string(*file_, offset, size));
}

void ZipArchive::read_directory(std::string_view directory) {
  Cursor in(directory, file_->name());
  while (!in.rest().empty()) {
    if (in.take(8).substr(0, 4) != "PK\1\2")
      fail<CheckpointError>(file_->name(), " has a damaged zip directory");
    Entry entry;
    entry.encrypted = (in.number<std::uint16_t>() & 1U) != 0;
    entry.method = in.number<std::uint16_t>();
    in.take(4);
    entry.crc = in.number<std::uint32_t>();
    entry.packed_size = in.number<std::uint32_t>();
    entry.size = in.number<std::uint32_t>();
    const auto name_bytes = in.number<std::uint16_t>();
    const auto extra_bytes = in.number<std::uint16_t>();
    const auto comment_bytes = in.number<std::uint16_t>();
    in.take(8);
    entry.header = in.number<std::uint32_t>();
    const std::string name(in.take(name_bytes));
    widen({&entry.size, &entry.packed_size, &entry.header},
          Cursor(in.take(extra_bytes), file_->name()));
    in.take(comment_bytes);
    if (!entries_.emplace(name, entry).second)
      fail<CheckpointError>(file_->name(), " holds the record '", name, "' twice");
  }
}

std::optional<std::string> ZipArchive::find_by_basename(const std::string& basename) const {
  std::optional<std::string> best;
  for (const auto& [name, entry] : entries_) {
    if (!name.ends_with(basename) ||
        (name != basename && name[name.size() - basename.size() - 1] != '/'))
      continue;
    if (!best || std::pair(name.size(), name) < std::pair(best->size(), *best)) best = name;
  }
  return best;
}

std::vector<std::string> ZipArchive::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  std::ranges::sort(result, {}, [&](const std::string& name) { return entries_.at(name).header; });
  return result;
}

const ZipArchive::Entry& ZipArchive::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end())
    fail<CheckpointError>(file_->name(), " is damaged: it lacks the record '", name, "'");
  return found->second;
}

std::int64_t ZipArchive::data_offset(const std::string& name) const {
  constexpr std::int64_t kHeaderBytes = 30;
  // Deflate cannot do better than this.
  constexpr std::int64_t kBestRatio = 1032;
  const Entry& found = entry(name);
  if (found.encrypted || (found.method != kStored && found.method != kDeflated)) {
    fail<CheckpointError>(file_->name(),
                          " is encrypted, or compressed with another method than deflate");
  }
  const std::string header = read_string(*file_, found.header, kHeaderBytes);
  Cursor lengths(std::string_view(header).substr(26), file_->name());
  const std::int64_t name_bytes = lengths.number<std::uint16_t>();
  const std::int64_t offset =
      found.header + kHeaderBytes + name_bytes + lengths.number<std::uint16_t>();
  const bool fits =
      found.size >= 0 && found.packed_size >= 0 && found.packed_size <= file_->size() - offset;
  const bool agree = found.method == kStored ? found.size == found.packed_size
                                             : found.size / kBestRatio <= found.packed_size;
  if (!header.starts_with("PK\3\4") || !fits || !agree) {
    fail<CheckpointError>(file_->name(), " is damaged: the record '", name,
                          "' is not where its directory says");
  }
  return offset;
}

ZipArchive::Record ZipArchive::record(const std::string& name) {
  if (const Entry& known = entry(name); known.record) return *known.record;
  const std::int64_t offset = data_offset(name);
  Entry& found = entries_.at(name);
  if (found.method == kStored) return found.record.emplace(Record{file_, offset, found.size});
  const DeflatedRecord packed{file_, name, offset, found.packed_size, found.size, found.crc};
  return found.record.emplace(Record{unpacked_source(packed, scratch_), 0, found.size});
}

std::string ZipArchive::read(const std::string& name, std::int64_t most_bytes) const {
  const Entry& found = entry(name);
  if (found.size > most_bytes) {
    fail<CheckpointError>(file_->name(), " claims ", grouped(found.size), " bytes for '", name,
                          "'; the limit is ", grouped(most_bytes));
  }
  const std::int64_t offset = data_offset(name);
  if (found.method == kStored) return read_string(*file_, offset, found.size);
  return unpack_whole({file_, name, offset, found.packed_size, found.size, found.crc});
}

}  // namespace bigtorch::detail
