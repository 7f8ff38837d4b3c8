// One stage of weights for the mma.sync kernels: how cp.async fills it, and how a warp reads 16 rows of it as
// fragments. A weight format is one of these tiles and a decoder; the kernels do not know which they have.
#pragma once

#include "parts/decode.hpp"
#include "parts/foreign_tile.hpp"
#include "parts/shared_tile.hpp"
#include "parts/tile_rows.hpp"
#include "ptx/mma.hpp"

namespace moejit::device {

/// 16-bit or 8-bit weights, as the engine keeps them.
template <class G, int Rows, int Depth, int Run>
class PlainTile : public TileRows<G, Rows, Depth, Run> {
  using Layer = typename G::Layer;
  using Base = TileRows<G, Rows, Depth, Run>;
  static constexpr int bytes = is_bytewise(Layer::weights) ? 1 : 2;

 public:
  static constexpr int span = bytes == 1 ? 64 : 32;  ///< The K that `load` reads
  static constexpr KOrder k_order = bytes == 1 ? KOrder::bytes : KOrder::natural;
  static constexpr int terms = 1;

  /// Issued by `Threads` threads, a power of two. Past the edges of the weights it copies zeros.
  template <int Threads, class S>
  MOEJIT_DEVICE void copy(const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    auto& tile = lines_of<S>();
    constexpr u32 chunks = (S::transposed ? Rows : Depth) * bytes / 16;
    constexpr u32 lines = S::transposed ? Depth : Rows;
    constexpr u32 step = Threads / chunks;
    static_assert(step > 0 && lines % step == 0);

    const typename G::Window window = G::window(expert);
    const auto offset_of = [&](u32 row, int first_column, int k) {
      const i64 column = first_column + Base::template column_of<S>(row);
      const int half = Base::template half_of<S>(row);
      if (S::transposed) return bytes * ((i64{k} * G::halves + half) * G::columns + column);
      const bool alternates = G::gated && Layer::interleaved && !window.shared;
      return bytes * ((alternates ? 2 * column + half : half * window.all_columns + column) * window.all_depth + k);
    };

    // A thread's lines differ only in bits above its first line's, so their offsets add, and fold to constants.
    const u32 thread = static_cast<u32>(ptx::thread_index()) % Threads;
    const u32 line = thread / chunks;
    const u32 chunk = thread % chunks;
    const u32 row = S::transposed ? 8 * chunk : line;
    const int k = first_k + static_cast<int>(S::transposed ? line : 16 / bytes * chunk);
    const int first_column = weight_tile * Base::template column_of<S>(Rows);
    const int columns_left = window.columns * (S::mixed ? 2 : 1) - first_column - Base::template column_of<S>(row);
    const u8* source =
        G::matrix_of(args, window) + offset_of(row, window.first_column + first_column, window.first_k + k);
    MOEJIT_UNROLL
    for (u32 more = 0; more < lines; more += step) {
      const u32 more_rows = S::transposed ? 0 : more;
      const int more_k = S::transposed ? static_cast<int>(more) : 0;
      const bool inside = (!Base::ragged_columns || Base::template column_of<S>(more_rows) < columns_left) &&
                          (!Base::ragged_depth || k + more_k < window.depth);
      ptx::copy_async<(!S::transposed && chunks < 16)>(tile.at(line + more % 8, chunk), tile.offset_of(more),
                                                       source + offset_of(more_rows, 0, more_k), inside, policy);
    }
  }

  template <class S>
  MOEJIT_DEVICE void load(u32 (&a)[span / 16][4], u32 first_row, u32 first_k, int /*term*/) {
    const auto lane = static_cast<u32>(lane_index());
    MOEJIT_UNROLL
    for (u32 i = 0; i < 2; ++i) {
      if constexpr (bytes == 2) {
        const u32 row = first_row + lane / 8 % 2 * 8;
        const u32 chunk = first_k / 8 + 2 * i + lane / 16;
        ptx::load_matrices<S::transposed>(a[i], S::transposed ? lines_of<S>().at(8 * chunk + lane % 8, row / 8)
                                                              : lines_of<S>().at(row + lane % 8, chunk));
      } else {
        const Chunk sixteen = *along_depth_.at(first_row + 8 * i + lane / 4, first_k / 16 + lane % 4);
        MOEJIT_UNROLL
        for (int pair = 0; pair < 8; ++pair) {
          a[pair / 2][pair % 2 * 2 + i] =
              Pairs<Layer::dtype>::template from_bytes<byte_type<Layer>>(sixteen.pairs[pair / 2], pair % 2);
        }
      }
    }
  }

 private:
  template <class S>
  MOEJIT_DEVICE auto& lines_of() {
    if constexpr (S::transposed) {
      return along_rows_;
    } else {
      return along_depth_;
    }
  }

