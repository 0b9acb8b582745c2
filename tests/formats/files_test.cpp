#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "support/direct_reads.h"
#include "support/models.h"
#include "support/process.h"

namespace bigtorch {
namespace {

/// An open checkpoint of one tensor, whose file is then tampered with.
struct OpenFile {
  OpenFile() : path(folder.save({{"w", values}}) / "model.safetensors"), checkpoint(path) {}

  [[nodiscard]] bool reads_right() const { return checkpoint.at("w").read().equal(values); }

  /// Changes a few bytes, far from the start and the end, and puts the time back.
  void edit() const {
    const auto time = fs::last_write_time(path);
    std::fstream(path, std::ios::in | std::ios::out).seekp(5000) << "new";
    fs::last_write_time(path, time);
  }

  TempFolder folder;
  at::Tensor values = torch::randn({100'000});
  fs::path path;
  Checkpoint checkpoint;
};

/// What changes a file's status and not its content.
std::vector<std::function<void(const fs::path&)>> harmless_changes() {
  const auto beside = [](const fs::path& file) { return file.parent_path() / "other"; };
  return {[=](const fs::path& file) { fs::rename(file, beside(file)); },
          [=](const fs::path& file) {
            fs::rename(file, beside(file));
            fs::rename(beside(file), file);
          },
          [](const fs::path& file) { fs::remove(file); },
          [=](const fs::path& file) { fs::create_hard_link(file, beside(file)); },
          [=](const fs::path& file) {
            fs::create_hard_link(file, beside(file));
            fs::remove(file);
            fs::remove(beside(file));
          },
          [](const fs::path& file) { fs::permissions(file, fs::perms::owner_read); },
          [](const fs::path& file) { fs::permissions(file, fs::status(file).permissions()); },
          [=](const fs::path& file) {
            std::ofstream(beside(file)) << "other weights";
            fs::rename(beside(file), file);
          }};
}

class DescriptorLimit {
 public:
  explicit DescriptorLimit(std::int64_t spare) {
    getrlimit(RLIMIT_NOFILE, &old_);
    const rlimit low{static_cast<rlim_t>(open_descriptors() + spare), old_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &low);
  }
  ~DescriptorLimit() { setrlimit(RLIMIT_NOFILE, &old_); }
  DescriptorLimit(const DescriptorLimit&) = delete;
  DescriptorLimit& operator=(const DescriptorLimit&) = delete;

 private:
  rlimit old_{};
};

}  // namespace

TEST(Files, RenamingDeletingLinkingAndChmodAreHarmless) {
  for (const auto& change : harmless_changes()) {
    const OpenFile file;
    change(file.path);
    EXPECT_TRUE(file.reads_right());
    EXPECT_TRUE(file.reads_right());
  }
}

TEST(Files, AnEditWithItsTimeRestoredIsSeenEvenBesideAHarmlessChange) {
  auto changes = harmless_changes();
  changes.emplace_back([](const fs::path& /*file*/) {});
  for (const auto& change : changes) {
    const OpenFile file;
    ASSERT_TRUE(file.reads_right());
    file.edit();
    change(file.path);
    EXPECT_ERROR(file.reads_right(), "model.safetensors was changed while in use");
    EXPECT_ERROR(file.reads_right(), "model.safetensors was changed while in use");
  }
}

TEST(Files, OtherWeightsAreSeenWhereNoWriteIsReported) {
  const OpenFile file;
  const auto time = fs::last_write_time(file.path);
  const std::size_t size = fs::file_size(file.path);
  const int fd = open(file.path.c_str(), O_RDWR | O_CLOEXEC);
  auto* bytes = static_cast<char*>(mmap(nullptr, size, PROT_WRITE, MAP_SHARED, fd, 0));
  std::fill(bytes + 1000, bytes + size, 0);
  munmap(bytes, size);
  // Setting both times at once is reported as a change of attributes only.
  const auto since_epoch = std::chrono::file_clock::to_sys(time).time_since_epoch();
  const std::int64_t ns = std::chrono::nanoseconds(since_epoch).count();
  const timespec old{ns / 1'000'000'000, ns % 1'000'000'000};
  const std::array<timespec, 2> times{old, old};
  futimens(fd, times.data());
  ::close(fd);
  ASSERT_EQ(fs::last_write_time(file.path), time);
  EXPECT_ERROR(file.reads_right(), "changed while in use");
}

// The hub cache makes its files read-only.
TEST(Files, AWarmFileOfTheUsersOwnIsNotReadFromTheDiskAgain) {
  const TempFolder folder;
  const fs::path path = folder.save({{"w", torch::ones({1 << 21})}}) / "model.safetensors";
  fs::permissions(path, fs::perms::owner_read);
  // The superuser may write to any file, so the test becomes another user.
  const uid_t user = ::geteuid();
  const uid_t owner = user == 0 ? 65534 : user;
  if (::chown(folder.path.c_str(), owner, -1) != 0 || ::chown(path.c_str(), owner, -1) != 0 ||
      ::seteuid(owner) != 0)
    GTEST_SKIP() << "there is no other user to become";
  const auto restore = c10::make_scope_exit([&] { EXPECT_EQ(::seteuid(user), 0); });
  const auto blocks_read = [&] {
    rusage before{};
    rusage after{};
    ::getrusage(RUSAGE_SELF, &before);
    (void)load_state_dict(path);
    ::getrusage(RUSAGE_SELF, &after);
    return after.ru_inblock - before.ru_inblock;
  };
  drop_from_cache(path);
  const auto cold = blocks_read();
  (void)read_bytes(path);
  EXPECT_LE(blocks_read(), cold / 8);
}

TEST(Files, EachReaderOfAFileIsJudgedFromWhenItOpenedIt) {
  const OpenFile file;
  (void)Checkpoint(file.path);
  fs::permissions(file.path, fs::perms::owner_all);
  EXPECT_TRUE(file.reads_right());
  file.edit();
  const Checkpoint later(file.path);
  fs::permissions(file.path, fs::perms::owner_read);
  EXPECT_FALSE(later.at("w").read().equal(file.values));
  EXPECT_ERROR(file.reads_right(), "changed while in use");
}

TEST(Files, EachShardHoldsOneDescriptor) {
  SavedMlp saved(256, 24);
  save_model(saved.reference, saved.folder, {.max_shard_size = "300kB"});
  ASSERT_TRUE(saved.is_exact(saved.load(within("2MB"))));
  const DescriptorLimit limit(44);
  const std::int64_t before = open_descriptors();
  const Checkpoint checkpoint(saved.folder);
  EXPECT_EQ(checkpoint.shards().size(), 24U);
  EXPECT_LE(open_descriptors() - before, 24);
}

TEST(Files, MoreShardsThanDescriptorsStillStream) {
  SavedMlp saved(256, 60);
  save_model(saved.reference, saved.folder, {.max_shard_size = "300kB"});
  for (const int spare : {6, 30}) {
    const DescriptorLimit limit(spare);
    EXPECT_TRUE(saved.is_exact(saved.load(within("2MB")))) << spare;
  }
}

}  // namespace bigtorch
