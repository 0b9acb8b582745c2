#include "ranks/channel.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bigtorch/detail/core/system.h"
#include "bigtorch/detail/core/torch_internals.h"

namespace bigtorch {
namespace detail {
namespace {

/// Every message is a multiple of this, so that each rank's part is aligned for any dtype.
constexpr std::int64_t kMessageUnit = 16;
/// A larger payload takes far longer to send than a second message does.
constexpr std::int64_t kMostRoom = 256 * kKiB;
constexpr std::int64_t kExplanationBytes = 2 * kKiB;

at::Tensor as_message_bytes(const at::Tensor& tensor) { return tensor.reshape(-1).view(at::kByte); }

at::Tensor borrowed_bytes(const void* data, std::size_t count) {
  return at::from_blob(const_cast<void*>(data), {static_cast<std::int64_t>(count)}, at::kByte);
}

/// The ranks' tensors of the same dtype and shape as `own`, from the start of each row of `bytes`.
at::Tensor stacked_like(const at::Tensor& own, const at::Tensor& bytes) {
  std::vector<std::int64_t> sizes = own.sizes().vec();
  sizes.insert(sizes.begin(), bytes.size(0));
  return bytes.narrow(1, 0, static_cast<std::int64_t>(own.nbytes()))
      .view(own.scalar_type())
      .view(sizes);
}

/// How far the values of two ranks may be apart, since their CPUs, GPUs or numbers of threads may
/// round the ops between two products differently.
double rounding_allowed(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return 0x1p-6;
  if (dtype == at::kHalf) return 0x1p-9;
  if (dtype == at::kFloat) return 3e-5;
  return dtype == at::kDouble ? 1e-12 : 0;
}

/// Compares each row by the root mean square of its differences. Each is relative to its own value
/// plus the row's median, so that neither values near zero nor one huge value decide alone.
bool differ_by_rounding_at_most(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor a = first.to(at::kDouble);
  const at::Tensor b = second.to(at::kDouble);
  const at::Tensor size = a.abs().maximum(b.abs()).nan_to_num(0, 0, 0);
  const at::Tensor median = std::get<0>(size.masked_fill(size.eq(0), NAN).nanmedian(-1, true));
  // A NaN or an infinity that both have is no difference, and any other fails the comparison.
  const at::Tensor same = a.eq(b).logical_or(a.isnan().logical_and(b.isnan()));
  const at::Tensor relative = a.sub(b).div(size.add(median)).masked_fill(same, 0);
  const double allowed = rounding_allowed(first.scalar_type());
  return relative.square().mean(-1).le(allowed * allowed).all().item<bool>();
}

}  // namespace

Channel::Channel(int rank, int size, Ranks::AllGather all_gather)
    : rank_(rank), size_(size), all_gather_(std::move(all_gather)) {
  if (rank < 0 || rank >= size) fail("there is no rank ", rank, " among ", size, " ranks");
  if (!all_gather_) fail("Ranks needs a function for the all-gather");
}

/// Returns [ranks, bytes], with padding at the end of each row.
at::Tensor Channel::gather(const at::Tensor& bytes) {
  const std::int64_t count = round_up(bytes.numel(), kMessageUnit);
  at::Tensor message = bytes;
  if (count != bytes.numel())
    (message = bytes.new_zeros({count})).narrow(0, 0, bytes.numel()).copy_(bytes);
  try {
    const at::Tensor all = all_gather_(message);
    if (!all.defined() || all.scalar_type() != at::kByte || all.numel() != size_ * count)
      fail("the all-gather did not return the ", size_ * count, " bytes of all ranks");
    return all.contiguous().view({size_, count});
  } catch (const std::exception& error) {
    // Nobody knows which ranks got this message.
    refusal_ = text("rank ", rank_, " cannot reach the others: ", error.what());
    fail<RanksError>(*refusal_);
  }
}

Channel::Received Channel::begin(const Header& header, const at::Tensor& payload) {
  constexpr std::int64_t kHeaderBytes = sizeof(Header);
  const std::int64_t room = room_after_[last_topic_];
  const bool fits = payload.defined() && payload.numel() <= room;
  const at::Tensor message =
      at::zeros({kHeaderBytes + room}, fits ? payload.options() : at::TensorOptions(at::kByte));
  message.narrow(0, 0, kHeaderBytes).copy_(borrowed_bytes(&header, kHeaderBytes));
  if (fits) message.narrow(0, kHeaderBytes, payload.numel()).copy_(payload);
  const at::Tensor all = gather(message);
  Received received{std::vector<Header>(size_), all.narrow(1, kHeaderBytes, room)};
  borrowed_bytes(received.headers.data(), size_ * kHeaderBytes)
      .view({size_, kHeaderBytes})
      .copy_(all.narrow(1, 0, kHeaderBytes));
  return received;
}

/// All ranks call this if their headers are not those of one call. `own` is this rank's account.
std::string Channel::explain(const std::vector<Header>& headers, std::string own) {
  own.resize(kExplanationBytes - 1);
  own.push_back('\0');
  const at::Tensor all = gather(borrowed_bytes(own.data(), own.size())).cpu();
  const auto account = [&](std::vector<Header>::const_iterator header) {
    const std::int64_t rank = header - headers.begin();
    const auto* words = static_cast<const char*>(all[rank].const_data_ptr());
    return text("rank ", rank, " ", std::string_view(words, strnlen(words, kExplanationBytes)));
  };
  const auto ended = std::ranges::find(headers, Kind::kEnd, &Header::kind);
  const auto failed = std::ranges::find(headers, Kind::kFailure, &Header::kind);
  if (ended != headers.end()) {
    has_ended_ = true;
    refusal_ = account(ended);
  }
  if (failed != headers.end() || has_ended_) return account(std::min(failed, ended));
  const auto other = std::ranges::find_if(headers, [&](const Header& header) {
    return header.signature != headers[0].signature ||
           header.payload_bytes != headers[0].payload_bytes;
  });
  return text("the ranks disagree: ", account(headers.begin()), ", while ", account(other),
              ". All ranks must make the same calls in the same order, one at a time");
}

void Channel::compare_inputs(const JointCall& call, const at::Tensor& input) {
  const at::Tensor inputs = stacked_like(input, gather(as_message_bytes(input)).cpu());
  for (int rank = 1; rank < size_; ++rank) {
    if (differ_by_rounding_at_most(inputs[0], inputs[rank])) continue;
    fail<RanksError>("the ranks disagree: each ", call.describe(), ", but rank ", rank,
                     " has other values in it than rank 0. All ranks need the same inputs, "
                     "seeds and adapters, and must run one pass at a time");
  }
}

at::Tensor Channel::exchange(const JointCall& call) {
  const Unintercepted plain;
  Header header{.signature = Digest().mix(call.topic).mix(call.signature).value()};
  at::Tensor input;
  if (call.input.defined()) {
    input = call.input.resolve_conj().resolve_neg().cpu().contiguous();
    const std::string_view bytes(static_cast<const char*>(input.const_data_ptr()), input.nbytes());
    header.input_hash = Digest().add(bytes).value();
  }
  const at::Tensor payload = call.payload.defined() ? as_message_bytes(call.payload) : at::Tensor();
  const std::int64_t bytes = payload.defined() ? payload.numel() : 0;
  header.payload_bytes = bytes;

  const std::lock_guard lock(mutex_);
  if (refusal_) fail<RanksError>(*refusal_);
  const Received received = begin(header, payload);
  const bool is_one_call = std::ranges::all_of(received.headers, [&](const Header& other) {
    return other.kind == Kind::kCall && other.signature == header.signature &&
           other.payload_bytes == header.payload_bytes;
  });
  if (!is_one_call) fail<RanksError>(explain(received.headers, call.describe()));
  room_after_[std::exchange(last_topic_, call.topic)] =
      bytes <= kMostRoom ? round_up(bytes, kMessageUnit) : 0;
  if (std::ranges::count(received.headers, header.input_hash, &Header::input_hash) != size_)
    compare_inputs(call, input);
  if (bytes == 0) return {};
  const at::Tensor all = bytes <= received.room.size(1) ? received.room : gather(payload);
  return stacked_like(call.payload, all.to(payload.device()));
}

void Channel::announce(Kind kind, const std::string& cause) noexcept {
  const Unintercepted plain;
  const std::lock_guard lock(mutex_);
  if (has_ended_ || (refusal_ && kind != Kind::kEnd)) return;
  const std::string account = text(kind == Kind::kEnd ? "has ended" : "failed",
                                   cause.empty() ? ", and makes no more calls" : ": ", cause);
  try {
    (void)explain(begin({.kind = kind}, {}).headers, account);
  } catch (const std::exception&) {
    // The caller has an error of its own or is leaving, and the engine will tell the others.
    has_ended_ = has_ended_ || kind == Kind::kEnd;
  }
}

void Channel::report_failure(const std::string& cause) noexcept { announce(Kind::kFailure, cause); }

void Channel::close(const std::string& cause) noexcept { announce(Kind::kEnd, cause); }

std::uint64_t Channel::count_load() {
  const std::lock_guard lock(mutex_);
  return ++loads_;
}

}  // namespace detail

Ranks::Ranks(int rank, int size, AllGather all_gather)
    : channel_(std::make_shared<detail::Channel>(rank, size, std::move(all_gather))) {}

int Ranks::rank() const { return channel_->rank(); }

int Ranks::size() const { return channel_->size(); }

std::vector<std::int64_t> Ranks::all_gather(std::int64_t value) const {
  const detail::Unintercepted plain;
  const at::Tensor all = channel_
                             ->exchange({.topic = detail::Digest().add("all_gather").value(),
                                         .describe = [] { return "calls Ranks::all_gather"; },
                                         .payload = at::tensor({value}, at::kLong)})
                             .contiguous();
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

void Ranks::close(const std::string& cause) const { channel_->close(cause); }

}  // namespace bigtorch
