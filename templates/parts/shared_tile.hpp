// Swizzled tiles in shared memory, and the gather of token rows into them.
#pragma once

#include "parts/basics.hpp"
#include "ptx/copy.hpp"
#include "ptx/number.hpp"

namespace moejit::device {

/// `Lines` runs of `Width` elements. Chunks are swizzled so that the same chunk of eight lines covers all the banks; at
/// a width of 64 this is the hardware's 128-byte swizzle. With `ByFours`, so do four adjacent chunks of two lines.
template <int Lines, int Width, bool ByFours = false>
struct SharedTile {
  static constexpr u32 chunks = Width / 8;
  static_assert((chunks & (chunks - 1)) == 0);
  Chunk data[Lines * chunks];

  MOEJIT_DEVICE Chunk* at(u32 line, u32 chunk) { return &data[index_of(line, chunk)]; }

  static constexpr u32 index_of(u32 line, u32 chunk) {
    const u32 twist = chunks < 8 ? line * chunks / 8 % chunks : ByFours ? line % 2 * 4 + line % 8 / 2 : line % 8;
    return line * chunks + (chunk ^ twist);
  }

  /// The pattern repeats every 8 lines: at(line + more, c) is offset_of(more) bytes past at(line + more % 8, c).
  static constexpr u32 offset_of(u32 more) { return more / 8 * 8 * Width * 2; }
};

/// Eight of a token's values, paired as a word of eight 4-bit weights decodes: 0 with 4, 1 with 5, and so on.
MOEJIT_DEVICE void pair_as_nibbles(u32 (&pairs)[4], const Chunk& eight) {
  MOEJIT_UNROLL
  for (int i = 0; i < 4; ++i)
    pairs[i] = ptx::permute_bytes(eight.pairs[i / 2], eight.pairs[2 + i / 2], 0x5410 + i % 2 * 0x2222);
}

/// Gathers up to `Tokens` scattered rows into tiles, `Depth` elements at a time. A line without a row is left as it
/// was: it reaches only its own column of the product, which nobody reads. The tiles of `StageDepth` are always
/// copied together, even past the rows' end.
template <int Tokens, int Depth, int Threads, int Width, int StageDepth = Depth>
class RowGather {
 public:
  /// `row_of(line)` is a row of `source`, which is `Width` wide, or -1.
  template <class RowOf>
  MOEJIT_DEVICE RowGather(Rows source, RowOf row_of) : source_(source) {
    MOEJIT_UNROLL
    for (int i = 0; i < count; ++i) rows_[i] = Tokens % step == 0 || line(i) < Tokens ? row_of(line(i)) : -1;
  }

  MOEJIT_DEVICE void copy(SharedTile<Tokens, Depth>& tile, int first_k) const {
    const u32 chunk = thread() % chunks;
    const int k = first_k + 8 * static_cast<int>(chunk);
    const bool inside = Width % StageDepth == 0 || k < Width;
    const u32 stride_bytes = 2 * static_cast<u32>(source_.stride);
    MOEJIT_UNROLL
    for (int i = 0; i < count; ++i) {
      ptx::copy_row_async<(chunks < 16 && Threads > 32)>(
          tile.at(line(0) + i * step % 8, chunk), tile.offset_of(i * step),
          ptx::advanced(source_.data + k, rows_[i], stride_bytes), rows_[i] >= 0, inside);
    }
  }

 private:
  static constexpr int chunks = Depth / 8;
  static constexpr int step = Threads / chunks;
  static constexpr int count = ceil_div(Tokens, step);

  static MOEJIT_DEVICE u32 thread() { return static_cast<u32>(ptx::thread_index()) % Threads; }
  static MOEJIT_DEVICE int line(int i) { return static_cast<int>(thread() / chunks) + i * step; }

  Rows source_;
  int rows_[count];
};

}  // namespace moejit::device
