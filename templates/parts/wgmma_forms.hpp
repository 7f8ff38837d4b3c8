// The three ways in which weights reach wgmma. Each form has a stage, the TMA copies that fill its weights, and the
// loop in which a warpgroup multiplies its 128 weight rows by all of a job's tokens.
#pragma once

#include "parts/decode.hpp"
#include "parts/epilogue.hpp"
#include "parts/foreign_tile.hpp"
#include "parts/stage_ring.hpp"
#include "ptx/wgmma.hpp"

namespace moejit::device {

/// A matrix with the 128-byte swizzle, whose groups of 8 lines lie `group_stride` bytes apart.
class Descriptor {
 public:
  /// The shuffle keeps ptxas from working the address out again in each step of a loop.
  MOEJIT_DEVICE explicit Descriptor(const void* tile, u32 offset = 0, u32 group_stride = 1024)
      : low_(ptx::shuffle((ptx::shared_address(tile) + offset) / 16 % (1U << 14), 0)),
        high_(group_stride / 16 | 1U << 30) {}

  /// The bits for the matrix that lies this many chunks further on.
  MOEJIT_DEVICE u64 operator+(u32 chunks) const { return u64{high_} << 32 | (low_ + chunks); }

 private:
  u32 low_;
  u32 high_;
};

/// What a warp knows of the job that it multiplies. The counts are the same in every lane.
struct Pass {
  int warp;
  int steps;
  int units;  // Of 16 tokens
  bool gated;
  bool transposed;
  bool gathered;  // cp.async wrote the tokens, through the generic proxy
};

/// A job's place in its weights' tensor map, in weights.
struct WeightOrigin {
  const TensorMap* map;
  int matrix;
  int column;
  int k;
  bool gated;
  bool transposed;
  bool shared;  // With the other block of a pair
  u64 policy;
};

/// Weights that wgmma reads from shared memory, in lines of 128 bytes.
template <class Layer, class Shape>
struct PlainWeights {
  SharedTile<64, 64> blocks[Shape::rows / 128][2];

  MOEJIT_DEVICE void fetch(const WeightOrigin& origin, int k, ptx::Barrier* full) {
    const bool parted = origin.gated && !(origin.transposed && Layer::interleaved);
    const int first_column = origin.gated && !parted ? 2 * origin.column : origin.column;
    const int along_k = (origin.k + k) / (is_bytewise(Layer::weights) ? 2 : 1);
    ptx::arrive_expecting(full, sizeof blocks);
    const auto copy_blocks = [&](auto copy_box, u32 first, u32 count) {
      MOEJIT_UNROLL
      for (u32 i = 0; i < count; ++i) {
        const u32 block = first + i;
        const int column = first_column + 64 * (parted ? block / 2 : block);
        copy_box(&blocks[block / 2][block % 2], origin.map, origin.transposed ? column : along_k,
                 origin.transposed ? along_k : column, parted ? block % 2 : 0, origin.matrix, full, origin.policy);
      }
    };
    if constexpr (Shape::blocks_per_ticket == 2) {
      constexpr u32 half = Shape::rows / 128;
      if (origin.shared) return copy_blocks(ptx::copy_box_to_both, half * ptx::rank_in_pair(), half);
    }
    copy_blocks(ptx::copy_box, 0, Shape::rows / 64);
  }

  /// A block has 16 rows for each warp. Ungated rows along K are dealt to the two blocks 8 at a time instead, which
  /// gives a warp 32 adjacent columns and so whole 64-byte stores.
  [[nodiscard]] MOEJIT_DEVICE Descriptor block_descriptor(const Pass& pass, int block) const {
    const bool dealt = !pass.transposed && !pass.gated;
    return Descriptor(blocks[pass.warp / 4], block * (dealt ? 1024 : sizeof(blocks[0][0])), dealt ? 2048 : 1024);
  }

  template <class G, class S>
  static MOEJIT_DEVICE ColumnGroups column_groups(int first_column, int warp) {
    const int first = first_column + warp / 4 * 128 / G::halves;
    if constexpr (S::parted) return {first + warp % 4 * 16, 0, 8};
    if constexpr (S::transposed) return {first + warp % 4 * 16 / G::halves, 64 / G::halves, 8};
    return {first + warp % 4 * 32, 8, 16};
  }
};

/// 16-bit weights. A stage is released as soon as it is spent, and the other warpgroup fills the gap.
template <class Layer, class Shape>
struct WideForm {
  using Sums = float[2][Shape::tokens / 2];
  using Weights = PlainWeights<Layer, Shape>;
  struct Stage {
    SharedTile<Shape::tokens, 64> tokens[Shape::slices];
    Weights weights;
  };

