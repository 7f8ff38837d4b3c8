// A kernel's block: its threads, its shared memory, and the constants of its generated `Shape` struct.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "codegen/source.hpp"

namespace moejit::codegen {

/// One warp of `copy_input` takes this many columns, and so many of its blocks share a row tile.
inline constexpr int copy_run_columns = 1024;
inline constexpr int copy_blocks_per_tile = 16;

struct Shape {
  int threads = 0;
  int shared_bytes = 0;
  int resident_blocks = 1;  ///< The compiler keeps registers low enough for this many on an SM
  bool paired = false;      ///< Launched as clusters of two
  std::vector<std::pair<std::string_view, int>> constants;
};

/// Into expert order: by choice, or because the up GEMM cannot read or gather it as it is.
[[nodiscard]] bool copies_input(const Spec& spec, const Config& config);

/// A lane of wgmma needs a byte from each of wna16's words. With K permuted in a copy of each token, it takes whole
/// ones.
[[nodiscard]] bool can_permute_input(const Spec& spec);
[[nodiscard]] bool permutes_input(const Spec& spec, const Config& config);

/// The copy then takes the sorted rows tile by tile, since it has no list of each token's places.
[[nodiscard]] bool copies_by_tiles(const Spec& spec, const Config& config);

/// A warp decodes, multiplies and waits in turn. With few tokens, the warps of one block cannot keep up with memory so,
/// and two blocks share an SM if their stages leave room.
[[nodiscard]] int resident_wgmma_blocks(const Spec& spec, const Target& target, const Config& config);

/// In launch order.
[[nodiscard]] std::vector<Step> steps_of(const Spec& spec, const Config& config, int tokens);

[[nodiscard]] Shape shape_of(Step step, const Spec& spec, const Target& target, const Config& config);

/// One thread takes over 100 cycles to issue a TMA copy, so a wgmma stage's tokens come in at most two.
[[nodiscard]] constexpr int token_box_rows(const Config& config) { return std::max(config.tokens / 2, 16); }

/// Blocks that take each ticket together, or in the few-token kernels each down tile.
[[nodiscard]] constexpr int blocks_per_ticket(const Config& config) { return config.paired ? 2 : 1; }

/// An expert's rows are shared among its tiles in multiples of this, which the MMA takes at no more than their cost.
[[nodiscard]] int tile_unit(const Spec& spec, const Config& config);

/// Warps that divide a stream tile's tokens; the others divide its rows.
[[nodiscard]] constexpr int token_warps(const Config& config) { return config.tokens > 64 ? 2 : 1; }

}  // namespace moejit::codegen
