// Stages of quantised weights that another library laid out, read in place. Like a packed tile, each is read as
// the fragments of 16 rows by 64 of K. Their codes come by cp.async or TMA, and the terms of their groups by cp.async.
// Their integer codes are unsigned.
#pragma once

#include "parts/decode.hpp"
#include "parts/shared_tile.hpp"
#include "parts/term_runs.hpp"
#include "parts/tile_rows.hpp"
#include "ptx/mma.hpp"

namespace moejit::device {

/// 16 of a tile's rows, as one half of 32. The compiler then sees what the two halves' loads share.
struct RowBlock {
  u32 pair;
  u32 half;

  constexpr RowBlock(u32 pair_index, u32 half_index) : pair(pair_index), half(half_index) {}
  constexpr RowBlock(u32 first_row) : RowBlock(first_row / 32, first_row / 16 % 2) {}
  [[nodiscard]] constexpr u32 first_row() const { return 32 * pair + 16 * half; }
};

template <class G, int Rows, int Depth>
class ForeignTile : public TileRows<G, Rows, Depth, 16> {
 public:
  static constexpr int span = 64;
  static constexpr int terms = terms_of<typename G::Layer>;

 protected:
  using Layer = typename G::Layer;
  using P = Pairs<Layer::dtype>;
  static constexpr Packing packing = packing_of<Layer>;
  static constexpr int bits = packing.code_bits();
  static constexpr int group_size = packing.group_depth() > 0 ? packing.group_depth() : G::depth;
  static constexpr int groups = G::depth / group_size;
  static constexpr int tile_groups = groups > 1 ? ceil_div(Depth, group_size) : 1;

  /// Of `k` past a multiple of `span`. Kept apart, the two let the compiler see which fragments share a group.
  static constexpr u32 tile_group(u32 first_k, u32 k) {
    return tile_groups > 1 ? first_k / group_size + k / group_size : 0;
  }

  /// Calls `work(i)` for this thread's share of `Count` items.
  template <int Threads, int Count, int Unrolled = Count, class Work>
  static MOEJIT_DEVICE void share(Work work) {
    MOEJIT_UNROLL_BY(Unrolled)
    for (int first = 0; first < Count; first += Threads) {
      const u32 i = static_cast<u32>(first) + static_cast<u32>(ptx::thread_index()) % Threads;
      if (Count % Threads == 0 || static_cast<int>(i) < Count) work(i);
    }
  }

  /// Each half has a zero point at the bottom, and a scale.
  struct Terms {
    u32 scales;
    u32 zeros;
  };

  /// Each half of `codes` has its code in the first byte, where `Mask` says for 4 bits.
  template <u32 Mask>
  static MOEJIT_DEVICE u32 dequantize(u32 codes, const Terms& found, int term) {
    constexpr u32 mask = bits == 4 ? Mask : 0x00FF00FF;
    constexpr int serving = Layer::indexed_groups || mask != P::both(mask & 0xFF) ? each_its_own : 0;
    const u32 scales = found.scales;
    if constexpr (packing.is_integer()) {
      return integer_weights<Layer, mask>(codes, found.zeros & P::both((1 << bits) - 1), scales, term, serving);
    } else if constexpr (Layer::weights == WeightFormat::fp8_group) {
      // Here and for nvfp4, vLLM has folded the exponent's correction into its scales.
      return P::multiply(P::tiny_from_e4m3(codes, 0, 2), scales);
    } else {
      constexpr int place = Mask & 1 ? 0 : 4;
      const u32 tiny =
          P::from_e2m1(ptx::mask_or(codes << (12 - place), P::signs, codes << (6 - place) & P::both(0x1C0)), 0);
      return Layer::weights == WeightFormat::mxfp4 ? mxfp4_weights<Layer>(tiny, scales, serving)
                                                   : P::multiply(tiny, scales);
    }
  }
};

/// Marlin keeps each 16 of K as one run, in which a lane has adjacent words for its four blocks of every 64 columns.
template <class G, int Rows, int Depth>
class MarlinTile : public ForeignTile<G, Rows, Depth> {
  using Base = ForeignTile<G, Rows, Depth>;
  using Base::bits, Base::groups, Base::tile_groups;
  using typename Base::Layer, typename Base::P, typename Base::Terms;
  static_assert(Rows % 64 == 0);

 public:
  /// Each step fetches its own terms, so a stage is always the holder of those that it reads.
  static constexpr int terms_depth = Depth;
  Chunk codes[Depth / 16][Rows * bits / 8];

  template <int Threads, class S>
  MOEJIT_DEVICE void copy(const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    copy_lines<Threads, G::depth / 16>(codes, args.gate_up, expert, weight_tile, first_k / 16, policy);
    copy_terms<Threads>(args.group_terms, expert, weight_tile, first_k, policy);
  }

