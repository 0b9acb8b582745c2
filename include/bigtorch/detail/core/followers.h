#pragma once

// Note [Followers]
// A load gives a parameter other memory, but a member such as `q = qkv.narrow(0, 0, n)` is a tensor
// of its own on the old memory, and no registry lists it. It must show the new values, as it does
// in Python. Each parameter or buffer therefore has a record of its *followers*, of two kinds:
//
// - A *view* is a tensor that an init guard saw the constructor make. It is made a view of the new
//   data, so it follows to any device and dtype, and is streamed if its parameter is.
// - *Old memory* is a storage that the parameter has left, and that tensors unknown to us still
// use.
//   New values are copied into it. If it has the right dtype and device, the parameter goes back to
//   it, so that later writes show in both.
//
// A follower that cannot be given the new values loses its data, so that using it throws. Two kinds
// of sharing are the library's own doing, and do not follow: state_dict's tensors and flat buffers.

#include <string>
#include <vector>

#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch::detail {

/// Records `view` as a follower of the one of `bases` that contains it. They share a storage.
void add_view(at::TensorList bases, const at::Tensor& view);

/// Records that `tensor` has left the memory that `old` shows.
void add_old_memory(const at::Tensor& tensor, const at::Tensor& old);

/// The followers of a tensor that are still in use.
struct Aliases {
  std::vector<at::Tensor> views;
  /// Each shows the whole tensor, in memory that it has left.
  std::vector<at::Tensor> old_memory;
};

[[nodiscard]] Aliases aliases_of(const at::Tensor& tensor);

/// Gives the followers of one tensor to another, which takes its place in a module.
BIGTORCH_API void pass_followers(const at::Tensor& from, const at::Tensor& to);

/// Makes the tensor's views show the data that it has now.
void update_views(const at::Tensor& tensor, const std::string& name);

/// Brings the memory that the tensor has left up to date. Returns a part of it to which the tensor
/// could go back, or an undefined tensor.
[[nodiscard]] at::Tensor update_old_memory(const at::Tensor& tensor, const std::string& name,
                                           bool has_new_values);

/// From now on, using a tensor of this storage throws an error that names the tensor it viewed.
void leave_without_data(const c10::Storage& storage, const std::string& name);

/// Returns a handle on the tensor's memory that keeps the present values if a load replaces them.
[[nodiscard]] BIGTORCH_API at::Tensor snapshot_of(const at::Tensor& tensor);

/// Records that the tensor has been put in a flat buffer. Several models may share one, so a load
/// never writes to it.
BIGTORCH_API void note_flat_buffer(const at::Tensor& tensor);

/// Throws if the tensor lies in a flat buffer and has views that could not follow it out of there.
void require_views_can_follow(const at::Tensor& tensor, const std::string& name);

}  // namespace bigtorch::detail
