// The three ways in which weights reach wgmma. Each form has a stage, the TMA copies that fill its weights, and the
// loop in which a warpgroup multiplies its 128 weight rows, as two blocks of 64, by all of a job's tokens.
#pragma once

#include "parts/decode.hpp"
#include "parts/epilogue.hpp"
#include "parts/foreign_tile.hpp"
#include "parts/job_queue.hpp"
#include "ptx/wgmma.hpp"

namespace moejit::device {

/// A matrix with the 128-byte swizzle, whose groups of 8 lines lie `group_stride` bytes apart.
MOEJIT_DEVICE u64 descriptor(const void* tile, u32 offset = 0, u32 group_stride = 1024) {
  return u64{group_stride / 16 | 1U << 30} << 32 | (ptx::shared_address(tile) + offset) / 16 % (1U << 14);
}

/// A job's place in its weights' tensor map, in weights.
struct WeightOrigin {
  const TensorMap* map;
  int matrix;
  int column;
  int k;
  bool gated;
  bool transposed;
  u64 policy;
};

/// Stages, each with a barrier that says it is full and one that says it may be filled again.
template <class Stage, int Stages>
struct StageRing {
  using Position = RingPosition<Stages>;
  Stage* stages;
  ptx::Barrier* full;
  ptx::Barrier* empty;
  Position position;

  MOEJIT_DEVICE Stage& wait_until_full() {
    ptx::wait_for_phase(&full[position.index], position.parity);
    return stages[position.index];
  }
  MOEJIT_DEVICE Stage& wait_until_empty() {
    ptx::wait_for_phase(&empty[position.index], position.parity ^ 1);
    return stages[position.index];
  }
  [[nodiscard]] MOEJIT_DEVICE ptx::Barrier* filling() const { return &full[position.index]; }
  /// What turns a descriptor in the first stage into the one in this stage.
  [[nodiscard]] MOEJIT_DEVICE u32 descriptor_offset() const { return position.index * u32{sizeof(Stage) / 16}; }
  MOEJIT_DEVICE void release(int index) { arrive_as_warp(&empty[index]); }
};

/// What a warp knows of the job that it multiplies. The counts are the same in every lane.
struct Pass {
  int warp;
  int steps;
  int units;  // Of 16 tokens
  bool gated;
  bool gathered;  // cp.async wrote the tokens, through the generic proxy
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
    MOEJIT_UNROLL
    for (int block = 0; block < Shape::rows / 64; ++block) {
      const int column = first_column + 64 * (parted ? block / 2 : block);
      ptx::copy_box(&blocks[block / 2][block % 2], origin.map, origin.transposed ? column : along_k,
                    origin.transposed ? along_k : column, parted ? block % 2 : 0, origin.matrix, full, origin.policy);
    }
  }

  /// A block has 16 rows for each warp. Ungated rows along K are dealt to the two blocks 8 at a time instead, which
  /// gives a warp 32 adjacent columns and so whole 64-byte stores.
  [[nodiscard]] MOEJIT_DEVICE u64 block_descriptor(const Pass& pass, bool transposed, int block) const {
    const bool dealt = !transposed && !pass.gated;
    return descriptor(blocks[pass.warp / 4], block * (dealt ? 1024 : sizeof(blocks[0][0])), dealt ? 2048 : 1024);
  }

  template <class G, class S>
  static MOEJIT_DEVICE ColumnGroups column_groups(int first_column, int warp) {
    const int first = first_column + warp / 4 * 128 / G::halves;
    if constexpr (S::parted) return {first + warp % 4 * 16, 0, 8};
    if constexpr (S::transposed) return {first + warp % 4 * 16 / G::halves, 64 / G::halves, 8};
    return {first + warp % 4 * 32, 8, 16};
  }
};

/// 16-bit weights. One stage's instructions are still running when the next one's start.
template <class Layer, class Shape>
struct WideForm {
  using Weights = PlainWeights<Layer, Shape>;
  struct Stage {
    SharedTile<Shape::tokens, 64> tokens[Shape::slices];
    Weights weights;
  };

  template <bool Transposed, class Ring>
  static MOEJIT_DEVICE void multiply(float (&sums)[2][Shape::tokens / 2], Ring& ring, const Pass& pass) {
    const Stage& first = ring.stages[0];
    const u64 weights[2] = {first.weights.block_descriptor(pass, Transposed, 0),
                            first.weights.block_descriptor(pass, Transposed, 1)};
    // Beside transposed experts this is the shared one, whose tiles are nearly all full: one width spares compile time.
    const int units = Layer::transposed && !Transposed ? Shape::tokens / 16 : pass.units;
    int previous = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < pass.steps; ++step, ring.position.advance()) {
      const u32 offset = ring.descriptor_offset();
      ring.wait_until_full();
      if (pass.gathered) ptx::fence_async_proxy();
      ptx::SharedWgmma<Layer::dtype, Shape::tokens>::template start<Transposed>(
          sums[0], sums[1], weights[0] + offset, weights[1] + offset, descriptor(&first.tokens) + offset, step > 0,
          units);
      ptx::wgmma_wait<1>();
      if (step > 0) ring.release(previous);
      previous = ring.position.index;
    }
    ptx::wgmma_wait<0>();
    ring.release(previous);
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
  MOEJIT_DEVICE void load(u32 (&a)[4][4], u32 first_row, u32 first_k, int term) {
    units[first_row / 16][first_k / Packing::depth].decode(a, term);
  }
};

