#include "codegen/source.hpp"

#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::cli {
namespace {

/// The program that an untuned plan runs for this token count, unless the user names a config.
codegen::Program program_for(const Spec& spec, const codegen::Target& target, const SourceOptions& options) {
  codegen::check_buildable(spec, options.tokens);
  if (options.config.empty()) {
    const int range_end = codegen::token_ranges(options.tokens).back();
    return codegen::generate(spec, target, codegen::default_config(spec, target, range_end), range_end);
  }
  const std::optional<codegen::Config> config = codegen::parse_config(options.config);
  if (!config) {
    throw Failure(Fault::invalid_argument, "--config is '{}'; write it like {}", options.config,
                  codegen::to_string(codegen::default_config(spec, target, options.tokens)));
  }
  return codegen::generate(spec, target, *config, options.tokens);
}

}  // namespace

int source(const SourceOptions& options) {
  const codegen::Target target = codegen::parse_target(options.arch, options.portable);
  runtime::within("--tokens", options.tokens, 1, codegen::max_plan_tokens);
  const models::Model model = resolve(options.model).front();
  Json report{{"arch", target.arch()}, {"options", codegen::compile_options(target)}};
  std::string text;
  for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
    const codegen::Program program = program_for(model.layers[layer].spec, target, options);
    const std::string config = codegen::to_string(program.config);
    for (const codegen::KernelSource& kernel : program.kernels) {
      report["kernels"].push_back({{"layer", layer},
                                   {"config", config},
                                   {"name", kernel.name},
                                   {"threads", kernel.threads},
                                   {"shared_bytes", kernel.shared_bytes},
                                   {"source", kernel.text}});
      text += fmt::format("// ==== {} for {}: layer {}, config {}, {} threads, {} bytes of shared memory\n{}\n",
                          kernel.name, target.arch(), layer, config, kernel.threads, kernel.shared_bytes, kernel.text);
    }
  }
  if (options.json) {
    print_json(report);
  } else {
    fmt::print("{}", text);
  }
  return 0;
}

}  // namespace moejit::cli
