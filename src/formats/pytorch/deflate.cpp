#include "formats/pytorch/deflate.h"

#include <zlib.h>

#include <deque>

#include "bigtorch/detail/core/system.h"

namespace bigtorch::detail {
namespace {

/// Unpacks a record front to back. A copy goes on from the same place.
class Inflater {
 public:
  explicit Inflater(const DeflatedRecord& record) : record_(record) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater& other) : record_(other.record_), crc_(other.crc_) {
    // zlib only reads the source, though it does not say const.
    if (inflateCopy(&stream_, const_cast<z_stream*>(&other.stream_)) != Z_OK)
      throw std::bad_alloc();
  }
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  [[nodiscard]] std::int64_t position() const {
    return static_cast<std::int64_t>(stream_.total_out);
  }

  /// Unpacks up to the position `end`, and gives `sink` each block. At the record's end, it checks
  /// the checksum.
  template <class Sink>
  void advance_to(std::int64_t end, const Sink& sink) {
    std::string block;
    while (position() < end) {
      block.resize(std::min(end - position(), kBlockBytes));
      fill(block);
      sink(std::as_bytes(std::span(block)));
    }
    if (end == record_.size && crc_ != record_.crc) refuse();
  }

 private:
  static constexpr std::int64_t kBlockBytes = 128 * kKiB;

  /// Keeps no input between calls, so that a copy is small.
  void fill(std::string& block) {
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = block.size();
    while (stream_.avail_out > 0) {
      const auto taken = static_cast<std::int64_t>(stream_.total_in);
      std::string input = read_string(*record_.file, record_.offset + taken,
                                      std::min(record_.packed_size - taken, kBlockBytes));
      stream_.next_in = reinterpret_cast<Bytef*>(input.data());
      stream_.avail_in = input.size();
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status != Z_OK && (status != Z_STREAM_END || position() != record_.size)) refuse();
    }
    crc_ = crc32(crc_, reinterpret_cast<const Bytef*>(block.data()), block.size());
  }

  [[noreturn]] void refuse() const {
    fail<CheckpointError>(record_.file->name(), " is damaged: the record '", record_.name,
                          "' does not unpack");
  }

  const DeflatedRecord& record_;
  z_stream stream_{};
  uLong crc_ = 0;
};

class UnpackedRecord final : public ByteSource {
 public:
  UnpackedRecord(DeflatedRecord record, std::shared_ptr<ScratchFile> scratch)
      : record_(std::move(record)), scratch_(std::move(scratch)) {}

  [[nodiscard]] std::int64_t size() const override { return record_.size; }
  [[nodiscard]] const std::string& name() const override { return record_.file->name(); }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    if (scratch_) {
      const std::int64_t start = unpack_into_scratch();
      return scratch_->file.value().read_back(start + offset, out);
    }
    Inflater inflater = inflater_before(offset);
    inflater.advance_to(offset, [](auto /*skipped*/) {});
    std::byte* next = out.data();
    inflater.advance_to(offset + std::ssize(out),
                        [&](auto block) { next = std::copy(block.begin(), block.end(), next); });
  }

 private:
  /// A saved state takes about 40 KB, which is a hundredth of this.
  static constexpr std::int64_t kBytesBetweenStates = 4 * kMiB;

  /// Returns where the record starts in the scratch file.
  std::int64_t unpack_into_scratch() const {
    const std::lock_guard lock(scratch_->mutex);
    if (start_) return *start_;
    auto& file = scratch_->file;
    if (!file)
      file = OutputFile::anonymous(scratch_->folder.empty() ? std::filesystem::temp_directory_path()
                                                            : scratch_->folder);
    const std::int64_t start = file->size();
    Inflater(record_).advance_to(record_.size, [&](auto block) { file->append(block); });
    return start_.emplace(start);
  }

  /// Deflate cannot seek. So the first read passes over the whole record, which checks it, and
  /// saves the state at intervals for later reads to start from.
  Inflater inflater_before(std::int64_t offset) const {
    const std::lock_guard lock(mutex_);
    if (!states_) {
      std::deque<Inflater> states;
      for (Inflater inflater(record_); inflater.position() < record_.size;) {
        if (inflater.position() > 0) states.push_back(inflater);
        inflater.advance_to(std::min(inflater.position() + kBytesBetweenStates, record_.size),
                            [](auto /*skipped*/) {});
      }
      states_.emplace(std::move(states));
    }
    const std::size_t passed = std::min<std::size_t>(offset / kBytesBetweenStates, states_->size());
    return passed == 0 ? Inflater(record_) : (*states_)[passed - 1];
  }

  DeflatedRecord record_;
  std::shared_ptr<ScratchFile> scratch_;
  mutable std::optional<std::int64_t> start_;
  mutable std::mutex mutex_;
  mutable std::optional<std::deque<Inflater>> states_;
};

}  // namespace

std::string unpack_whole(const DeflatedRecord& record) {
  std::string bytes;
  bytes.reserve(record.size);
  Inflater(record).advance_to(record.size, [&](auto block) {
    bytes.append(reinterpret_cast<const char*>(block.data()), block.size());
  });
  return bytes;
}

FilePtr unpacked_source(DeflatedRecord record, std::shared_ptr<ScratchFile> scratch) {
  return std::make_shared<UnpackedRecord>(std::move(record), std::move(scratch));
}

}  // namespace bigtorch::detail
