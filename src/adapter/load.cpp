// Reads an adapter from PEFT's files, and writes it to them.

#include <map>
#include <set>

#include "adapter/builder.h"
#include "bigtorch/checkpoint/checkpoint.h"
#include "bigtorch/detail/core/op_context.h"
#include "bigtorch/util/text_file.h"
#include "formats/writers.h"

namespace bigtorch {
namespace detail {
namespace {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

std::filesystem::path adapter_weights_file(const std::filesystem::path& given) {
  std::filesystem::path path = resolve_model_path(given);
  if (path.filename() == kAdapterConfigFile) path = std::filesystem::absolute(path).parent_path();
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return path;
  for (const char* name : {kAdapterWeightsFile, "adapter_model.bin"}) {
    if (std::filesystem::exists(path / name, ignored)) return path / name;
  }
  fail<CheckpointError>(path.string(), " holds neither ", kAdapterWeightsFile,
                        " nor adapter_model.bin");
}

/// One tensor of the file.
struct AdapterKey {
  std::string key;
  /// The module that has this factor, or else the tensor that it replaces, without kPeftPrefix.
  std::string subject;
  /// 'A' or 'B' for a factor.
  char letter = 0;
  bool is_embedding = false;

  /// The subject's name in a model that PEFT has not wrapped.
  [[nodiscard]] std::string name() const {
    std::string result = subject + ".";
    const std::string wrapped = std::string(kPeftWrapped) + ".";
    if (const auto at = result.find(wrapped); at != std::string::npos)
      result.erase(at, kPeftWrapped.size());
    result.pop_back();
    return result;
  }
};

AdapterKey parse_adapter_key(const std::string& key) {
  std::string_view rest = key;
  if (rest.starts_with(kPeftPrefix)) rest.remove_prefix(kPeftPrefix.size());
  const bool ends_in_weight = last_component(rest) == "weight";
  std::string_view path = ends_in_weight ? parent_name(rest) : rest;
  // A state dict that was saved without PEFT's help has the adapter's name after the factor's.
  for (int skipped = 0; skipped < 2; ++skipped, path = parent_name(path)) {
    for (const char letter : {'A', 'B'}) {
      if (last_component(path) == text(ends_in_weight ? "lora_" : "lora_embedding_", letter))
        return {key, std::string(parent_name(path)), letter, !ends_in_weight};
    }
  }
  return {key, std::string(rest)};
}

/// With `bias: "all"`, PEFT saves the bias of one of `modules_to_save` three times. Only the key
/// without a wrapper's name decides the result.
bool is_spare_bias(const std::string& key, const LazyTensors& tensors) {
  const std::string_view wrapper = last_component(parent_name(key));
  return last_component(key) == "bias" &&
         (wrapper == "modules_to_save" || wrapper == "original_module") &&
         tensors.find(text(parent_name(parent_name(key)), ".bias")) != nullptr;
}

class AdapterReader {
 public:
  AdapterReader(const ModuleTree& tree, const Checkpoint& file, AdapterBuilder& builder)
      : tree_(tree), file_(file), builder_(builder) {
    for (const auto& [key, tensor] : file.tensors()) {
      if (!is_spare_bias(key, file.tensors())) keys_.push_back(parse_adapter_key(key));
    }
    if (std::ranges::none_of(keys_, &AdapterKey::letter))
      builder.refuse("it has no tensor named lora_A or lora_B, so it is not one of PEFT's LoRAs");
  }

  void read() {
    const std::vector<int> nodes = match_keys();
    std::map<int, std::array<const AdapterKey*, 2>> factors;
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      const AdapterKey& key = keys_[i];
      if (key.letter == 0) {
        read_replacement(nodes[i], key);
      } else if (const auto* other = std::exchange(factors[nodes[i]].at(key.letter - 'A'), &key)) {
        builder_.refuse("'", other->key, "' and '", key.key, "' are for the same module");
      }
    }
    for (const auto& [module, pair] : factors) {
      const auto [a, b] = pair;
      if (a == nullptr || b == nullptr || a->is_embedding != b->is_embedding)
        builder_.refuse("'", (a != nullptr ? a : b)->key, "' lacks its other factor");
      builder_.add_factors(module, {a->subject, a->is_embedding, values(*a), values(*b)});
    }
  }

 private:
  /// The node for a key, if its name starts with `removed` and the model has `added` there. Else
  /// -1.
  [[nodiscard]] int node_for(const AdapterKey& key, const std::string& removed,
                             const std::string& added) const {
    const std::string name = key.name();
    const int node =
        name.starts_with(removed) ? builder_.find(added + name.substr(removed.size())) : -1;
    if (node < 0 || tree_[node].is_module() != (key.letter != 0)) return -1;
    return key.letter == 0 || builder_.weight_in(node) >= 0 ? node : -1;
  }