  template <class Ring>
  static MOEJIT_DEVICE void multiply(Sums& sums, Ring& ring, const Pass& pass) {
    const Stage& first = ring.stages[0];
    const Descriptor weights[2] = {first.weights.block_descriptor(pass, 0), first.weights.block_descriptor(pass, 1)};
    const Descriptor tokens(&first.tokens);
    // Beside transposed experts this is the shared one, whose tiles are nearly all full: one width spares compile time.
    const int units = Layer::transposed && !pass.transposed ? Shape::tokens / 16 + 1 : pass.units;
    ptx::WgmmaSums<Shape::tokens> running;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < pass.steps; ++step, ring.position.advance()) {
      const u32 offset = ring.descriptor_offset();
      ring.wait_until_full(pass.gathered);
      ptx::SharedWgmma<Layer::dtype, Shape::tokens, Layer::transposed>::start(
          running, weights[0] + offset, weights[1] + offset, tokens + offset, step > 0, units);
      ptx::wgmma_wait<0>();
      ring.release(ring.position.index);
    }
    running.read(sums);
  }
};

/// Weights that an import call has packed.
template <class Layer, class Shape>
struct PackedWeights {
  static constexpr int terms = PackedUnit<Layer>::terms;
  PackedUnit<Layer> units[Shape::rows / 16][Shape::slices];

  MOEJIT_DEVICE void fetch(const WeightOrigin& origin, int k, ptx::Barrier* full) {
    ptx::arrive_expecting(full, sizeof units);
    ptx::copy_box(units, origin.map, 0, (origin.k + k) / Packing::depth,
                  origin.column / Packing::rows * (origin.gated ? 2 : 1), origin.matrix, full, origin.policy);
  }

  template <class S>
  MOEJIT_DEVICE void load(u32 (&a)[4][4], RowBlock block, u32 first_k, int term) {
    units[2 * block.pair + block.half][first_k / Packing::depth].decode(a, term);
  }
};

template <class Layer, class Shape>
struct ForeignWeights
    : decltype(foreign_tile_of<Gemm<Layer, true>, Shape::rows, Shape::depth, Shape::permutes_k, Shape::term_window>()) {
  MOEJIT_DEVICE void fetch(const WeightOrigin& origin, int k, ptx::Barrier* full) {
    constexpr bool marlin = Layer::weight_layout == WeightLayout::marlin;
    ptx::arrive_expecting(full, sizeof this->codes);
    ptx::copy_box(&this->codes, origin.map, marlin ? 0 : k * packing_of<Layer>.code_bits() / 16,
                  marlin ? origin.column / 64 : origin.column, marlin ? k / 16 : 0, origin.matrix, full, origin.policy);
  }
};

/// Weights that are decoded in registers, a slice of 64 of K at a time. Where the sums leave room for two slices'
/// fragments, one is decoded while the other is multiplied; else only the other warpgroup fills the gaps.
template <class Layer, class Shape, class Codes>
struct DecodedForm {
  using Sums = float[2][Shape::tokens / 2];
  struct Weights : Codes {
    template <class G, class S>
    static MOEJIT_DEVICE ColumnGroups column_groups(int first_column, int warp) {
      return ColumnGroups::of_adjacent_blocks<G, S>(first_column + warp * 32 / G::halves);
    }
  };
  struct alignas(1024) Stage {
    SharedTile<Shape::tokens, 64> tokens[Shape::slices];
    Weights weights;
  };

