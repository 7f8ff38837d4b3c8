// 16-bit activations to 8 bits. A lane has 8 columns, so half a warp has the 128 that share a scale.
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

/// The whole warp calls it. A lane past the end of the row passes zeros. int8 has no NaN, so the scale carries it.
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
  MOEJIT_UNROLL
  for (int distance = 8; !Layer::static_scales && distance > 0; distance /= 2) {
    largest = larger_or_nan(largest, ptx::shuffle(largest, lane_index() ^ distance));
  }
  Quantized result{{}, Layer::static_scales ? G::static_scale(args) : largest * (1.0F / largest_byte<Layer>)};
  const float inverse = result.scale > 1e-37F ? ptx::fast_reciprocal(result.scale) : 0.0F;
  // The conversion saturates, but int8's own range is one wider on the negative side.
  const auto scaled = [&](int i) {
    return is_fp8(Layer::weights) ? values[i] * inverse : fmaxf(values[i] * inverse, -127.0F);
  };
  MOEJIT_UNROLL
  for (int i = 0; i < 8; i += 2) {
    result.bytes.words[i / 4] |= ptx::pack_bytes<byte_type<Layer>>(scaled(i), scaled(i + 1)) << 8 * (i % 4);
  }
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
