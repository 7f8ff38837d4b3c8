// Operand tiles in shared memory, and the cp.async copies that fill them.
#pragma once

#include "parts/gemm.hpp"
#include "ptx/copy.hpp"

namespace moejit::device {

/// `Lines` runs of `Width` elements. Chunks are swizzled so that the same chunk of eight lines covers all the banks; at
/// a width of 64 this is the hardware's 128-byte swizzle.
template <int Lines, int Width>
struct SharedTile {
  static constexpr u32 chunks = Width / 8;
  static_assert((chunks & (chunks - 1)) == 0);
  Chunk data[Lines * chunks];

  MOEJIT_DEVICE Chunk* at(u32 line, u32 chunk) {
    const u32 twist = chunks >= 8 ? line % 8 : line * chunks / 8 % chunks;
    return &data[line * chunks + (chunk ^ twist)];
  }

  /// The pattern repeats every 8 lines: at(line + more, c) is offset_of(more) bytes past at(line + more % 8, c).
  static constexpr u32 offset_of(u32 more) { return more / 8 * 8 * Width * 2; }
};

/// `Rows` weight rows by `Depth`. Parted gate and up rows alternate in runs of `Run`.
template <class G, int Rows, int Depth, int Run>
struct WeightTile {
  static constexpr int depth = Depth;
  union {
    SharedTile<Rows, Depth> along_depth;
    SharedTile<Depth, Rows> along_rows;
  };

  template <class S>
  MOEJIT_DEVICE auto& lines_of() {
    if constexpr (S::transposed) {
      return along_rows;
    } else {
      return along_depth;
    }
  }

  template <class S>
  static constexpr u32 row_of(u32 half, u32 column) {
    return S::parted ? (column / Run * 2 + half) * Run + column % Run : column * G::halves + half;
  }

  /// Issued by `Threads` threads, a power of two. Past the edges of the weights it copies zeros.
  template <int Threads, class S>
  MOEJIT_DEVICE void copy(S /*storage*/, const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    constexpr u32 chunks = (S::transposed ? Rows : Depth) / 8;
    constexpr u32 lines = S::transposed ? Depth : Rows;
    constexpr u32 step = Threads / chunks;
    static_assert(step > 0 && lines % step == 0);
    constexpr bool ragged_slice = G::Layer::shared_intermediate % G::Layer::intermediate != 0;
    constexpr bool ragged_columns = G::columns * G::halves % Rows != 0 || (G::up && ragged_slice);
    constexpr bool ragged_depth = G::depth % Depth != 0 || (!G::up && ragged_slice);

    const ExpertWeights weights = expert_weights<G, S>(args, expert);
    const auto column_of = [](u32 row) {
      return static_cast<int>(S::parted ? row / (2 * Run) * Run + row % Run : row);
    };
    const auto offset_of = [&](u32 row, int first_column, int k) {
      const int column = first_column + column_of(row);
      const i64 half = S::parted && row / Run % 2 == 1 ? weights.half_stride : 0;
      return half + (S::transposed ? i64{k} * weights.line_stride + column : i64{column} * weights.line_stride + k);
    };

    // A thread's lines differ only in bits above its first line's, so their offsets add, and fold to constants.
    const u32 thread = static_cast<u32>(ptx::thread_index()) % Threads;
    const u32 line = thread / chunks;
    const u32 chunk = thread % chunks;
    const u32 row = S::transposed ? 8 * chunk : line;
    const int k = first_k + static_cast<int>(S::transposed ? line : 8 * chunk);
    const int first_column = weight_tile * column_of(Rows);
    auto& tile = lines_of<S>();
    const u16* source = weights.data + offset_of(row, first_column, k);
    MOEJIT_UNROLL
    for (u32 more = 0; more < lines; more += step) {
      const u32 more_rows = S::transposed ? 0 : more;
      const int more_k = S::transposed ? static_cast<int>(more) : 0;
      const bool inside = (!ragged_columns || first_column + column_of(row) + column_of(more_rows) < weights.columns) &&
                          (!ragged_depth || k + more_k < weights.depth);
      ptx::copy_async(tile.at(line + more % 8, chunk), tile.offset_of(more), source + offset_of(more_rows, 0, more_k),
                      inside, policy);
    }
  }
};

/// Gathers up to `Tokens` scattered rows into tiles, `Depth` elements at a time. A line without a row is left as it
/// was: it reaches only its own column of the product, which nobody reads.
template <class Layer, int Tokens, int Depth, int Threads>
class RowGather {
 public:
  /// `row_of(line)` is a row of the input for the up GEMM or of the activations for the down GEMM, or -1.
  template <class RowOf>
  MOEJIT_DEVICE RowGather(const Params& params, bool up, RowOf row_of)
      : source_(up ? params.args.input : Rows{params.scratch.activations, Layer::intermediate}),
        depth_(up ? Layer::hidden : Layer::intermediate) {
    MOEJIT_UNROLL
    for (int i = 0; i < count; ++i) rows_[i] = Tokens % step == 0 || line(i) < Tokens ? row_of(line(i)) : -1;
  }

  MOEJIT_DEVICE void copy(SharedTile<Tokens, Depth>& tile, int first_k) const {
    const u32 chunk = thread() % chunks;
    const int k = first_k + 8 * static_cast<int>(chunk);
    const bool inside = (Layer::hidden % Depth == 0 && Layer::intermediate % Depth == 0) || k < depth_;
    const u32 stride_bytes = 2 * static_cast<u32>(source_.stride);
    MOEJIT_UNROLL
    for (int i = 0; i < count; ++i) {
      ptx::copy_row_async(tile.at(line(0) + i * step % 8, chunk), tile.offset_of(i * step), source_.data + k, rows_[i],
                          stride_bytes, inside);
    }
  }

 private:
  static constexpr int chunks = Depth / 8;
  static constexpr int step = Threads / chunks;
  static constexpr int count = ceil_div(Tokens, step);

  static MOEJIT_DEVICE u32 thread() { return static_cast<u32>(ptx::thread_index()) % Threads; }
  static MOEJIT_DEVICE int line(int i) { return static_cast<int>(thread() / chunks) + i * step; }

  Rows source_;
  int depth_;
  int rows_[count];
};

}  // namespace moejit::device
