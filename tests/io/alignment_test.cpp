// Files whose data is not aligned as torch aligns. See Note [Alignment].

#include <fcntl.h>

#include <random>

#include "io/direct_read.h"
#include "support/direct_reads.h"
#include "support/models.h"

namespace bigtorch {
TEST(Alignment, ADirectReadFillsAnyAddressFromAnyOffset) {
  const TempFolder folder;
  std::mt19937 random(7);
  std::string bytes(1'000'003, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  const fs::path path = folder.write("bytes", bytes);
  const int fd = ::open(path.c_str(), O_RDONLY | O_DIRECT);
  if (fd < 0) GTEST_SKIP() << "this file system has no direct reads";
  const detail::HostMemory memory(std::ssize(bytes) + 3 * detail::kPage);
  const auto near_page = [&] {
    const std::array<std::int64_t, 5> choices{0, 1, 8, detail::kPage - 1,
                                              static_cast<std::int64_t>(random() % detail::kPage)};
    return choices.at(random() % choices.size());
  };
  for (int i = 0; i < 300; ++i) {
    const std::int64_t offset = near_page() + i % 3 * detail::kPage;
    const std::int64_t size =
        i % 10 == 0 ? std::ssize(bytes) - offset : detail::kDirectReadBytes + near_page();
    std::byte* guarded = memory.data() + detail::kPage + near_page() - 1;
    std::memset(guarded, '#', size + 2);
    ASSERT_TRUE(detail::read_direct(fd, offset, {guarded + 1, static_cast<std::size_t>(size)}));
    ASSERT_TRUE(std::string(reinterpret_cast<char*>(guarded), size + 2) ==
                "#" + bytes.substr(offset, size) + "#")
        << size << " bytes from " << offset << " to " << guarded + 1;
  }
  ::close(fd);
}

TEST(Alignment, AMisalignedFileGivesThePlainModulesBits) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    Saved<nn::Sequential> saved([=] {
      nn::Sequential model = mlp(520, 3);
      cast_floating(model, dtype);
      return model;
    });
    const fs::path path = misalign(saved.folder);
    const at::Tensor x = torch::randn({20, 520}).to(dtype);
    const auto products = [&](nn::Sequential model) {
      const at::Tensor w = model->parameters()[2];
      std::vector<at::Tensor> results{model->forward(x).flatten(), model->forward(x[0]),
                                      x[0].matmul(w), w.mv(x[0])};
      for (int row = 0; row < 20; ++row) results.push_back(w[row].dot(x[row]).view(1));
      return torch::cat(results);
    };
    for (const LoadOptions& options : {on_cpu(), on_disk()}) {
      drop_from_cache(path);
      const nn::Sequential model = saved.load(options);
      for (int pass = 0; pass < 3; ++pass)
        EXPECT_TRUE(identical(products(model), products(saved.reference))) << dtype;
    }
    drop_from_cache(path);
    for (const auto& [name, tensor] : load_state_dict(path)) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 64, 0) << name;
    }
  }
}

}  // namespace bigtorch
