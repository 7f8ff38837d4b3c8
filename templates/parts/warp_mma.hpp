// One warp's share of one stage, on mma.sync.
#pragma once

#include "parts/shared_tile.hpp"
#include "ptx/mma.hpp"

namespace moejit::device {

/// Adds to sums[m][4 * n ...] the product of 16 weight rows from `first_row + 16 * m` and 8 tokens from
/// `first_token + 8 * n`. Token blocks from `token_count` on are skipped. `meanwhile` runs after the first 32 of K.
template <Type T, class S, class Weights, int Tokens, int RowBlocks, int Sums, class Meanwhile>
MOEJIT_DEVICE void multiply_stage(S /*storage*/, float (&sums)[RowBlocks][Sums], Weights& weights, u32 first_row,
                                  SharedTile<Tokens, Weights::depth>& tokens, u32 first_token, int token_count,
                                  Meanwhile meanwhile) {
  const u32 line = static_cast<u32>(lane_index()) % 8;
  const u32 matrix = static_cast<u32>(lane_index()) / 8;
  MOEJIT_UNROLL
  for (u32 chunk = 0; chunk < Weights::depth / 8; chunk += 4) {
    u32 a[2][RowBlocks][4];
    MOEJIT_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      MOEJIT_UNROLL
      for (u32 m = 0; m < RowBlocks; ++m) {
        const u32 row = first_row + 16 * m + 8 * (matrix % 2);
        const u32 k_chunk = chunk + 2 * half + matrix / 2;
        ptx::load_matrices<S::transposed>(a[half][m], S::transposed ? weights.along_rows.at(8 * k_chunk + line, row / 8)
                                                                    : weights.along_depth.at(row + line, k_chunk));
      }
    }
    if (chunk == 4) meanwhile();
    MOEJIT_UNROLL
    for (int n = 0; n < Sums / 4; ++n) {
      if (n > 0 && 8 * n >= token_count) break;
      u32 b[4];
      ptx::load_matrices<false>(b, tokens.at(first_token + 8 * n + line % smaller(Tokens, 8), chunk + matrix));
      MOEJIT_UNROLL
      for (int i = 0; i < 2 * RowBlocks; ++i) {
        const int half = i / RowBlocks;
        ptx::mma<T>(&sums[i % RowBlocks][4 * n], a[half][i % RowBlocks], b[2 * half], b[2 * half + 1]);
      }
    }
  }
}

}  // namespace moejit::device
