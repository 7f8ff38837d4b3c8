#include "runtime/plan.hpp"

#include <algorithm>

#include "codegen/choice.hpp"
#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/bind.hpp"

namespace moejit::runtime {

std::size_t range_of(const Configs& configs, int tokens) {
  return std::ranges::lower_bound(configs, tokens, {}, &RangeConfig::tokens) - configs.begin();
}

Configs default_configs(const Spec& spec, const codegen::Target& target, int max_tokens) {
  codegen::check_buildable(spec, max_tokens);
  Configs configs;
  for (const int tokens : codegen::token_ranges(max_tokens)) {
    configs.push_back({tokens, codegen::default_config(spec, target, tokens)});
  }
  return configs;
}

std::vector<codegen::Program> generate_ranges(const Spec& spec, const codegen::Target& target, int max_tokens,
                                              const Configs& configs) {
  codegen::check_buildable(spec, max_tokens);
  if (range_of(configs, max_tokens) == configs.size()) {
    throw Failure(Fault::internal, "there is no config for {} tokens", max_tokens);
  }
  std::vector<codegen::Program> programs;
  for (const auto& [tokens, config] : configs) {
    programs.push_back(codegen::generate(spec, target, config, codegen::token_ranges(tokens).back()));
  }
  return programs;
}

Plan::Plan(const Device& device, Compiler& compiler, const Spec& spec, int max_tokens, const Configs& configs)
    : device_(device),
      max_tokens_(max_tokens),
      programs_(load_programs(device, generate_ranges(spec, device.target, max_tokens, configs), compiler)),
      configs_(configs) {}

std::size_t Plan::range_of(int tokens) const {
  check_token_count(tokens, max_tokens_);
  return runtime::range_of(configs_, tokens);
}

std::size_t Plan::workspace_bytes(int tokens) const {
  check_token_count(tokens, max_tokens_);
  return codegen::workspace_bytes(spec(), tokens);
}

}  // namespace moejit::runtime