  /// The node of each key. As in a checkpoint, all names may have one prefix too many or too few.
  [[nodiscard]] std::vector<int> match_keys() const {
    std::vector<std::pair<std::string, std::string>> changes{{"", ""}};
    const std::string first = keys_[0].name();
    for (auto dot = first.find('.'); dot < kMostPrefixBytes; dot = first.find('.', dot + 1))
      changes.emplace_back(first.substr(0, dot + 1), "");
    for (const ModuleTree::Node& node : tree_.nodes()) {
      if (node.name.ends_with("." + first))
        changes.emplace_back("", node.name.substr(0, node.name.size() - first.size()));
    }
    std::vector<int> best;
    for (const auto& [removed, added] : changes) {
      std::vector<int> nodes;
      for (const AdapterKey& key : keys_) {
        const int node = node_for(key, removed, added);
        if (node < 0) break;
        nodes.push_back(node);
      }
      if (nodes.size() == keys_.size() && removed == added) return nodes;
      if (nodes.size() == keys_.size() && best.size() == keys_.size()) {
        builder_.refuse("'", keys_[0].key, "' fits both '", tree_[best[0]].name, "' and '",
                        tree_[nodes[0]].name, "'. Give load_adapter the submodule that it is for");
      }
      if (nodes.size() > best.size()) best = std::move(nodes);
    }
    if (best.size() == keys_.size()) return best;
    const AdapterKey& stray = keys_[best.size()];
    builder_.refuse("'", stray.key, "' matches no weight of the model; the nearest name is '",
                    tree_.nearest_name(stray.name()), "'");
  }

  [[nodiscard]] at::Tensor values(const AdapterKey& key) const {
    const LazyTensor& tensor = file_.at(key.key);
    if (!at::isFloatingType(tensor.scalar_type()))
      builder_.refuse("'", key.key, "' has the dtype ", tensor.scalar_type(),
                      ", not a floating one");
    return tensor.read();
  }

  /// A trained bias, a tensor of `modules_to_save`, or the copy of the embedding or the head that
  /// PEFT saves whenever one of them is adapted. That copy is kept only if it differs from the
  /// base.
  void read_replacement(int node, const AdapterKey& key) {
    const at::Tensor& base = tree_[node].tensor;
    const LazyTensor& tensor = file_.at(key.key);
    if (tensor.sizes() != base.sizes()) {
      builder_.refuse("'", key.key, "' has the shape ", tensor.sizes(), ", but '", tree_[node].name,
                      "' has ", base.sizes());
    }
    const bool is_trained =
        last_component(key.subject) != "weight" ||
        std::ranges::any_of(builder_.config().modules_to_save, [&](const std::string& module) {
          // PEFT matches these against the end of a module's name, not against whole components.
          return key.subject.find(module + ".") != std::string::npos;
        });
    if (!is_trained && !base.is_meta() && has_values_of(base, tensor)) return;
    builder_.add_replacement(node, text(kPeftPrefix, key.subject), tensor.read(base.scalar_type()),
                             /*unties=*/is_trained);
  }

  [[nodiscard]] static bool has_values_of(const at::Tensor& base, const LazyTensor& tensor) {
    bool same = true;
    for_each_slab(base.sizes(), base.scalar_type(), 4 * kMiB, [&](const auto& cut) {
      same = same && cut(base).equal(cut(tensor).read(base.scalar_type()).to(base.device()));
    });
    return same;
  }

  static constexpr std::size_t kMostPrefixBytes = 1024;

  const ModuleTree& tree_;
  const Checkpoint& file_;
  AdapterBuilder& builder_;
  std::vector<AdapterKey> keys_;
};

}  // namespace
}  // namespace detail

Adapter load_adapter(ModuleRef model, const std::filesystem::path& path,
                     const LoadAdapterOptions& options) {
  const detail::OpContextGuard base_weights(nullptr);
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_grad;
  const std::filesystem::path weights = detail::adapter_weights_file(path);
  const std::filesystem::path config = weights.parent_path() / detail::kAdapterConfigFile;
  if (std::error_code ignored; !std::filesystem::exists(config, ignored)) {
    detail::fail<CheckpointError>(config.string(),
                                  " does not exist. The adapter's scale is not "
                                  "known without its \"r\" and \"lora_alpha\"");
  }
  const ModuleTree tree(model);
  detail::AdapterBuilder builder(tree, read_text_file(config), config, weights, options.trainable);
  const Checkpoint file(weights);
  detail::AdapterReader(tree, file, builder).read();
  return std::move(builder).finish();
}

void save_adapter(const Adapter& adapter, const std::filesystem::path& folder) {
  using detail::kAdapterConfigFile, detail::kAdapterWeightsFile;
  const detail::AdapterState& state = *adapter.state();
  std::vector<detail::Outgoing> tensors;
  for (const auto& [key, tensor] : state.tensors)
    tensors.push_back(detail::outgoing(key, tensor.detach()));
  const detail::FolderUpdate update(folder);
  detail::TensorWriter writer;
  detail::write_safetensors(update.create(kAdapterWeightsFile), std::move(tensors),
                            {{"format", "pt"}}, writer);
  detail::OutputFile config = update.create(kAdapterConfigFile);
  config.append(state.config);
  config.sync();
  // A crash must not leave new weights beside a config that would give them another scale.
  if (update.exists(kAdapterConfigFile) &&
      read_text_file(folder / kAdapterConfigFile) != state.config) {
    update.remove(kAdapterConfigFile);
  }
  for (const char* name : {kAdapterWeightsFile, kAdapterConfigFile}) {
    update.barrier();
    update.publish(name);
  }
  update.barrier();
}

}  // namespace bigtorch
