#pragma once

#include <bigtorch/checkpoint/save.h>
#include <bigtorch/exported.h>
#include <bigtorch/load.h>

#include "flags.h"
#include "terminal.h"

namespace cli {

struct RunArguments {
  std::string program;
  std::string inputs;
  std::string outputs;
  std::string weights;
  bigtorch::CheckpointOptions location;
  std::string method;
  std::string max_memory;
  std::string dtype;
  std::string offload_folder;
};

inline void run(const RunArguments& arguments) {
  const bigtorch::ExportedModule model(arguments.program);
  if (model.is_training())
    std::cerr << "note: the program was exported in training mode, and runs in it\n";
  const bigtorch::StateDict inputs = bigtorch::load_state_dict(arguments.inputs);
  bigtorch::LoadOptions options{.max_memory = bigtorch::parse_max_memory(arguments.max_memory),
                                .offload_folder = arguments.offload_folder,
                                .progress = terminal::progress_bar("loading")};
  terminal::copy_location(arguments.location, options);
  options.dtype = terminal::dtype_if_given(arguments.dtype);
  const std::string weights = arguments.weights.empty() ? arguments.program : arguments.weights;
  bigtorch::load_checkpoint_and_dispatch(model, weights, options);
  const c10::InferenceMode inference;
  bigtorch::LazyTensors outputs;
  for (const auto& [name, tensor] : model.call_named(inputs, arguments.method))
    outputs.set(name, bigtorch::LazyTensor(tensor.to(at::kCPU, tensor.scalar_type(), false, true)));
  bigtorch::save_file(outputs, arguments.outputs);
  for (const auto& [name, tensor] : outputs) {
    std::cout << bigtorch::printable(name) << "  " << bigtorch::dtype_name(tensor.scalar_type())
              << tensor.sizes() << '\n';
  }
}

inline void define_run(CLI::App& app) {
  const auto arguments = std::make_shared<RunArguments>();
  CLI::App* sub = app.add_subcommand("run", "Run a program that torch.export saved");
  sub->add_option("program", arguments->program, "A .pt2 archive")->required();
  sub->add_option("--inputs", arguments->inputs, "Tensors under the names of forward's arguments")
      ->required();
  sub->add_option("--outputs", arguments->outputs, "The safetensors file to write")->required();
  sub->add_option("--weights", arguments->weights, "Any checkpoint. Default: the archive's own");
  terminal::add_location_flags(*sub, arguments->location);
  sub->add_option("--method", arguments->method, "For an archive of several programs");
  terminal::add_max_memory_flag(*sub, arguments->max_memory);
  sub->add_option("--dtype", arguments->dtype, "For the weights. Default: that of the export");
  sub->add_option("--offload-folder", arguments->offload_folder,
                  "For weights that cannot be streamed in place");
  sub->callback([arguments] { run(*arguments); });
}

}  // namespace cli
