#include "runtime/plan.hpp"

#include <algorithm>

#include "codegen/choice.hpp"
#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/bind.hpp"

namespace moejit::runtime {

std::vector<codegen::Config> default_configs(const Spec& spec, const codegen::Target& target, int max_tokens) {
  codegen::check_buildable(spec, max_tokens);
  std::vector<codegen::Config> configs;
  for (const int tokens : codegen::token_ranges(max_tokens)) {
    configs.push_back(codegen::default_config(spec, target, tokens));
  }
  return configs;
}

std::vector<codegen::Program> generate_ranges(const Spec& spec, const codegen::Target& target, int max_tokens,
                                              std::span<const codegen::Config> configs) {
  codegen::check_buildable(spec, max_tokens);
  const std::vector<int> range_ends = codegen::token_ranges(max_tokens);
  if (configs.size() != range_ends.size()) {
    throw Failure(Fault::internal, "there are {} configs for {} token ranges", configs.size(), range_ends.size());
  }
  std::vector<codegen::Program> programs;
  for (std::size_t range = 0; range < configs.size(); ++range) {
    programs.push_back(codegen::generate(spec, target, configs[range], range_ends[range]));
  }
  return programs;
}

Plan::Plan(const Device& device, Compiler& compiler, const Spec& spec, int max_tokens,
           std::span<const codegen::Config> configs)
    : device_(device),
      max_tokens_(max_tokens),
      programs_(load_programs(device, generate_ranges(spec, device.target, max_tokens, configs), compiler)),
      range_ends_(codegen::token_ranges(max_tokens)) {}

std::size_t Plan::range_of(int tokens) const {
  check_token_count(tokens, max_tokens_);
  return std::ranges::lower_bound(range_ends_, tokens) - range_ends_.begin();
}

std::size_t Plan::workspace_bytes(int tokens) const {
  check_token_count(tokens, max_tokens_);
  return codegen::workspace_bytes(spec(), tokens);
}

}  // namespace moejit::runtime
