// Device code, compiled by NVRTC: makes random tensors, looks over an output, and measures how fast memory reads.
#include "ptx/number.hpp"

namespace moejit::device {

/// SplitMix64's output for this position of the sequence.
MOEJIT_DEVICE u64 random_bits(u64 seed, u64 position) {
  u64 bits = seed + position * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

/// Box and Muller's transform.
MOEJIT_DEVICE float standard_normal(u64 seed, u64 position) {
  const u64 bits = random_bits(seed, position);
  const float uniform = (static_cast<float>(static_cast<u32>(bits) >> 9) + 0.5F) * 0x1p-23F;
  const float angle = static_cast<float>(static_cast<u32>(bits >> 32)) * (6.2831853F * 0x1p-32F);
  return __fsqrt_rn(fabsf(2.0F * __logf(uniform))) * __cosf(angle);
}

/// `column_offsets` is optional: one value for each of a row's `columns`.
extern "C" __global__ void fill_normal(u16* data, i64 count, Type type, u64 seed, float deviation,
                                       const float* column_offsets, int columns) {
  const u64 sequence = random_bits(seed, 1);
  const i64 threads = i64{gridDim.x} * blockDim.x;
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) {
    float value = deviation * standard_normal(sequence, i);
    if (column_offsets != nullptr) value += column_offsets[i % columns];
    data[i] = static_cast<u16>(type == Type::bf16 ? ptx::pack<Type::bf16>(value, 0) : ptx::pack<Type::fp16>(value, 0));
  }
}

/// One warp for each row counts its NaNs and infinities.
extern "C" __global__ void count_not_finite(const u16* rows, int width, Type type, int* counts) {
  const u16* row = rows + i64{blockIdx.x} * width;
  const u32 exponent = type == Type::bf16 ? 0x7F80 : 0x7C00;
  u32 count = 0;
  for (int i = threadIdx.x; i < width; i += 32) count += (row[i] & exponent) == exponent;
  count = __reduce_add_sync(~0U, count);
  if (threadIdx.x == 0) counts[blockIdx.x] = static_cast<int>(count);
}

/// Each block reads one piece of 64 bytes a thread, from `first_piece` on and round to the start after `pieces`.
extern "C" __global__ void read_pieces(const uint4* data, u32 first_piece, u32 pieces, int* sink) {
  const uint4* mine = data + u64{(first_piece + blockIdx.x) % pieces} * blockDim.x * 4 + threadIdx.x;
  uint4 words[4];
  MOEJIT_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = mine[i * blockDim.x];
  u32 folded = 0;
  MOEJIT_UNROLL
  for (int i = 0; i < 4; ++i) folded ^= words[i].x ^ words[i].y ^ words[i].z ^ words[i].w;
  // A store that almost never happens keeps the compiler from dropping the loads.
  if (folded == 0x7FC17FC1) *sink = 0;
}

}  // namespace moejit::device
