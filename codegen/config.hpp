// The choices that change a layer's speed but not its meaning.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "codegen/names.hpp"
#include "codegen/target.hpp"

namespace moejit::codegen {

enum class Family : int {
  few,     ///< Two kernels that each route for themselves
  stream,  ///< Sort, then mma.sync tiles fed by cp.async; runs on every architecture
  wgmma,   ///< Sort, then one persistent TMA and wgmma kernel for both GEMMs
};
template <>
inline constexpr auto names<Family> = std::to_array<std::string_view>({"few", "stream", "wgmma"});

/// How a block works through one GEMM.
struct Tile {
  int rows = 0;    ///< Weight rows, gate and up together
  int depth = 0;   ///< Elements of K in a stage
  int stages = 0;  ///< Stages in shared memory
  int warps = 0;   ///< Warps that multiply

  friend bool operator==(const Tile&, const Tile&) = default;
};

struct Config {
  Family family = Family::stream;
  int tokens = 0;  ///< The most tokens that a block multiplies at once
  Tile up;
  Tile down;                  ///< wgmma: the same as `up`
  bool copies_input = false;  ///< wgmma: the input is copied first, into expert order or for wna16 with K permuted
  /// wgmma: two blocks take adjacent tiles, and share one read of any weights that both need. few: two down blocks
  /// take half of one tile's K each.
  bool paired = false;
  bool compact = false;  ///< wgmma: slot outputs travel to the sum in 10 bits instead of 16

  friend bool operator==(const Config&, const Config&) = default;
};

/// One word without commas or spaces, for records and the command line.
[[nodiscard]] std::string to_string(const Config& config);
/// Empty for text that `to_string` would not write.
[[nodiscard]] std::optional<Config> parse_config(std::string_view text);

/// Empty when the config runs every token count from 1 to `tokens`.
[[nodiscard]] std::optional<std::string> why_illegal(const Spec& spec, const Target& target, const Config& config,
                                                     int tokens);

}  // namespace moejit::codegen