  template <int Threads>
  MOEJIT_DEVICE void copy_terms(const GroupTerms& all, int expert, int weight_tile, int first_k, u64 policy) {
    const int first_group = first_k / Base::group_size;
    if constexpr (Layer::indexed_groups) {
      if (ptx::thread_index() % Threads == 0) origin_ = {all, expert, weight_tile * Rows, first_k};
    } else {
      copy_lines<Threads, groups>(scales_, all.scales, expert, weight_tile, first_group, policy);
      if constexpr (Layer::zero_points)
        copy_lines<Threads, groups>(zeros_, all.zeros, expert, weight_tile, first_group, policy);
    }
  }

  template <class S>
  MOEJIT_DEVICE void load(u32 (&a)[4][4], RowBlock block, u32 first_k, int term) {
    const auto lane = static_cast<u32>(lane_index());
    MOEJIT_UNROLL
    for (u32 step = 0; step < 4; ++step) {
      // A warp reads two blocks, so one load of 32 rows' words serves both calls.
      struct alignas(2 * bits) Words {
        u32 of[bits / 2];
      };
      const u32 k = first_k + 16 * step;
      const u32 group = Base::tile_group(first_k, 16 * step);
      const Words words =
          reinterpret_cast<const Words*>(codes[k / 16])[block.pair / 2 * 64 + 2 * lane + block.pair % 2];
      MOEJIT_UNROLL
      for (u32 fragment = 0; fragment < 4; ++fragment) {
        const u32 lower = fragment % 2;
        const u32 later = fragment / 2;
        const u32 pair = bits == 4 ? words.of[block.half] >> 8 * lower : words.of[2 * block.half + lower] >> 8 * later;
        const u32 row = block.first_row() + 8 * lower + lane / 4;
        const Terms found = Layer::indexed_groups ? indexed_terms(row, k + 8 * later + 2 * (lane % 4))
                                                  : terms_in(scales_[group], zeros_[group], row, groups == 1);
        a[step][fragment] = later == 0 ? Base::template dequantize<0x000F000F>(pair, found, term)
                                       : Base::template dequantize<0x00F000F0>(pair, found, term);
      }
    }
  }

 private:
  /// From an array of [E, AllLines, N].
  template <int Threads, int AllLines, int Lines, int Chunks>
  static MOEJIT_DEVICE void copy_lines(Chunk (&to)[Lines][Chunks], const void* array, int expert, int weight_tile,
                                       int first_line, u64 policy) {
    constexpr int column_bits = 128 * Chunks / Rows;
    constexpr i64 line_bytes = i64{G::columns} * column_bits / 8;
    const u8* first =
        static_cast<const u8*>(array) + (i64{expert} * AllLines + first_line) * line_bytes + weight_tile * Chunks * 16;
    Base::template share<Threads, Lines * Chunks>([&](u32 i) {
      const bool inside =
          (G::columns % Rows == 0 || weight_tile * Rows + i % Chunks * 128 / column_bits < G::columns) &&
          (G::depth % Depth == 0 || first_line + static_cast<int>(i / Chunks) < AllLines);
      ptx::copy_async<false>(&to[0][0] + i % Threads, i / Threads * Threads * 16,
                             first + (i / Chunks * line_bytes + i % Chunks * 16), inside, policy);
    });
  }

  /// One column's scale and zero, twice each, from a group's line of them.
  static MOEJIT_DEVICE Terms terms_in(const void* scales, const void* zeros, u32 column, bool only_group) {
    const u32 place = column / 64 * 64 + column % 8 * 8 + column % 64 / 8;
    if constexpr (Base::packing.scale_bytes() == 1) {
      return {byte_scale(static_cast<const u32*>(scales)[place / 4], place % 2 * 2 + place / 2 % 2), 0};
    }
    const u32 scale_place = only_group ? marlin_channel_place(column) : place;
    Terms found{P::spread(static_cast<const u32*>(scales)[scale_place / 2] >> 16 * (scale_place % 2), 0), 0};
    if constexpr (Layer::zero_points) {
      constexpr u32 per_word = 32 / bits;
      const u32 field = place % per_word / 2 + per_word / 2 * (place % 2);
      found.zeros = P::spread(static_cast<const u32*>(zeros)[place / per_word] >> bits * field, 0);
    }
    return found;
  }

  /// An nvfp4 scale is the top of an fp16 without its sign.
  static MOEJIT_DEVICE u32 byte_scale(u32 bytes, u32 which) {
    if constexpr (Layer::weights == WeightFormat::mxfp4)
      return P::from_e8m0(ptx::permute_bytes(bytes, 0, 0x4040 + 0x101 * which));
    const u32 as_fp16 = P::both(bytes >> 8 * which & 0xFF) << 7;
    const float scale = element_of<Type::fp16>(as_fp16, 0) * 0x1p112F;
    return P::bf16 ? ptx::pack<Type::bf16>(scale, scale) : as_fp16;
  }

