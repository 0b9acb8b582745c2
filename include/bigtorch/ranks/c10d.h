#pragma once

// Ranks over one of LibTorch's own backends. The program includes and links that backend itself.

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "bigtorch/ranks/ranks.h"

namespace bigtorch {

/// The ranks of a backend such as ProcessGroupNCCL, which nothing else may use while a model runs.
/// `device` is where the backend wants its tensors: this rank's GPU for NCCL. Make one for each
/// backend. A rank that stops answering is an error after the backend's own timeout.
[[nodiscard]] inline Ranks c10d_ranks(const c10::intrusive_ptr<c10d::Backend>& backend,
                                      c10::Device device = c10::kCPU) {
  if (!backend) detail::fail("c10d_ranks needs a backend");
  return {backend->getRank(), backend->getSize(), [backend, device](const at::Tensor& bytes) {
            at::Tensor own = bytes.to(device);
            at::Tensor all = own.new_empty({own.numel() * backend->getSize()});
            if (!backend->_allgather_base(all, own)->wait()) detail::fail("the backend gave up");
            return all;
          }};
}

}  // namespace bigtorch
