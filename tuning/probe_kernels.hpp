// Device code, compiled by NVRTC: makes random tensors, looks over an output, and measures how fast memory reads.
#include "formats.hpp"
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

/// From 0.5 to 1.5, so that a kernel that takes the wrong scale is far out.
MOEJIT_DEVICE float scale_factor(u64 bits) { return 0.5F + static_cast<float>(static_cast<u32>(bits) >> 8) * 0x1p-24F; }

MOEJIT_DEVICE u16 to_16_bits(float value, Type type) {
  return static_cast<u16>(type == Type::bf16 ? ptx::pack<Type::bf16>(value, 0) : ptx::pack<Type::fp16>(value, 0));
}

/// A normal e4m3 number near the value, and never NaN. sm_80 has no instruction for it.
MOEJIT_DEVICE u8 to_e4m3(float value) {
  const u32 magnitude = ptx::float_bits(fminf(fmaxf(fabsf(value), 0x1p-6F), 448.0F));
  return static_cast<u8>((((magnitude + 0x80000) >> 20) - (120 << 3)) | (value < 0 ? 0x80 : 0));
}

template <class Visit>
MOEJIT_DEVICE void for_each_index(i64 count, Visit visit) {
  const i64 threads = i64{gridDim.x} * blockDim.x;
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) visit(i);
}

/// `column_offsets` is optional: one value for each of a row's `columns`.
extern "C" __global__ void fill_normal(u16* data, i64 count, Type type, u64 seed, float deviation,
                                       const float* column_offsets, int columns) {
  const u64 sequence = random_bits(seed, 1);
  for_each_index(count, [&](i64 i) {
    const float offset = column_offsets != nullptr ? column_offsets[i % columns] : 0.0F;
    data[i] = to_16_bits(deviation * standard_normal(sequence, i) + offset, type);
  });
}

extern "C" __global__ void fill_bytes(u8* data, i64 count, Type type, u64 seed, float deviation) {
  const u64 sequence = random_bits(seed, 1);
  for_each_index(count, [&](i64 i) {
    const float value = deviation * standard_normal(sequence, i);
    data[i] = type == Type::e4m3 ? to_e4m3(value) : static_cast<u8>(min(max(__float2int_rn(value), -127), 127));
  });
}

extern "C" __global__ void fill_scales(float* data, i64 count, u64 seed, float mean) {
  const u64 sequence = random_bits(seed, 1);
  for_each_index(count, [&](i64 i) { data[i] = mean * scale_factor(random_bits(sequence, i)); });
}

/// int4's code 0 becomes 8, or every row would have a mean that drowns its other weights.
MOEJIT_DEVICE u32 random_codes(WeightFormat format, u32 bits) {
  const u32 is_zero = ~(bits | bits << 1 | bits << 2 | bits << 3) & 0x88888888;
  return format == WeightFormat::int4 ? bits | is_zero : bits;
}

/// Each byte is `base` plus the bits of `mask` from some random codes.
extern "C" __global__ void fill_codes(u32* words, i64 count, WeightFormat format, u64 seed, u32 base, u32 mask) {
  const u64 sequence = random_bits(seed, 1);
  for_each_index(count, [&](i64 i) {
    words[i] =
        base * 0x01010101 + (random_codes(format, static_cast<u32>(random_bits(sequence, i))) & mask * 0x01010101);
  });
}

MOEJIT_DEVICE void store_group(u8* unit, Packing packing, Type scale_type, int row, int k, u64 bits, float mean) {
  const float scale = mean * scale_factor(bits);
  u8* place = unit + packing.scale_offset(row, k);
  if (packing.is_integer()) {
    *reinterpret_cast<u16*>(place) = to_16_bits(scale, scale_type);
  } else {
    // The exponent of sqrt(2) x scale is that of the nearest power of two.
    *place =
        packing.format == WeightFormat::nvfp4 ? to_e4m3(scale) : static_cast<u8>(ptx::float_bits(1.414F * scale) >> 23);
  }
  if (!packing.zero_points) return;
  const int zero = packing.format == WeightFormat::int4 ? 6 + static_cast<int>(bits >> 40) % 5
                                                        : static_cast<int>(bits >> 40) % 33 - 16;
  unit[packing.zero_offset(row, k)] = static_cast<u8>(zero);
}

/// One warp fills each unit of some matrices that were all zeros, and leaves their padding so.
extern "C" __global__ void fill_packed(u8* data, i64 units, Packing packing, Type scale_type, int halves, int columns,
                                       int depth, u64 seed, float mean_scale) {
  const u64 code_sequence = random_bits(seed, 1);
  const u64 scale_sequence = random_bits(seed, 2);
  const int band_units = (depth + Packing::depth - 1) / Packing::depth;
  const int half_bands = (columns + Packing::rows - 1) / Packing::rows;
  const int step = Packing::depth / packing.groups();
  const int group = !packing.is_integer() ? step : packing.group_size > 0 ? packing.group_size : depth;
  for_each_index(units * 32, [&](i64 thread) {
    const int lane = static_cast<int>(thread % 32);
    const i64 number = thread / 32;
    const i64 band = number / band_units;
    const int first_k = static_cast<int>(number % band_units) * Packing::depth;
    const int real_rows = columns - static_cast<int>(band / halves % half_bands) * Packing::rows;
    const int real_depth = depth - first_k;
    u8* unit = data + number * packing.unit_bytes();
    u32* words = reinterpret_cast<u32*>(unit);

    for (int i = lane; i < packing.code_bytes() / 4; i += 32) {
      words[i] = random_codes(packing.format, static_cast<u32>(random_bits(code_sequence, number * 256 + i)));
    }
    for (int i = lane; i < Packing::rows * packing.groups(); i += 32) {
      const int row = i % Packing::rows;
      const int k = i / Packing::rows * step;
      if (row >= real_rows || k >= real_depth) continue;
      const u64 bits = random_bits(scale_sequence, (band * Packing::rows + row) * depth + (first_k + k) / group);
      store_group(unit, packing, scale_type, row, k, bits, mean_scale);
    }
    if (real_rows >= Packing::rows && real_depth >= Packing::depth) return;
    __syncwarp();
    for (int i = lane; i < Packing::rows * Packing::depth; i += 32) {
      if (i / Packing::depth < real_rows && i % Packing::depth < real_depth) continue;
      for (int bit = 0; bit < packing.code_bits(); ++bit) {
        const int place = packing.code_bit(i / Packing::depth, i % Packing::depth, bit);
        atomicAnd(&words[place / 32], ~(1U << place % 32));
      }
    }
  });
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
