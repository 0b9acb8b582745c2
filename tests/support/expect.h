#pragma once

#include <bigtorch/bigtorch.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

namespace bigtorch {

/// Whether `call` throws an `E` whose message holds each of `parts`.
template <class E = Error, class Call>
testing::AssertionResult throws(const Call& call, const std::vector<std::string>& parts) {
  try {
    call();
  } catch (const E& error) {
    for (const auto& part : parts) {
      if (std::string(error.what()).find(part) != std::string::npos) continue;
      return testing::AssertionFailure() << "no '" << part << "' in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

#define EXPECT_ERROR_OF(E, statement, ...) \
  EXPECT_TRUE(throws<E>([&] { (void)(statement); }, {__VA_ARGS__}))
#define EXPECT_ERROR(statement, ...) EXPECT_ERROR_OF(Error, statement, __VA_ARGS__)

/// The same dtype, shape and bits.
inline testing::AssertionResult identical(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& t) {
    return t.detach().clone(at::MemoryFormat::Contiguous).cpu().view(-1).view(at::kByte);
  };
  if (a.dtype() == b.dtype() && a.sizes() == b.sizes() && bytes(a).equal(bytes(b))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << a.dtype() << a.sizes() << " differs from " << b.dtype() << b.sizes();
}

inline testing::AssertionResult close(const at::Tensor& a, const at::Tensor& b,
                                      double tolerance = 1e-5) {
  if (a.sizes() == b.sizes() && a.cpu().allclose(b.cpu(), tolerance, tolerance))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "they differ by " << (a.cpu() - b.cpu()).abs().max().item<double>();
}

inline testing::AssertionResult identical(const StateDict& a, const StateDict& b) {
  if (a.size() != b.size())
    return testing::AssertionFailure() << a.size() << " tensors against " << b.size();
  for (const auto& [name, tensor] : a) {
    if (auto result = identical(tensor, b.at(name)); !result) return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

using Names = std::vector<std::string>;

template <class Map>
Names keys_of(const Map& map) {
  Names names;
  for (const auto& item : map) names.push_back(item.first);
  return names;
}

inline std::ostream& operator<<(std::ostream& out, const ByteSize& size) {
  return out << std::int64_t{size};
}

}  // namespace bigtorch