  /// A shard of a reordered K has groups of any length, so each of a pair of weights looks its own up, through L1.
  [[nodiscard]] MOEJIT_DEVICE Terms indexed_terms(u32 row, u32 k) const {
    const GroupTerms& all = origin_.terms;
    const u32 column = smaller<u32>(origin_.column + row, G::columns - 1);
    const int* index = all.index + i64{origin_.expert} * G::depth + smaller<u32>(origin_.k + k, G::depth - 2);
    Terms each[2];
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const i64 line = i64{origin_.expert} * all.groups + (is_index(index[i], all.groups) ? index[i] : 0);
      each[i] = terms_in(all.scales + line * G::columns,
                         static_cast<const u8*>(all.zeros) + line * (G::columns * bits / 8), column, all.groups == 1);
    }
    return {ptx::permute_bytes(each[0].scales, each[1].scales, 0x5410),
            ptx::permute_bytes(each[0].zeros, each[1].zeros, 0x5410)};
  }

  struct Origin {
    GroupTerms terms;
    int expert, column, k;
  };

  Chunk scales_[tile_groups][Rows * Base::packing.scale_bytes() / 16];
  Chunk zeros_[tile_groups][Layer::zero_points ? Rows * bits / 128 : 1];
  Origin origin_;
};

/// moe_wna16 keeps a column's codes as one run of bytes, and its scales as another. Each column's scales are a request
/// of their own, so a tile may fetch those of `Window` groups, for the next tiles along K as well.
template <class G, int Rows, int Depth, bool MayPermute, int Window>
class Wna16Tile : public ForeignTile<G, Rows, Depth> {
  using Base = ForeignTile<G, Rows, Depth>;
  using Base::bits, Base::groups, Base::tile_groups;
  using typename Base::Layer, typename Base::P, typename Base::Terms;
  static constexpr u32 chunks = Depth * bits / 128;
  static constexpr int window = groups > 1 ? larger(Window, tile_groups) : 1;

 public:
  /// In K's own order a lane needs one byte of every word, so it has to load them all.
  static constexpr bool permutes_k = MayPermute && bits == 4;
  static constexpr KOrder k_order = permutes_k ? KOrder::nibbles : KOrder::natural;
  /// How much of K one call of `copy_terms` serves.
  static constexpr int terms_depth = Base::group_size * window;
  SharedTile<Rows, 8 * chunks> codes;

  template <int Threads, class S>
  MOEJIT_DEVICE void copy(const Args& args, int expert, int weight_tile, int first_k, u64 policy) {
    const i64 first_row = i64{expert} * G::columns + weight_tile * Rows;
    const u8* first = static_cast<const u8*>(args.gate_up) + (first_row * G::depth + first_k) * bits / 8;
    Base::template share<Threads, Rows * chunks>([&](u32 i) {
      const u32 more = i / Threads * Threads / chunks;
      ptx::copy_async<true>(codes.at(i % Threads / chunks + more % 8, i % chunks), codes.offset_of(more),
                            first + (i64{i / chunks} * (G::depth * bits / 8) + i % chunks * 16),
                            exists(weight_tile, i / chunks, first_k + i % chunks * 128 / bits), policy);
    });
    copy_terms<Threads>(args.group_terms, expert, weight_tile, first_k, policy);
    if (ptx::thread_index() % Threads == 0) words_[own_k] = first_k;
  }

  template <int Threads>
  MOEJIT_DEVICE void copy_terms(const GroupTerms& all, int expert, int weight_tile, int first_k, u64 /*policy*/) {
    const i64 first_row = i64{expert} * G::columns + weight_tile * Rows;
    const int first_group = first_k / Base::group_size;
    const int rows = G::columns % Rows == 0 ? Rows : G::columns - weight_tile * Rows;
    // A lone warp has no registers for the addresses of so many copies.
    constexpr int unrolled = Window > 0 ? 4 : Scales::copies;
    Base::template share<Threads, Scales::copies, unrolled>(
        [&](u32 i) { Scales::copy(words_, i, all.scales + first_row * groups, first_group, rows); });
    if constexpr (Layer::zero_points) {
      const u8* zeros = static_cast<const u8*>(all.zeros) + first_row * bits / 8 * groups;
      Base::template share<Threads, Zeros::copies, unrolled>(
          [&](u32 i) { Zeros::copy(words_ + first_zero, i, zeros, first_group, rows * bits / 8); });
    }
  }

