// The swizzles that TMA writes and wgmma reads.
#pragma once

#include "tests/sim/grid.hpp"

namespace moejit::sim {

inline constexpr u32 swizzle_row_bytes = 128;

/// Bits 7 to 9 of a shared address flip its bits 4 to 6, or as many of them as lie within a row.
inline unsigned char* swizzled(const Block& block, u32 address, u32 row_bytes = swizzle_row_bytes) {
  return block.shared.data() + (address ^ (address >> 3 & (row_bytes - 16))) - shared_origin;
}

}  // namespace moejit::sim
