// Field offsets follow PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.

#include "formats/zip.h"

#include <zlib.h>

#include <functional>
#include <mutex>

#include "bigtorch/detail/core/system.h"
#include "formats/cursor.h"

namespace bigtorch::detail {

/// A deflated record.
struct Packed {
  FilePtr file;
  std::string name;
  std::int64_t offset;
  std::int64_t packed_size;
  std::int64_t size;
  std::uint32_t crc;
};

namespace {

constexpr std::int64_t kMostDirectoryBytes = 64 * kMiB;
constexpr std::uint16_t kStored = 0;
constexpr std::uint16_t kDeflated = 8;

void inflate_record(const Packed& packed, const std::function<void(std::string_view)>& sink) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> end(&stream, &inflateEnd);
  std::string input;
  std::string output(std::min(packed.size + 1, 256 * kKiB), '\0');
  std::int64_t taken = 0;
  uLong crc = 0;
  int status = Z_OK;
  while (status == Z_OK && std::cmp_less_equal(stream.total_out, packed.size)) {
    if (stream.avail_in == 0) {
      input = packed.file->read_string(packed.offset + taken,
                                       std::min(packed.packed_size - taken, 256 * kKiB));
      taken += std::ssize(input);
      stream.next_in = reinterpret_cast<Bytef*>(input.data());
      stream.avail_in = input.size();
    }
    stream.next_out = reinterpret_cast<Bytef*>(output.data());
    stream.avail_out = output.size();
    status = inflate(&stream, Z_NO_FLUSH);
    const std::size_t made = output.size() - stream.avail_out;
    crc = crc32(crc, reinterpret_cast<const Bytef*>(output.data()), made);
    sink({output.data(), made});
  }
  if (status != Z_STREAM_END || std::cmp_not_equal(stream.total_out, packed.size) ||
      crc != packed.crc) {
    fail<CheckpointError>(packed.file->name(), " is damaged: the record '", packed.name,
                          "' does not unpack");
  }
}

/// The offset and size of the central directory.
std::pair<std::int64_t, std::int64_t> locate_directory(const File& file) {
  constexpr std::size_t kEndBytes = 22;
  constexpr std::size_t kLocatorBytes = 20;
  const std::int64_t length =
      std::min<std::int64_t>(file.size(), kLocatorBytes + kEndBytes + UINT16_MAX);
  const std::string tail = file.read_string(file.size() - length, length);
  const auto end =
      tail.size() < kEndBytes ? std::string::npos : tail.rfind("PK\5\6", tail.size() - kEndBytes);
  if (end == std::string::npos) {
    fail<CheckpointError>(
        file.name(), " is truncated: it is a zip file without its directory. Download it again.");
  }
  if (end >= kLocatorBytes && tail.compare(end - kLocatorBytes, 4, "PK\6\7") == 0) {
    Cursor locator(std::string_view(tail).substr(end - kLocatorBytes + 8), file.name());
    const std::string record = file.read_string(locator.number<std::int64_t>(), 56);
    Cursor fields(std::string_view(record).substr(40), file.name());
    const auto size = fields.number<std::int64_t>();
    return {fields.number<std::int64_t>(), size};
  }
  Cursor fields(std::string_view(tail).substr(end + 12), file.name());
  const auto size = fields.number<std::uint32_t>();
  return {fields.number<std::uint32_t>(), size};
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

struct ZipArchive::Scratch {
  std::filesystem::path folder;
  std::mutex mutex;
  std::optional<OutputFile> file;
};

class ZipArchive::Unpacked final : public ByteSource {
 public:
  Unpacked(Packed packed, std::shared_ptr<Scratch> scratch)
      : packed_(std::move(packed)), scratch_(std::move(scratch)) {}

  [[nodiscard]] std::int64_t size() const override { return packed_.size; }
  [[nodiscard]] const std::string& name() const override { return packed_.file->name(); }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    const std::int64_t start = unpack();
    scratch_->file->read_back(start + offset, out);
  }

 private:
  std::int64_t unpack() const {
    const std::lock_guard lock(scratch_->mutex);
    if (start_) return *start_;
    auto& file = scratch_->file;
    if (!file)
      file = OutputFile::anonymous(scratch_->folder.empty() ? std::filesystem::temp_directory_path()
                                                            : scratch_->folder);
    const std::int64_t start = file->size();
    inflate_record(packed_,
                   [&](std::string_view bytes) { file->append(std::as_bytes(std::span(bytes))); });
    return start_.emplace(start);
  }

  Packed packed_;
  std::shared_ptr<Scratch> scratch_;
  mutable std::optional<std::int64_t> start_;
};

ZipArchive::ZipArchive(FilePtr file, std::filesystem::path scratch_folder)
    : file_(std::move(file)), scratch_(std::make_shared<Scratch>()) {
  scratch_->folder = std::move(scratch_folder);
  const auto [offset, size] = locate_directory(*file_);
  if (size > kMostDirectoryBytes)
    fail<CheckpointError>(file_->name(), " claims a zip directory of over 64 MiB");
  read_directory(file_->read_string(offset, size));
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
  const std::string header = file_->read_string(found.header, kHeaderBytes);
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
  const Packed packed{file_, name, offset, found.packed_size, found.size, found.crc};
  return found.record.emplace(Record{std::make_shared<Unpacked>(packed, scratch_), 0, found.size});
}

std::string ZipArchive::read(const std::string& name, std::int64_t most_bytes) const {
  const Entry& found = entry(name);
  if (found.size > most_bytes) {
    fail<CheckpointError>(file_->name(), " claims ", grouped(found.size), " bytes for '", name,
                          "'; the limit is ", grouped(most_bytes));
  }
  const std::int64_t offset = data_offset(name);
  if (found.method == kStored) return file_->read_string(offset, found.size);
  std::string bytes;
  bytes.reserve(found.size);
  inflate_record({file_, name, offset, found.packed_size, found.size, found.crc},
                 [&](std::string_view part) { bytes += part; });
  return bytes;
}

}  // namespace bigtorch::detail