  /// Those of a lane's two rows, in each group of 64 of K.
  struct SpanTerms {
    Terms of[ceil_div(Base::span, Base::group_size)][2];
  };
  /// Whether every other span has the same terms as the one before.
  static constexpr bool spans_pair_up = groups == 1 || Base::group_size % (2 * Base::span) == 0;

  /// For a tile that starts at `tile_k`, which need not be this one.
  [[nodiscard]] MOEJIT_DEVICE SpanTerms terms_of_span(RowBlock block, u32 first_k, u32 tile_k) const {
    const u32 row = 32 * block.pair + static_cast<u32>(lane_index()) / 4;
    SpanTerms found{};
    MOEJIT_UNROLL
    for (u32 i = 0; i < sizeof found / sizeof(Terms); ++i) {
      const u32 more = 16 * block.half + i % 2 * 8;
      // A tile starts at a multiple of its groups; saying so lets the compiler drop what does not vary.
      u32 group = tile_k / (Base::group_size * tile_groups) * tile_groups +
                  Base::tile_group(first_k, i / 2 * Base::group_size) % tile_groups;
      if (groups % tile_groups != 0) group = smaller<u32>(group, groups - 1);
      Terms& terms = found.of[i / 2][i % 2];
      terms.scales = P::spread(Scales::at(words_, row, more, group), 0);
      if constexpr (Layer::zero_points)
        terms.zeros =
            P::spread(Zeros::at(words_ + first_zero, row * bits / 8, more * bits / 8, group) >> row * bits % 8, 0);
    }
    return found;
  }

  template <class S>
  MOEJIT_DEVICE void load(u32 (&a)[4][4], RowBlock block, u32 first_k, int term) {
    load(a, block, first_k, term, terms_of_span(block, first_k, words_[own_k]));
  }

  MOEJIT_DEVICE void load(u32 (&a)[4][4], RowBlock block, u32 first_k, int term, const SpanTerms& all) {
    const auto lane = static_cast<u32>(lane_index());
    u32 words[4];
    if constexpr (permutes_k)
      ptx::load_matrices<false>(words, codes.at(block.first_row() + lane % 16, first_k / 32 + lane / 16));
    MOEJIT_UNROLL
    for (u32 i = 0; i < 16; ++i) {
      const u32 k = i / 2 * 8;
      // In bytes, the part that depends on the lane is the same in every stage, and costs a step no instruction.
      const auto chunk_at = [&](u32 chunk) {
        return reinterpret_cast<const Chunk*>(reinterpret_cast<const u8*>(&codes) +
                                              16 * codes.index_of(32 * block.pair + lane / 4, chunk)) +
               (16 * block.half + i % 2 * 8) * chunks;
      };
      u32 pair = 0;
      if constexpr (permutes_k) {
        pair = words[i / 8 * 2 + i % 2] >> i / 4 % 2 * 8;
      } else if constexpr (bits == 4) {
        const Chunk chunk = *chunk_at(first_k / 32 + k / 32);
        pair = ptx::permute_bytes(chunk.pairs[k / 8 % 4], 0, lane % 4 * 0x101);
      } else {
        pair = ptx::permute_bytes(
            reinterpret_cast<const u16*>(chunk_at(first_k / 16 + k / 16))[k / 8 % 2 * 4 + lane % 4], 0, 0x1100);
      }
      const Terms& found = all.of[k / Base::group_size][i % 2];
      a[i / 4][i % 4] = !permutes_k ? Base::template dequantize<0x00F0000F>(pair, found, term)
                        : i % 4 < 2 ? Base::template dequantize<0x000F000F>(pair, found, term)
                                    : Base::template dequantize<0x00F000F0>(pair, found, term);
    }
  }

 private:
  /// Whether the tile's weight at this place exists.
  static MOEJIT_DEVICE bool exists(int weight_tile, u32 row, u32 k) {
    return (G::columns % Rows == 0 || weight_tile * Rows + row < G::columns) && (G::depth % Depth == 0 || k < G::depth);
  }

  using Scales = TermRuns<u16, Rows, groups, window>;
  using Zeros = TermRuns<u8, Rows * bits / 8, groups, window>;

  static constexpr int first_zero = Scales::copies;
  static constexpr int own_k = first_zero + (Layer::zero_points ? Zeros::copies : 0);

  /// The scales, any zeros, and without a `Window` the tile's place in K. A spare word could cost a stage.
  u32 words_[own_k + (Window == 0 ? 1 : 0)];
};

/// With `MayPermute`, the reader can load its tokens in another order of K.
template <class G, int Rows, int Depth, bool MayPermute, int Window = 0>
constexpr auto foreign_tile_of() {
  if constexpr (G::Layer::weight_layout == WeightLayout::marlin) {
    return MarlinTile<G, Rows, Depth>{};
  } else {
    return Wna16Tile<G, Rows, Depth, MayPermute, Window>{};
  }
}

}  // namespace moejit::device
