#pragma once

#include <ATen/core/Tensor.h>
#include <mpi.h>

#include <array>
#include <atomic>
#include <chrono>
#include <limits>
#include <optional>
#include <thread>

#include "bigtorch/ranks/ranks.h"

namespace bigtorch::detail {

/// A copy of one of the program's communicators, which lives until MPI_Finalize.
class MpiLink {
 public:
  using Seconds = std::chrono::duration<double>;

  [[nodiscard]] static Ranks of(MPI_Comm communicator, Seconds timeout) {
    int began = 0;
    int ended = 0;
    MPI_Initialized(&began);
    MPI_Finalized(&ended);
    if (began == 0 || ended != 0) fail("mpi_ranks must come between MPI_Init and MPI_Finalize");
    if (communicator == MPI_COMM_NULL) fail("mpi_ranks was given MPI_COMM_NULL");
    static const int link_key = new_key(MPI_COMM_NULL_DELETE_FN);
    MpiLink* link = nullptr;
    int is_known = 0;
    check(MPI_Comm_get_attr(communicator, link_key, &link, &is_known));
    if (is_known == 0) {
      link = new MpiLink;
      // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
      check(MPI_Comm_set_attr(MPI_COMM_SELF, new_key(at_finalize), link));
    }
    link->timeout_ = timeout;
    if (is_known == 0) link->open(communicator, link_key);
    return *link->ranks_;  // NOLINT(bugprone-unchecked-optional-access): open() has set it.
  }

 private:
  static void check(int status) {
    if (status == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> message{};
    int length = 0;
    MPI_Error_string(status, message.data(), &length);
    fail<RanksError>("MPI failed: ", message.data());
  }

  [[nodiscard]] static int new_key(MPI_Comm_delete_attr_function* on_delete) {
    int key = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr));
    return key;
  }

  static int at_finalize(MPI_Comm /*self*/, int /*key*/, void* value, void* /*extra*/) {
    const std::unique_ptr<MpiLink> link(static_cast<MpiLink*>(value));
    // A collective cannot be cancelled, so MPI_Finalize would wait for it.
    if (link->request_ != MPI_REQUEST_NULL) return MPI_Abort(MPI_COMM_WORLD, 1);
    // The others may have work of their own left, of any length.
    link->timeout_ = Seconds::max();
    if (link->ranks_) link->ranks_->close();
    return link->copy_ == MPI_COMM_NULL ? MPI_SUCCESS : MPI_Comm_free(&link->copy_);
  }

  void open(MPI_Comm communicator, int link_key) {
    check(MPI_Comm_idup(communicator, &copy_, &request_));
    wait();
    int rank = 0;
    check(MPI_Comm_rank(copy_, &rank));
    check(MPI_Comm_size(copy_, &size_));
    ranks_.emplace(rank, size_, [this](const at::Tensor& bytes) { return all_gather(bytes); });
    check(MPI_Comm_set_attr(communicator, link_key, this));
  }

  [[nodiscard]] at::Tensor all_gather(const at::Tensor& bytes) {
    int level = 0;
    int is_main = 0;
    check(MPI_Query_thread(&level));
    check(MPI_Is_thread_main(&is_main));
    if (level < MPI_THREAD_SERIALIZED && is_main == 0)
      fail("only its first thread may call MPI, unless MPI_Init_thread gets MPI_THREAD_SERIALIZED");
    if (request_ != MPI_REQUEST_NULL) fail("an earlier call to MPI has not ended");
    const std::int64_t words = bytes.numel() / 8;
    if (words > std::numeric_limits<int>::max())
      fail("MPI cannot send ", grouped(bytes.numel()), " bytes at once. Use a smaller batch");
    own_ = bytes.cpu();
    all_ = own_.new_empty({own_.numel() * size_});
    check(MPI_Iallgather(own_.const_data_ptr(), static_cast<int>(words), MPI_UINT64_T,
                         all_.data_ptr(), static_cast<int>(words), MPI_UINT64_T, copy_, &request_));
    wait();
    own_.reset();
    return std::move(all_);
  }

  /// MPI_Wait has no time limit, and it spins on a core that reader threads or other ranks need.
  void wait() {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    for (int is_done = 0; check(MPI_Test(&request_, &is_done, MPI_STATUS_IGNORE)), is_done == 0;) {
      const Seconds waited = std::chrono::steady_clock::now() - start;
      if (waited > timeout_.load())
        fail<RanksError>("another rank has not answered for ", timeout_.load().count(), " s");
      waited < 1s ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
  }

  MPI_Comm copy_ = MPI_COMM_NULL;
  int size_ = 0;
  std::atomic<Seconds> timeout_{};
  std::optional<Ranks> ranks_;
  /// The call in progress and its buffers, which outlive a timeout.
  MPI_Request request_ = MPI_REQUEST_NULL;
  at::Tensor own_;
  at::Tensor all_;
};

}  // namespace bigtorch::detail