  template <class Ring>
  static MOEJIT_DEVICE void multiply(Sums& sums, Ring& ring, const Pass& pass) {
    constexpr bool overlaps =
        Shape::slices > 1 && Shape::tokens <= 96 && Shape::resident_blocks == 1 && Codes::terms == 1;
    const Descriptor tokens(&ring.stages[0].tokens);
    u32 buffers[overlaps ? 2 : 1][2][4][4];
    ptx::WgmmaSums<Shape::tokens> running;
    int previous = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < pass.steps; ++step, ring.position.advance()) {
      Stage& stage = ring.wait_until_full(pass.gathered);
      auto load = loader(ring, stage.weights, step * Shape::depth);
      const auto start = [&](int buffer, int slice, int term) {
        u32(&fragments)[2][4][4] = buffers[buffer];
        MOEJIT_UNROLL
        for (u32 half = 0; half < 2; ++half) load(fragments[half], RowBlock(pass.warp, half), 64 * slice, term);
        ptx::RegisterWgmma<Layer::dtype, Shape::tokens>::start(
            running, fragments, tokens + (ring.descriptor_offset() + slice * u32{sizeof stage.tokens[0] / 16}),
            step + slice + term > 0, pass.units);
        ptx::wgmma_wait<overlaps ? 1 : 0>();
      };
      if constexpr (overlaps) {
        MOEJIT_UNROLL_BY(unrolled)
        for (int slice = 0; slice < Shape::slices; slice += 2) {
          start(0, slice, 0);
          if (slice == 0 && step > 0) ring.release(previous);
          start(1, slice + 1, 0);
        }
        previous = ring.position.index;
      } else {
        MOEJIT_UNROLL_BY(unrolled)
        for (u32 i = 0; i < Shape::slices * Codes::terms; ++i) start(0, i / Codes::terms, i % Codes::terms);
        ring.release(ring.position.index);
      }
    }
    if constexpr (overlaps) {
      ptx::wgmma_wait<0>();
      ring.release(previous);
    }
    running.read(sums);
  }

 private:
  static constexpr bool wna16 = Layer::weight_layout == WeightLayout::wna16;
  /// Two of wna16's slices can then share the work on their scales and addresses. With only one width, and so no jump
  /// between the products, ptxas would serialise them.
  static constexpr int unrolled = wna16 && Codes::terms == 1 && Shape::tokens > 16 ? 2 : 1;

  template <class Ring>
  static MOEJIT_DEVICE auto loader(Ring& ring, Weights& weights, u32 tile_k) {
    if constexpr (wna16) {
      struct Kept {
        typename Codes::SpanTerms of_half[2];
      };
      return [&weights, &holder = ring.holder_of_terms(tile_k), tile_k, kept = Kept{}](auto& a, RowBlock block, u32 k,
                                                                                       int term) mutable {
        if (!Codes::spans_pair_up || k % 128 == 0) kept.of_half[block.half] = holder.terms_of_span(block, k, tile_k);
        weights.load(a, block, k, term, kept.of_half[block.half]);
      };
    } else {
      return [&weights](auto&&... place) { weights.template load<void>(place...); };
    }
  }
};

/// 8-bit weights and tokens. Each product over 128 of K is scaled and added in fp32, both because the scales change
/// there and because the tensor cores keep only about 14 bits of an FP8 sum. Here the tokens take the MMA's side that
/// steps by 64: a lane then has two tokens' scales to apply, where it would have 32.
template <class Layer, class Shape>
struct ByteForm {
  using Weights = PlainWeights<Layer, Shape>;
  static constexpr int blocks = ceil_div(Shape::tokens, 64);
  using Sums = float[blocks][64];
  /// With fewer than 64 tokens the MMA reads on into the weights, for rows that nobody uses.
  struct alignas(1024) Stage {
    SharedTile<Shape::tokens, 64> tokens[Shape::slices];
    Weights weights;
    float token_scales[64 * blocks];
    alignas(8) float block_scales[Shape::rows / 128][2];
  };

  template <class Ring>
  static MOEJIT_DEVICE void multiply(Sums& sums, Ring& ring, const Pass& pass) {
    const Descriptor weights(ring.stages[0].weights.blocks[pass.warp / 4]);
    const Descriptor tokens(&ring.stages[0].tokens);
    const u32 first_token = pass.warp % 4 * 16 + fresh_lane_index() / 4;
    const auto step = [&](bool first) {
      const Stage& stage = ring.wait_until_full(pass.gathered);
      const u32 offset = ring.descriptor_offset();
      MOEJIT_UNROLL
      for (int block = 0; block < blocks; ++block) {
        if (block > 0 && pass.units <= 4) break;
        u32 product[64];
        ptx::ByteWgmma<byte_type<Layer>>::start(product, tokens + (offset + 512 * block), weights + offset);
        float scales[2][2];
        MOEJIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float block_scale =
              Layer::weights == WeightFormat::fp8_block ? stage.block_scales[pass.warp / 4][i / 2] : 1.0F;
          scales[i / 2][i % 2] = block_scale * stage.token_scales[64 * block + first_token + i % 2 * 8];
        }
        ptx::wgmma_wait<0>();
        MOEJIT_UNROLL
        for (int i = 0; i < 64; ++i) {
          ptx::pin_register(product[i]);
          const float value =
              is_fp8(Layer::weights) ? ptx::bits_float(product[i]) : static_cast<float>(static_cast<int>(product[i]));
          sums[block][i] = scales[i / 32][i / 2 % 2] * value + (first ? -0.0F : sums[block][i]);
        }
      }
      ring.release(ring.position.index);
      ring.position.advance();
    };
    step(true);
    MOEJIT_NO_UNROLL
    for (int done = 1; done < pass.steps; ++done) step(false);
  }
};

template <class Layer, class Shape>
constexpr auto form_of() {
  if constexpr (Layer::weight_layout != WeightLayout::own) {
    return DecodedForm<Layer, Shape, ForeignWeights<Layer, Shape>>{};
  } else if constexpr (is_packed(Layer::weights)) {
    return DecodedForm<Layer, Shape, PackedWeights<Layer, Shape>>{};
  } else if constexpr (is_bytewise(Layer::weights)) {
    return ByteForm<Layer, Shape>{};
  } else {
    return WideForm<Layer, Shape>{};
  }
}

}  // namespace moejit::device
