#include "bigtorch/exported.h"

#include <deque>

#include "exported/method.h"

namespace bigtorch {
namespace {

bool starts_as_zip(const ByteSource& file) {
  return file.size() >= 4 && detail::read_string(file, 0, 4) == "PK\3\4";
}

detail::Pt2Archive open_pt2(const CheckpointLocation& location) {
  if (location.sources().size() > 1) detail::fail("an exported program is one file, not several");
  const detail::FilePtr file = location.sources().empty()
                                   ? std::make_shared<detail::File>(location.path())
                                   : location.sources()[0];
  if (!starts_as_zip(*file)) {
    // This has the messages for a web page, a Git LFS pointer and the like.
    const std::string format = Checkpoint(location).shards().at(0).format;
    detail::fail<CheckpointError>(file->name(), " is a checkpoint (", format,
                                  "), and not an archive that torch.export.save wrote");
  }
  return {detail::ZipArchive(file, {}), file->name()};
}

/// bigtorch_export writes them as {"rules": [{"kind": "rename", "from": [...], "to": [...]}]}.
KeyRules read_recorded_rules(const nlohmann::json& extra) {
  using enum KeyRule::Kind;
  const std::map<std::string, KeyRule::Kind> kinds{
      {"rename", kRename}, {"concatenate", kConcatenate}, {"stack", kStack}, {"split", kSplit}};
  KeyRules rules;
  if (extra.is_null()) return rules;
  for (const nlohmann::json& given : extra.at("rules")) {
    const auto kind = kinds.find(given.at("kind").get<std::string>());
    if (kind == kinds.end()) detail::fail("a key rule is of an unknown kind");
    const KeyRule& rule = rules.emplace_back(
        KeyRule{kind->second, given.at("from").get<std::vector<std::string>>(),
                given.at("to").get<std::vector<std::string>>(), detail::json_int(given.at("dim"))});
    if (rule.from.empty() || rule.to.empty()) detail::fail("a key rule has no names");
  }
  return rules;
}

}  // namespace

struct ExportedModule::Contents {
  std::string origin;
  std::deque<detail::ExportedMethod> methods;
  KeyRules rules;
  detail::TensorUses uses;

  void find_uses() {
    uses.clear();
    for (const auto& method : methods) method.note_uses(uses);
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> result;
    result.reserve(methods.size());
    for (const auto& method : methods) result.push_back(method.name());
    return result;
  }

  [[nodiscard]] const detail::ExportedMethod& find(std::string_view name) const {
    if (name.empty() && methods.size() == 1) return methods[0];
    for (const std::string_view wanted :
         {name.empty() ? "forward" : name, name.empty() ? "model" : name}) {
      for (const auto& method : methods) {
        if (method.name() == wanted) return method;
      }
    }
    detail::fail(origin, " has no method '", name.empty() ? "forward" : name, "'. It has ",
                 detail::join(names()));
  }
};

ExportedModule::ExportedModule(const CheckpointLocation& archive) : Module("ExportedModule") {
  // The tensors outlive any init guard or inference mode that the caller is in.
  const c10::InferenceMode ordinary_tensors(false);
  const detail::Unintercepted plain;
  detail::Pt2Archive opened = open_pt2(archive);
  const auto contents = std::make_shared<Contents>();
  contents->origin = opened.origin();
  detail::StateBuilder state(opened);
  for (const detail::Pt2Archive::Program& program : opened.programs()) {
    const std::string what = detail::text("the program '", program.name, "' in ", opened.origin());
    detail::with_origin_in_errors(
        what, [&] { contents->methods.emplace_back(opened.graph(program), program, state); });
  }
  detail::with_origin_in_errors(opened.origin(), [&] {
    state.register_in(*this);
    contents->rules = read_recorded_rules(opened.extra("bigtorch.json"));
  });
  contents->find_uses();
  contents_ = contents;
  const auto trains = [](const auto& method) { return !method.training_op().empty(); };
  Module::train(std::any_of(contents->methods.begin(), contents->methods.end(), trains));
}

std::vector<at::Tensor> ExportedModule::forward(const std::vector<at::Tensor>& inputs) const {
  return contents_->find("").call(inputs);
}

std::vector<at::Tensor> ExportedModule::call(const std::string& method,
                                             const std::vector<at::Tensor>& inputs) const {
  return contents_->find(method).call(inputs);
}

StateDict ExportedModule::call_named(const StateDict& inputs, const std::string& method) const {
  const detail::ExportedMethod& found = contents_->find(method);
  const std::vector<ExportedInput> taken = found.inputs();
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::find(taken, name, &ExportedInput::name) == taken.end())
      detail::fail("the program has no input '", name, "'. It takes ", detail::list_inputs(taken));
  }
  std::vector<at::Tensor> ordered;
  for (const ExportedInput& input : taken) {
    if (!inputs.contains(input.name)) {
      detail::fail("the input '", input.name, "' is missing. The program takes ",
                   detail::list_inputs(taken));
    }
    ordered.push_back(inputs[input.name]);
  }
  const std::vector<at::Tensor> outputs = found.call(ordered);
  StateDict result;
  for (const std::string& name : found.output_names()) {
    if (!result.set(name, outputs[result.size()]))
      detail::fail("two outputs of the program have the name '", name, "'");
  }
  return result;
}

std::vector<std::string> ExportedModule::methods() const { return contents_->names(); }

std::vector<ExportedInput> ExportedModule::inputs(const std::string& method) const {
  return contents_->find(method).inputs();
}

std::vector<std::string> ExportedModule::output_names(const std::string& method) const {
  return contents_->find(method).output_names();
}

void ExportedModule::train(bool on) {
  for (const auto& method : contents_->methods) {
    if (on || method.training_op().empty()) continue;
    detail::fail(contents_->origin,
                 " was exported in training mode, and eval() cannot change that: ",
                 method.training_op(), " trains. Call eval() in Python before the export");
  }
  Module::train(on);
}

const KeyRules& ExportedModule::own_rules() const { return contents_->rules; }

bool ExportedModule::never_reads(const at::Tensor& tensor) const {
  const auto use = contents_->uses.find(tensor.unsafeGetTensorImpl());
  return use != contents_->uses.end() && !use->second;
}

std::shared_ptr<torch::nn::Module> ExportedModule::clone(
    const std::optional<c10::Device>& device) const {
  const c10::InferenceMode ordinary_tensors(false);
  const at::NoGradGuard no_grad;
  const auto copy = std::make_shared<ExportedModule>(*this);
  detail::StateCopier copier;
  copier.copy_registered(ModuleTree(*this), *copy, device);
  const auto contents = std::make_shared<Contents>(*contents_);
  for (auto& method : contents->methods) method.bind_to_copies(copier);
  contents->find_uses();
  copy->contents_ = contents;
  copy->Module::train(is_training());
  return copy;
}

void ExportedModule::clone_(torch::nn::Module& other, const std::optional<c10::Device>& device) {
  const std::shared_ptr<Module> copy = other.clone(device);
  *this = dynamic_cast<const ExportedModule&>(*copy);
}

bool is_exported_program(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  const auto file = std::make_shared<detail::File>(path);
  return starts_as_zip(*file) && detail::is_pt2(detail::ZipArchive(file, {}));
}

}  // namespace bigtorch
