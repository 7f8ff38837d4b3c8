// A kernel's block: its threads, its shared memory, and the constants of its generated `Shape` struct.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "codegen/source.hpp"

namespace moejit::codegen {

/// Up to here one block routes and sorts in one launch.
inline constexpr int one_block_tokens = 32;

struct Shape {
  int threads = 0;
  int shared_bytes = 0;
  int resident_blocks = 1;  ///< The compiler keeps registers low enough for this many on an SM
  std::vector<std::pair<std::string_view, int>> constants;
};

/// In launch order.
[[nodiscard]] std::vector<Step> steps_of(const Spec& spec, Family family, int tokens);

[[nodiscard]] Shape shape_of(Step step, const Spec& spec, const Target& target, const Config& config);

/// Warps that divide a stream tile's tokens; the others divide its rows.
[[nodiscard]] constexpr int token_warps(const Config& config) { return config.tokens > 64 ? 2 : 1; }

}  // namespace moejit::codegen
