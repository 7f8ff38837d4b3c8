#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/program.hpp"

namespace moejit::runtime {

/// Serves the token counts up to `tokens` that no earlier one does. It is legal up to the next power of two.
struct RangeConfig {
  int tokens = 0;
  codegen::Config config{};

  friend bool operator==(const RangeConfig&, const RangeConfig&) = default;
};

/// What a plan runs at each token count, in ascending order. Every one of `codegen::token_ranges` ends a range.
using Configs = std::vector<RangeConfig>;

/// The index of the config, and so of the program from `generate_ranges`, that serves this many tokens.
[[nodiscard]] std::size_t range_of(const Configs& configs, int tokens);

[[nodiscard]] Configs default_configs(const Spec& spec, const codegen::Target& target, int max_tokens);
[[nodiscard]] std::vector<codegen::Program> generate_ranges(const Spec& spec, const codegen::Target& target,
                                                            int max_tokens, const Configs& configs);

/// A loaded program for every token count from 0 to the maximum. It never changes, so threads may share it.
class Plan {
 public:
  Plan(const Device& device, Compiler& compiler, const Spec& spec, int max_tokens, const Configs& configs);

  void run(const device::Args& args, void* workspace, CUstream stream) const {
    program_for(args.tokens).run(args, workspace, stream);
  }

  /// Throws a Failure for a count that the plan does not serve.
  [[nodiscard]] std::size_t range_of(int tokens) const;
  [[nodiscard]] const LoadedProgram& program_for(int tokens) const { return programs_[range_of(tokens)]; }
  [[nodiscard]] const codegen::Config& config_for(int tokens) const { return program_for(tokens).program().config; }
  [[nodiscard]] std::size_t workspace_bytes(int tokens) const;

  [[nodiscard]] std::span<const LoadedProgram> programs() const { return programs_; }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Spec& spec() const { return programs_.front().program().spec; }
  [[nodiscard]] int max_tokens() const { return max_tokens_; }

 private:
  Device device_;
  int max_tokens_;
  std::vector<LoadedProgram> programs_;
  Configs configs_;
};

}  // namespace moejit::runtime