  union {
    SharedTile<Rows, Depth * bytes / 2, bytes == 1> along_depth_;
    OneOf<Layer::transposed, SharedTile<Depth * bytes / 2, Rows>, u8> along_rows_;
  };
};

/// Weights that an import call has packed.
template <class G, int Rows, int Depth>
class PackedTile : public TileRows<G, Rows, Depth, Packing::rows> {
  using Base = TileRows<G, Rows, Depth, Packing::rows>;
  static constexpr Packing packing = packing_of<typename G::Layer>;

 public:
  static constexpr int span = Packing::depth;
  static constexpr int terms = PackedUnit<typename G::Layer>::terms;

  /// The units of 16 rows are one run of memory, which one warp copies.
  template <int Threads, class S>
  MOEJIT_DEVICE void copy(const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    constexpr int run_bytes = sizeof(units_[0]);
    const typename G::Window window = G::window(expert);
    const int lane_offset = 16 * lane_index();
    const int bytes_left = ceil_div(window.depth - first_k, span) * packing.unit_bytes() - lane_offset;
    MOEJIT_UNROLL
    for (u32 more = 0; more < Rows / 16; more += Threads / 32) {
      const u32 block = more + static_cast<u32>(warp_index()) % (Threads / 32);
      const int column = weight_tile * Base::template column_of<S>(Rows) + Base::template column_of<S>(16 * block);
      const u8* source = G::matrix_of(args, window) + lane_offset +
                         packing.unit_offset(G::halves, window.all_depth, Base::template half_of<S>(16 * block),
                                             window.first_column + column, window.first_k + first_k);
      MOEJIT_UNROLL
      for (int offset = 0; offset < run_bytes; offset += 512) {
        const bool inside =
            (!Base::ragged_columns || column < window.columns) && (!Base::ragged_depth || offset < bytes_left);
        if (offset + 512 > run_bytes && offset + lane_offset >= run_bytes) break;
        ptx::copy_async<true>(reinterpret_cast<u8*>(units_[block]) + lane_offset, offset, source + offset, inside,
                              policy);
      }
    }
  }

  template <class S>
  MOEJIT_DEVICE void load(u32 (&a)[4][4], u32 first_row, u32 first_k, int term) {
    units_[first_row / 16][first_k / span].decode(a, term);
  }

 private:
  PackedUnit<typename G::Layer> units_[Rows / 16][Depth / span];
};

template <class G, int Rows, int Depth, int Run>
constexpr auto code_tile_of() {
  if constexpr (G::Layer::weight_layout != WeightLayout::own) {
    return foreign_tile_of<G, Rows, Depth, true>();
  } else if constexpr (is_packed(G::Layer::weights)) {
    return PackedTile<G, Rows, Depth>{};
  } else {
    return PlainTile<G, Rows, Depth, Run>{};
  }
}

template <int Count, int Rows>
struct TileScales {
  alignas(16) float scales[Count][Rows];
};
template <int Rows>
struct TileScales<0, Rows> {};

/// With `Scaled` it also holds each row's fp32 scales, for sums that change scale before the epilogue.
template <class G, int Rows, int Depth, int Run, bool Scaled>
struct WeightTile : decltype(code_tile_of<G, Rows, Depth, Run>()),
                    TileScales<!Scaled           ? 0
                               : G::block_scaled ? ceil_div(Depth, scale_block)
                                                 : 1,
                               Rows> {
  using Codes = decltype(code_tile_of<G, Rows, Depth, Run>());
  static constexpr int depth = Depth;
  static constexpr bool scaled = Scaled;
  static constexpr int scale_depth = G::block_scaled ? smaller(Depth, scale_block) : Depth;

  template <int Threads, class S>
  MOEJIT_DEVICE void fill(S /*storage*/, const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    Codes::template copy<Threads, S>(args, expert, weight_tile, first_k, policy);
    if constexpr (Scaled) {
      constexpr u32 count = Depth / scale_depth * Rows;
      MOEJIT_UNROLL
      for (u32 first = 0; first < count; first += Threads) {
        const u32 index = first + static_cast<u32>(ptx::thread_index()) % Threads;
        if (count % Threads != 0 && index >= count) break;
        const int column =
            weight_tile * Codes::template column_of<S>(Rows) + Codes::template column_of<S>(index % Rows);
        const float* scale = G::scale_address(args, expert, Codes::template half_of<S>(index % Rows), column,
                                              first_k + static_cast<int>(index / Rows) * scale_depth);
        ptx::copy_word_async(&this->scales[index / Rows][index % Rows], scale, scale != nullptr);
      }
    }
  }
};

}  // namespace moejit::device
