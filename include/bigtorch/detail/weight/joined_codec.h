#pragma once

#include <ATen/ops/cat.h>

#include <algorithm>
#include <string>
#include <vector>

#include "bigtorch/detail/weight/stored_weight.h"

namespace bigtorch::detail {

/// Some consecutive rows of a packed weight, and where they lie in a weight that rules made of it.
struct RowRun {
  const StoredWeight* from;
  RowRange rows;
  std::int64_t first_target_row;
};

/// Rows of several packed weights one after another, such as a q in Q4_K and a v in Q6_K. Each run
/// keeps its own codec and its own parts.
class JoinedCodec final : public Codec {
 public:
  /// Appends the next run of rows, and the parts that it needs.
  void append(const RowRun& run, c10::SmallVectorImpl<Part>& parts) {
    const StoredWeight& from = *run.from;
    if (std::find(formats_.begin(), formats_.end(), from.codec->format()) == formats_.end()) {
      formats_.push_back(from.codec->format());
      format_ += text(format_.empty() ? "" : "+", from.codec->format());
    }
    segments_.push_back({from.codec, run.rows, run.first_target_row - run.rows.begin, parts.size(),
                         from.parts.size()});
    for (std::size_t i = 0; i < from.parts.size(); ++i) {
      parts.push_back({from.parts[i].rows(from.rows_needed(i, run.rows)), from.parts[i].dtype});
      segment_of_part_.push_back(segments_.size() - 1);
    }
  }

  [[nodiscard]] std::string_view format() const override { return format_; }

  [[nodiscard]] RowRange rows_needed(std::size_t part, RowRange rows) const override {
    const Segment& segment = segments_[segment_of_part_[part]];
    const RowRange own = segment.own_rows(rows);
    if (own.size() <= 0) return {};
    const std::size_t own_part = part - segment.first_part;
    const RowRange needed = segment.codec->rows_needed(own_part, own);
    const std::int64_t dropped = segment.codec->rows_needed(own_part, segment.rows).begin;
    return {needed.begin - dropped, needed.end - dropped};
  }

  void decode(const StoredRows& stored, const at::Tensor& out) const override {
    for (const Segment& segment : segments_) {
      const RowRange own = segment.own_rows(stored.rows);
      if (own.size() <= 0) continue;
      segment.codec->decode(
          segment.share_of(stored),
          out.narrow(0, own.begin + segment.shift - stored.rows.begin, own.size()));
    }
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& input,
                                    const StoredRows& stored) const override {
    std::vector<at::Tensor> columns;
    for (const Segment& segment : segments_) {
      if (segment.own_rows(stored.rows).size() <= 0) continue;
      columns.push_back(segment.codec->multiply(input, segment.share_of(stored)));
      if (!columns.back().defined()) return {};
    }
    return columns.size() == 1 ? columns[0] : columns.empty() ? at::Tensor() : at::cat(columns, 1);
  }

 private:
  struct Segment {
    std::shared_ptr<const Codec> codec;
    /// As its own codec numbers them. Adding `shift` gives their numbers in the joined weight.
    RowRange rows;
    std::int64_t shift;
    std::size_t first_part;
    std::size_t parts;

    /// Those of these joined rows that it holds, in its own numbers. The size may be negative.
    [[nodiscard]] RowRange own_rows(RowRange joined) const {
      return {std::max(joined.begin - shift, rows.begin), std::min(joined.end - shift, rows.end)};
    }

    [[nodiscard]] StoredRows share_of(const StoredRows& joined) const {
      const auto* first = joined.parts.begin() + first_part;
      return {own_rows(joined.rows), {first, first + parts}};
    }
  };

  std::vector<Segment> segments_;
  std::vector<std::size_t> segment_of_part_;
  std::vector<std::string_view> formats_;
  std::string format_;
};

}  // namespace bigtorch::detail
