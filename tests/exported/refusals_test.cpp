// Programs that cannot be run, and inputs that a program was not exported for.

#include "exported/programs.h"

namespace bigtorch {
namespace {

TEST(ExportedRefusals, AProgramThatCannotRunIsRefusedAtOpen) {
  const std::map<std::string, Names> cases{{"unknown_op", {"unknown op", "aten.from_the_future"}},
                                           {"unregistered_op", {"absent::op", "TORCH_LIBRARY"}},
                                           {"newer_schema", {"schema version 9.", "newer"}},
                                           {"reads_file", {"aten.from_file", "touches files"}},
                                           {"compiled", {"AOTInductor"}},
                                           {"pickled", {"'weight'", "pickle"}},
                                           {"short_record", {"past the end of its record"}},
                                           {"deep", {"nests more than 256"}}};
  for (const auto& item : cases) {
    Names parts = item.second;
    parts.push_back(item.first + ".pt2");
    EXPECT_TRUE(throws<CheckpointError>([&] { ExportedModule{program_file(item.first)}; }, parts));
  }
  EXPECT_ERROR_OF(CheckpointError, ExportedModule(fixture("sample/zip_2.pt")), "torch.export.save");
  EXPECT_ERROR_OF(CheckpointError, ExportedModule(fixture("sample/plain.safetensors")),
                  "is a checkpoint");
}

TEST(ExportedRefusals, AGuardCanOnlyComputeNumbers) {
  std::string bytes = read_bytes(program_file("guarded"));
  const std::string guard = "L['x'].size()[0] % 3";
  ASSERT_NE(bytes.find(guard), std::string::npos);
  bytes.replace(bytes.find(guard), guard.size(), "os.system(12345678) ");
  const TempFolder folder;
  EXPECT_ERROR_OF(CheckpointError, ExportedModule(folder.write("a.pt2", bytes)), "'os.system'");
}

TEST(ExportedRefusals, AnInputThatItWasNotExportedForIsNamed) {
  const ExportedModule shapes(program_file("shapes"));
  const auto call = [&](std::int64_t x, std::int64_t doubled) {
    return shapes.forward({torch::ones(x), torch::ones(doubled), torch::tensor(4)});
  };
  EXPECT_ERROR(call(2, 5), "'x' has shape [2]", "at least 3");
  EXPECT_ERROR(call(10, 21), "'x' has shape [10]", "9");
  EXPECT_ERROR(call(4, 10), "'doubled' has shape [10]", "must be 9", "'x' has shape [4]");
  EXPECT_ERROR(shapes.forward({torch::ones(4)}), "3 inputs (x, doubled, count)");
  EXPECT_ERROR(shapes.forward({torch::ones({4, 1}), torch::ones(9), torch::tensor(4)}), "'x'",
               "1 dimensions");
  EXPECT_ERROR(shapes.forward({torch::ones(4, at::kDouble), torch::ones(9), torch::tensor(4)}),
               "'x'", "float64", "float32");
  EXPECT_ERROR(shapes.forward({torch::ones(4), torch::ones(9), torch::tensor(4.5)}), "'count'");
  EXPECT_ERROR(shapes.call_named({{"y", torch::ones(4)}}), "no input 'y'");
  EXPECT_ERROR(shapes.call_named({{"x", torch::ones(4)}}), "'doubled' is missing");
  EXPECT_ERROR(ExportedModule(program_file("unread")).forward({}),
               "(x, mask, terms.0 ... terms.4)");
  EXPECT_ERROR(shapes.call("decode", {}), "no method 'decode'");
  for (const char* name : {"guarded", "guarded_strict", "guarded_variadic"})
    EXPECT_ERROR(ExportedModule(program_file(name)).forward({torch::ones(7)}), "% 3", "7");
  EXPECT_ERROR(loaded_program("autocast").forward({torch::ones({3, 4})}), "fixed dimension 0 at 2");
}

TEST(ExportedRefusals, ItDoesNotRunWithoutItsWeights) {
  const at::Tensor ids = torch::zeros({2, 5}, at::kLong);
  EXPECT_ERROR(ExportedModule(program_file("language")).forward({ids}), "load a checkpoint");
  for (const char* name : {"language_graph", "meta"})
    EXPECT_ERROR_OF(CheckpointError, loaded_program(name), "exported without its weights");
  ExportedModule cast = loaded_program("language");
  cast.to(at::kHalf);
  EXPECT_ERROR(cast.forward({ids}), "'kinds'", "cast_floating");
}

TEST(ExportedRefusals, EvalThrowsForAProgramThatTrains) {
  for (const char* name : {"training", "training_decomposed"}) {
    ExportedModule model(program_file(name));
    EXPECT_TRUE(model.is_training());
    EXPECT_ERROR(model.eval(), "training mode", "batch_norm");
  }
  ExportedModule model(program_file("layouts"));
  EXPECT_FALSE(model.is_training());
  model.eval();
}

}  // namespace
}  // namespace bigtorch