template <class Layer, class Shape>
struct ForeignWeights : decltype(foreign_tile_of<Gemm<Layer, true>, Shape::rows, Shape::depth>()) {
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

  template <bool Transposed, class Ring>
  static MOEJIT_DEVICE void multiply(float (&sums)[2][Shape::tokens / 2], Ring& ring, const Pass& pass) {
    constexpr bool overlaps =
        Shape::slices > 1 && Shape::tokens <= 96 && Shape::resident_blocks == 1 && Codes::terms == 1;
    u32 buffers[overlaps ? 2 : 1][2][4][4];
    int previous = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < pass.steps; ++step, ring.position.advance()) {
      Stage& stage = ring.wait_until_full();
      if (pass.gathered) ptx::fence_async_proxy();
      const auto start = [&](int buffer, int slice, int term) {
        u32(&fragments)[2][4][4] = buffers[buffer];
        stage.weights.template load<void>(fragments[0], 32 * pass.warp, 64 * slice, term);
        stage.weights.template load<void>(fragments[1], 32 * pass.warp + 16, 64 * slice, term);
        ptx::RegisterWgmma<Layer::dtype, Shape::tokens>::start(
            sums[0], sums[1], fragments,
            descriptor(&ring.stages[0].tokens, slice * sizeof stage.tokens[0]) + ring.descriptor_offset(),
            step + slice + term > 0, pass.units);
        ptx::wgmma_wait<overlaps ? 1 : 0>();
      };
      if constexpr (overlaps) {
        MOEJIT_NO_UNROLL
        for (int slice = 0; slice < Shape::slices; slice += 2) {
          start(0, slice, 0);
          if (slice == 0 && step > 0) ring.release(previous);
          start(1, slice + 1, 0);
        }
        previous = ring.position.index;
      } else {
        MOEJIT_NO_UNROLL
        for (u32 i = 0; i < Shape::slices * Codes::terms; ++i) start(0, i / Codes::terms, i % Codes::terms);
        ring.release(ring.position.index);
      }
    }
    if constexpr (overlaps) {
      ptx::wgmma_wait<0>();
      ring.release(previous);
    }
  }
};

/// 8-bit weights and tokens. Each block's product over 128 of K is scaled and added in fp32, both because the scales
/// change there and because the tensor cores keep only about 14 bits of an FP8 sum.
template <class Layer, class Shape>
struct ByteForm {
  using Weights = PlainWeights<Layer, Shape>;
  /// Those of one lane among 16 tokens.
  struct alignas(16) FourScales {
    float values[4];
  };
  struct alignas(1024) Stage {
    SharedTile<Shape::tokens, 64> tokens[Shape::slices];
    Weights weights;
    FourScales token_scales[Shape::tokens / 4];
    float block_scales[Shape::rows / 128][2];

    MOEJIT_DEVICE float* token_scale(u32 token) {
      return &token_scales[token / 16 * 4 + token % 8 / 2].values[token / 8 % 2 * 2 + token % 2];
    }
  };

  template <bool Transposed, class Ring>
  static MOEJIT_DEVICE void multiply(float (&sums)[2][Shape::tokens / 2], Ring& ring, const Pass& pass) {
    constexpr int count = Shape::tokens / 2;
    const Stage& first = ring.stages[0];
    const u64 weights[2] = {first.weights.block_descriptor(pass, false, 0),
                            first.weights.block_descriptor(pass, false, 1)};
    u32 product[count] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < 2 * count; ++i) sums[i / count][i % count] = 0.0F;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < pass.steps; ++step, ring.position.advance()) {
      const Stage& stage = ring.wait_until_full();
      if (pass.gathered) ptx::fence_async_proxy();
      const FourScales* token_scales = stage.token_scales + lane_index() % 4;
      MOEJIT_UNROLL
      for (int block = 0; block < 2; ++block) {
        ptx::ByteWgmma<byte_type<Layer>, Shape::tokens>::start(product, weights[block] + ring.descriptor_offset(),
                                                               descriptor(&first.tokens) + ring.descriptor_offset(),
                                                               pass.units);
        // Shared memory is slow while the tensor cores read it, so each load is issued two steps before its use.
        FourScales scales[count / 8];
        MOEJIT_UNROLL
        for (int unit = 0; unit < smaller(2, count / 8); ++unit) scales[unit] = token_scales[4 * unit];
        const float block_scale =
            Layer::weights == WeightFormat::fp8_block ? stage.block_scales[pass.warp / 4][block] : 1.0F;
        ptx::wgmma_wait<0>();
        MOEJIT_UNROLL
        for (u32& bits : product) ptx::pin_register(bits);
        MOEJIT_UNROLL
        for (int i = 0; i < count; ++i) {
          if (i % 8 == 0 && i + 16 < count) scales[i / 8 + 2] = token_scales[4 * (i / 8 + 2)];
          const float value =
              is_fp8(Layer::weights) ? ptx::bits_float(product[i]) : static_cast<float>(static_cast<int>(product[i]));
          sums[block][i] += block_scale * scales[i / 8].values[i / 4 % 2 * 2 + i % 2] * value;
        }
      }
      ring.release(ring.position.index);
    }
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
