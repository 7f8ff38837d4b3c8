// Activations to 8 bits, with a scale for each 128 columns of a row.
#pragma once

#include "parts/gemm.hpp"

namespace moejit::device {

struct alignas(8) EightBytes {
  u32 words[2];
};

struct Quantized {
  EightBytes bytes;
  float scale;
};

/// int8 has no NaN, so the scale carries it, even a static one.
template <class Layer>
constexpr bool needs_largest = !Layer::static_scales || !is_fp8(Layer::weights);

/// Over each run of so many lanes.
template <int Lanes>
MOEJIT_DEVICE float largest_among(float value) {
  MOEJIT_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = larger_or_nan(value, ptx::shuffle(value, lane_index() ^ distance));
  return value;
}

/// The scale of 128 of GEMM G's inputs, from their largest magnitude.
template <class G>
struct ByteScale {
  using Layer = typename G::Layer;
  float scale;
  float inverse;

  MOEJIT_DEVICE ByteScale(const Args& args, float largest) {
    const bool is_static = Layer::static_scales && (!needs_largest<Layer> || largest >= 0.0F);
    scale = is_static ? G::static_scale(args) : largest * (1.0F / largest_byte<Layer>);
    inverse = scale > 1e-37F ? ptx::fast_reciprocal(scale) : 0.0F;
  }

  [[nodiscard]] MOEJIT_DEVICE u32 two_bytes(float low, float high) const {
    // The conversion saturates, but int8's own range is one wider on the negative side.
    const auto scaled = [&](float value) {
      return is_fp8(Layer::weights) ? value * inverse : fmaxf(value * inverse, -127.0F);
    };
    return ptx::pack_bytes<byte_type<Layer>>(scaled(low), scaled(high));
  }
};

/// The whole warp calls it, each half with 128 columns. A lane past the end of the row passes zeros.
template <class G>
MOEJIT_DEVICE Quantized quantize(const Args& args, const Chunk& chunk) {
  using Layer = typename G::Layer;
  float values[8];
  float largest = 0.0F;
  MOEJIT_UNROLL
  for (int i = 0; i < 8; ++i) {
    values[i] = element_of<Layer::dtype>(chunk, i);
    largest = larger_or_nan(largest, fabsf(values[i]));
  }
  const ByteScale<G> scale(args, needs_largest<Layer> ? largest_among<16>(largest) : 0.0F);
  Quantized result{{}, scale.scale};
  MOEJIT_UNROLL
  for (int i = 0; i < 8; i += 2) result.bytes.words[i / 4] |= scale.two_bytes(values[i], values[i + 1]) << 8 * (i % 4);
  return result;
}

template <class G>
MOEJIT_DEVICE float* row_scales(const Scratch& scratch, i64 row) {
  return (G::up ? scratch.input_scales : scratch.activation_scales) + row * ceil_div(G::depth, scale_block);
}

/// The caller's scale for one block of an input that arrives in 8 bits.
template <class G>
MOEJIT_DEVICE const float* given_scale(const Args& args, i64 row, int block) {
  if constexpr (G::Layer::static_scales) return args.input_scale;
  return static_cast<const float*>(args.input_scales.data) +
         (row * args.input_scales.stride + (G::block_scaled ? block : 0));
}

template <class G>
MOEJIT_DEVICE void store_quantized(const Scratch& scratch, u8* bytes, i64 row, int column, const Quantized& value) {
  *reinterpret_cast<EightBytes*>(bytes + column) = value.bytes;
  if (column % scale_block == 0) row_scales<G>(scratch, row)[column / scale_block] = value.scale;
}

}  // namespace moejit::device
