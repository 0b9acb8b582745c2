// Puts the values of quantised weights in the place of their codes and scales.

#include "bigtorch/detail/weight/composite_of.h"
#include "formats/composite/composite.h"
#include "formats/composite/schemes.h"

namespace bigtorch::detail {
namespace {

bool is_unscaled_fp8_matrix(const LazyTensor& tensor) {
  return c10::isFloat8Type(tensor.scalar_type()) && tensor.scalar_type() != at::kFloat8_e8m0fnu &&
         tensor.dim() >= 2 && tensor.nbytes() > 0 && !tensor.pieces()[0].part.weight;
}

/// Throws unless the scheme has taken every tensor that may bear on the values.
void require_all_taken(const SchemeInput& input, const CompositeWeight& marked) {
  std::vector<std::string> keys = input.found.keys;
  if (marked.keys.size() != keys.size()) input.undecodable("it has a scale in another entry");
  for (const char* own_name : {"zero_point", "zeros", "qzeros", "weight_offset", "weight_zeros"})
    keys.push_back(key_beside(input.name, own_name));
  for (const std::string& key : keys) {
    if (input.tensors.contains(key) && std::count(input.taken.begin(), input.taken.end(), key) == 0)
      input.undecodable("it is not known what '", key, "' does to its values");
  }
  if (input.name != input.found.name && input.tensors.contains(input.name))
    input.damaged("the file has '", input.name, "' too");
}

class QuantisedDecoder {
 public:
  QuantisedDecoder(const LazyTensors& tensors, const OpenedCheckpoint& opened)
      : tensors_(tensors),
        opened_(opened),
        origin_(opened.path),
        config_(read_quantisation_config(opened.config_file)) {}

  void decode(const CompositeWeight& found, const CompositeWeight& marked) {
    SchemeInput input{tensors_, found, config_, origin_};
    try {
      if (!opened_.missing_part.empty())
        input.undecodable("the checkpoint lacks ", opened_.missing_part);
      const ScaledWeight weight = describe_scheme(input);
      require_all_taken(input, marked);
      for (const std::string& key : input.taken) changes_[key].reset();
      const auto values = opened_.decoded.try_emplace(&marked, decoded(weight, input.name)).first;
      changes_[found.name].emplace(input.name, values->second);
    } catch (const Undecodable& error) {
      CompositeWeight refused = marked;
      refused.obstacle = error.what();
      mark_again(found.keys, std::move(refused));
    }
  }

  /// Where the config says that weights are scaled, an fp8 matrix without a scale has lost it.
  void refuse_unscaled() {
    if (config_.method != "fp8" && config_.method != "fbgemm_fp8" &&
        config_.method != "compressed-tensors")
      return;
    for (const auto& [name, tensor] : tensors_) {
      if (!is_unscaled_fp8_matrix(tensor) || changes_.contains(name)) continue;
      mark_again({name}, {.scheme = config_.method,
                          .name = name,
                          .keys = {name, "a scale"},
                          .obstacle = "its scale is missing"});
    }
  }

  [[nodiscard]] LazyTensors result() const { return with_changes(tensors_, changes_); }

 private:
  void mark_again(const std::vector<std::string>& keys, CompositeWeight weight) {
    const auto shared = std::make_shared<const CompositeWeight>(std::move(weight));
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const LazyTensor& tensor = tensors_.at(keys[i]);
      std::vector<Piece> pieces = tensor.pieces();
      for (Piece& piece : pieces) piece.part = {shared, i};
      changes_[keys[i]].emplace(
          keys[i], LazyTensor::from_pieces(tensor.scalar_type(),
                                           Shape(tensor.sizes().begin(), tensor.sizes().end()),
                                           std::move(pieces)));
    }
  }

  const LazyTensors& tensors_;
  const OpenedCheckpoint& opened_;
  std::string origin_;
  QuantisationConfig config_;
  TensorChanges changes_;
};

}  // namespace

bool may_be_quantised(const LazyTensors& tensors, const KeptAsParts& kept) {
  return std::any_of(tensors.begin(), tensors.end(), [&](const auto& item) {
    const CompositeWeight* weight = quantised_weight_in(item.second);
    return weight != nullptr ? !kept.contains(weight) : is_unscaled_fp8_matrix(item.second);
  });
}

LazyTensors decode_quantised(const LazyTensors& tensors, const OpenedCheckpoint& opened,
                             const KeptAsParts& kept) {
  const Unintercepted plain;
  QuantisedDecoder decoder(tensors, opened);
  // The marks have the names of the whole file, of which these tensors may be one entry.
  for (const CompositeWeight& found : find_quantised_weights(tensors)) {
    const CompositeWeight* marked = composite_of(tensors.at(found.name));
    if (marked != nullptr && !kept.contains(marked)) decoder.decode(found, *marked);
  }
  decoder.refuse_unscaled();
  return decoder.result();
}

}  // namespace bigtorch::detail
