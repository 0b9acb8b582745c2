#include "support/models.h"

namespace bigtorch {

TEST(MemoryUtilities, TheBatchShrinksOnlyForALackOfMemory) {
  std::vector<std::int64_t> tried;
  const auto run = [&](std::int64_t size) {
    tried.push_back(size);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= 100, "too large");
    return size * 2;
  };
  // These are the sizes that accelerate tries.
  EXPECT_EQ(find_executable_batch_size(run), 184);
  EXPECT_EQ(tried, (std::vector<std::int64_t>{128, 115, 103, 92}));
  EXPECT_EQ(find_executable_batch_size(run, 512, [](std::int64_t size) { return size / 2; }), 128);
  EXPECT_ERROR(find_executable_batch_size(run, 512, [](std::int64_t size) { return size; }),
               "not reduced");
  EXPECT_ERROR_OF(BudgetError,
                  find_executable_batch_size([](std::int64_t) { throw std::bad_alloc(); }, 3),
                  "no batch size");
  EXPECT_ERROR(find_executable_batch_size([](std::int64_t) { throw Error("another fault"); }),
               "another fault");
}

TEST(MemoryUtilities, ReleasingDropsEachKindOfHandle) {
  at::Tensor tensor = torch::ones({2});
  nn::Linear layer(2, 2);
  StateDict tensors{{"a", tensor}};
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> data(
      tensor.getIntrusivePtr());
  const std::weak_ptr<nn::Module> module = layer.ptr();
  release_memory(tensor, layer, tensors);
  EXPECT_TRUE(data.expired());
  EXPECT_TRUE(module.expired());
  EXPECT_TRUE(layer.is_empty());
}

TEST(MemoryUtilities, SizesReadAsInAccelerate) {
  const std::map<std::int64_t, std::string> sizes{{1023, "1023 bytes"},
                                                  {1024, "1.0 KB"},
                                                  {1536, "1.5 KB"},
                                                  {1'234'567'890, "1.15 GB"},
                                                  {std::int64_t{1} << 60, "1024.0 PB"}};
  for (const auto& [bytes, text] : sizes) EXPECT_EQ(convert_bytes(bytes), text);
}

TEST(MemoryUtilities, AStorageIdTellsViewsFromCopies) {
  const at::Tensor tensor = torch::ones({4});
  EXPECT_TRUE(id_tensor_storage(tensor) == id_tensor_storage(tensor[1]));
  EXPECT_TRUE(id_tensor_storage(tensor) != id_tensor_storage(tensor.clone()));
  const ModelForTest empty = empty_model_for_test();
  EXPECT_TRUE(id_tensor_storage(empty->batchnorm->weight) !=
              id_tensor_storage(empty->batchnorm->bias));
}

}  // namespace bigtorch
