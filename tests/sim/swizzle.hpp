// The 128-byte swizzle that TMA writes and wgmma reads.
#pragma once

#include "tests/sim/grid.hpp"

namespace moejit::sim {

inline constexpr u32 swizzle_row_bytes = 128;

/// Bits 7 to 9 of a shared address flip its bits 4 to 6.
inline unsigned char* swizzled(const Block& block, u32 address) {
  return block.shared.data() + (address ^ (address >> 3 & 0x70)) - shared_origin;
}

}  // namespace moejit::sim
