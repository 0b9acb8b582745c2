#include "exported/programs.h"
#include "support/models.h"

namespace bigtorch {

TEST(Adapters, ReachAnExportedProgramAndItsDecomposedForm) {
  const at::Tensor ids = recorded_calls("language")[0].inputs.at("ids");
  for (const char* program : {"language", "language_decomposed"}) {
    for (const LoadOptions& options : {LoadOptions{}, on_disk()}) {
      SCOPED_TRACE(program);
      const ExportedModule model = loaded_program(program, options);
      // The head is tied to the embedding, so the same factors on both add to that one weight.
      const Adapter adapter = make_adapter(model, {.target_modules = {"mix", "head", "embed"}});
      for (const at::Tensor& factor : adapter.parameters()) factor.detach().normal_(0, 0.2);
      const auto factor = [&](const std::string& key) {
        return adapter.tensors().at("base_model.model." + key).detach();
      };
      factor("embed.lora_embedding_A").copy_(factor("head.lora_B.weight").t());
      factor("embed.lora_embedding_B").copy_(factor("head.lora_A.weight").t());
      const ExportedModule merged = loaded_program(program, on_cpu());
      for (const std::string name : {"mix", "head"}) {
        merged.named_parameters()[name + ".weight"].add_(
            factor(name + ".lora_B.weight").mm(factor(name + ".lora_A.weight")).cpu());
      }
      const auto guard = use_adapter(adapter);
      const at::Tensor output = model.forward({ids})[0];
      EXPECT_TRUE(close(output, merged.forward({ids})[0], 1e-4));
      output.sum().backward();
      for (const at::Tensor& tensor : adapter.parameters()) EXPECT_TRUE(tensor.grad().defined());
    }
  }
}

}  // namespace bigtorch
