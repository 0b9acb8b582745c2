// Undoes what llama.cpp's convert_hf_to_gguf.py does to the tensors of a transformers model.

#include "formats/gguf/names.h"

#include "bigtorch/detail/core/patterns.h"

namespace bigtorch::detail {
namespace {

/// The last `*` is "weight" or "bias".
constexpr std::array<std::pair<const char*, const char*>, 14> kTransformersNames{{
    {"token_embd.*", "model.embed_tokens.*"},
    {"output_norm.*", "model.norm.*"},
    {"output.*", "lm_head.*"},
    {"blk.*.attn_norm.*", "model.layers.*.input_layernorm.*"},
    {"blk.*.attn_q.*", "model.layers.*.self_attn.q_proj.*"},
    {"blk.*.attn_k.*", "model.layers.*.self_attn.k_proj.*"},
    {"blk.*.attn_v.*", "model.layers.*.self_attn.v_proj.*"},
    {"blk.*.attn_output.*", "model.layers.*.self_attn.o_proj.*"},
    {"blk.*.attn_q_norm.*", "model.layers.*.self_attn.q_norm.*"},
    {"blk.*.attn_k_norm.*", "model.layers.*.self_attn.k_norm.*"},
    {"blk.*.ffn_norm.*", "model.layers.*.post_attention_layernorm.*"},
    {"blk.*.ffn_gate.*", "model.layers.*.mlp.gate_proj.*"},
    {"blk.*.ffn_up.*", "model.layers.*.mlp.up_proj.*"},
    {"blk.*.ffn_down.*", "model.layers.*.mlp.down_proj.*"},
}};

std::string transformers_name(const std::string& name) {
  for (const auto& [from, to] : kTransformersNames) {
    if (const auto captures = match_pattern(from, name)) return fill_pattern(to, *captures);
  }
  return name;
}

/// The rows of one head if this is Llama's q or k, and else 0. llama.cpp rotates neighbouring
/// features where transformers rotates those that are half a head apart, so it interleaves them.
std::int64_t interleaved_rows(const GgufTensor& tensor, const GgufMetadata& metadata,
                              const std::string& origin) {
  constexpr std::int64_t kMostHeads = 1024;
  const auto is = [&](const std::string& module) {
    return match_pattern(module + ".weight", tensor.name) ||
           match_pattern(module + ".bias", tensor.name);
  };
  if (!is("blk.*.attn_q") && !is("blk.*.attn_k")) return 0;
  const auto* heads =
      is("blk.*.attn_k") ? metadata.find<std::int64_t>("llama.attention.head_count_kv") : nullptr;
  if (heads == nullptr) heads = &metadata.at<std::int64_t>("llama.attention.head_count");
  const bool has_rows = tensor.sizes.size() == 2 || (tensor.sizes.size() == 1 && !tensor.type);
  if (!has_rows || *heads <= 0 || *heads > kMostHeads || tensor.sizes[0] % (2 * *heads) != 0) {
    fail<CheckpointError>(origin, " gives '", tensor.name, "' the shape ",
                          at::IntArrayRef(tensor.sizes), ", which does not fit its ", *heads,
                          " heads");
  }
  return tensor.sizes[0] / *heads;
}

/// Takes the even rows of each head, and then its odd ones.
LazyTensor without_interleaving(const LazyTensor& tensor, std::int64_t head_rows) {
  std::vector<LazyTensor> halves;
  for (std::int64_t head = 0; head < tensor.sizes()[0]; head += head_rows) {
    for (const std::int64_t first : {head, head + 1}) {
      Piece piece = tensor.pieces()[0];
      piece.narrow(0, first, head_rows / 2, tensor.scalar_type());
      piece.strides[0] *= 2;
      halves.emplace_back(tensor.scalar_type(), std::move(piece));
    }
  }
  return LazyTensor::cat(halves, 0);
}

LazyTensor values_of_gguf_tensor(const GgufTensor& tensor, std::int64_t interleaved) {
  if (tensor.stored.pieces().empty())
    return {tensor.type ? at::kFloat : tensor.stored.scalar_type(), {.sizes = tensor.sizes}};
  if (tensor.type) {
    return decoded({*tensor.type, tensor.stored}, tensor.sizes,
                   tensor.stored.pieces()[0].file->name(), interleaved);
  }
  return interleaved > 0 ? without_interleaving(tensor.stored, interleaved) : tensor.stored;
}

}  // namespace

LazyTensors gguf_values(const GgufHeader& model, const std::string& origin, bool as_stored) {
  const auto* stated = model.metadata.find<std::string>("general.architecture");
  const std::string architecture = stated != nullptr && !as_stored ? *stated : "";
  // Mistral's files say "llama".
  const bool is_llama = architecture == "llama";
  const bool renames = is_llama || architecture == "qwen2" || architecture == "qwen3";
  LazyTensors tensors;
  for (const GgufTensor& tensor : model.tensors) {
    const std::int64_t interleaved =
        is_llama ? interleaved_rows(tensor, model.metadata, origin) : 0;
    if (!tensors.set(renames ? transformers_name(tensor.name) : tensor.name,
                     values_of_gguf_tensor(tensor, interleaved))) {
      fail<CheckpointError>(origin, " lists '", tensor.name, "' twice");
    }
  }
  return tensors;
}

}  // namespace bigtorch::detail
