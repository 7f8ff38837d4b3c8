// Turns quantised weights into pairs of 16-bit floats in registers, which is what an MMA's weight operand is.
// No decoder converts: each moves bits into a float's fields, and mends the exponent or offset with an exact FMA.
#pragma once

#include "parts/layer.hpp"

namespace moejit::device {

/// A `serving` is the half of a pair of scales, 0 or 1, that serves a pair of weights, or else this. With one half, the
/// work on the scales is done for two pairs of weights at once, and picking the half costs no instruction.
constexpr int each_its_own = 2;

template <Type T>
struct Pairs {
  static constexpr bool bf16 = T == Type::bf16;
  static constexpr int mantissa_bits = bf16 ? 7 : 10;
  static constexpr int bias = bf16 ? 127 : 15;
  static constexpr u32 signs = 0x80008000;

  static constexpr u32 both(u32 half) { return half * 0x10001; }
  static constexpr u32 power_of_two(int exponent) { return both(static_cast<u32>(exponent + bias) << mantissa_bits); }
  /// The float whose last place is worth 1, so that an integer can be OR-ed into it.
  static constexpr u32 integer_base = power_of_two(mantissa_bits);

  static MOEJIT_DEVICE u32 multiply(u32 a, u32 b) { return ptx::fma_pairs<T>(a, b, signs); }
  static MOEJIT_DEVICE u32 add(u32 a, u32 b) { return ptx::fma_pairs<T>(a, power_of_two(0), b); }
  /// Half `which` of a pair, twice. A `which` that is no constant becomes a branch, so shift the pair instead.
  static MOEJIT_DEVICE u32 spread(u32 pair, int which) {
    return which == each_its_own ? pair : which == 0 ? ptx::both_halves<0>(pair) : ptx::both_halves<1>(pair);
  }

  /// From two of the bytes, times 2^(7 - bias).
  static MOEJIT_DEVICE u32 tiny_from_e4m3(u32 bytes, u32 first, u32 second) {
    constexpr int shift = mantissa_bits - 3;
    const u32 sign_extended = ptx::permute_bytes(bytes, 0, 0x8080 + 0x11 * first + 0x1100 * second);
    return sign_extended << shift & (signs | both(0x7F << shift));
  }

  /// From the two bytes of that half.
  static MOEJIT_DEVICE u32 from_e4m3(u32 bytes, u32 half) {
    return multiply(tiny_from_e4m3(bytes, 2 * half, 2 * half + 1), power_of_two(bias - 7));
  }

  /// From a byte in each half.
  static MOEJIT_DEVICE u32 from_e8m0(u32 halves) {
    const u32 as_bf16 = halves << 7;
    return bf16 ? as_bf16 : ptx::pack<T>(element_of<Type::bf16>(as_bf16, 0), element_of<Type::bf16>(as_bf16, 1));
  }

  /// From the low byte of each half: (base + low 7 bits) - (base + 128 x sign bit).
  static MOEJIT_DEVICE u32 from_int8(u32 halves) {
    return add(ptx::mask_or(halves, both(0x7F), integer_base), ptx::mask_or(halves, both(0x80), integer_base | signs));
  }

  /// From the two bytes of that half.
  template <Type Byte>
  static MOEJIT_DEVICE u32 from_bytes(u32 bytes, u32 half) {
    return Byte == Type::e4m3 ? from_e4m3(bytes, half)
                              : from_int8(ptx::permute_bytes(bytes, 0, 0x1100 + 0x2222 * half));
  }

  /// The last fragment's magnitudes, from bits 10, 11 and 13. Subtracting bit 12 wraps unless bit 13 is set.
  static MOEJIT_DEVICE u32 last_e2m1(u32 word) {
#if MOEJIT_SM90_PTX
    return ptx::smaller_of_halves_and_sums(word & both(0x2C00), both(0xF000)) >> 4;
#else
    return ptx::mask_or(word >> 5, both(0x100), word >> 4 & both(0xC0));
#endif
  }

  /// Fragment `index` of a packed word, times 2^(1 - bias). Packing::code_bit says where its bits are.
  static MOEJIT_DEVICE u32 from_e2m1(u32 word, int index) {
    const u32 placed = index < 3 ? word << 3 * index & both(0x81C0) : ptx::mask_or(word << 1, signs, last_e2m1(word));
    return bf16 ? placed : ptx::mask_or(placed << 3, both(0xE00), placed & signs);
  }
};

/// A pair of scales in the layer's dtype. bf16 cannot hold an fp16 scale, so that comes in two parts and the product
/// is still rounded only once.
template <class Layer>
struct GroupScale {
  using P = Pairs<Layer::dtype>;
  static constexpr bool split = packing_of<Layer>.is_integer() && P::bf16 && Layer::scale_dtype == Type::fp16;
  u32 high;
  u32 low = 0;

  /// From a pair of the layer's scale_dtype.
  static MOEJIT_DEVICE GroupScale of(u32 pair) {
    if constexpr (Layer::scale_dtype == Layer::dtype) return {pair};
    const float scales[2] = {element_of<Layer::scale_dtype>(pair, 0), element_of<Layer::scale_dtype>(pair, 1)};
    const u32 high = ptx::pack<Layer::dtype>(scales[0], scales[1]);
    return {high, ptx::pack<Layer::dtype>(scales[0] - element_of<Layer::dtype>(high, 0),
                                          scales[1] - element_of<Layer::dtype>(high, 1))};
  }

  [[nodiscard]] MOEJIT_DEVICE GroupScale spread(int which) const {
    return {P::spread(high, which), split ? P::spread(low, which) : 0};
  }

  /// Term 1 is what rounding term 0 lost.
  [[nodiscard]] MOEJIT_DEVICE u32 times(u32 value, int term) const {
    const u32 small = split ? P::multiply(value, low) : P::signs;
    const u32 rounded = ptx::fma_pairs<Layer::dtype>(value, high, small);
    return term == 0 ? rounded : P::add(ptx::fma_pairs<Layer::dtype>(value, high, rounded ^ P::signs), small);
  }
};

/// bf16 must round an integer times its scale. Where a token meets too few activations for those errors to average out,
/// the weights are multiplied a second time, as what the rounding lost.
template <class Layer>
constexpr int terms_of = [] {
  const bool activates = Layer::activation != Activation::none;
  const int columns = Layer::gemm_only ? Layer::intermediate : Layer::top_k * Layer::intermediate;
  return packing_of<Layer>.is_integer() && Layer::dtype == Type::bf16 && activates && columns < 512 ? 2 : 1;
}();

/// A pair of weights from unsigned codes. Each half of `scales` has a scale, and that half of `Masks` says where the
/// codes that it serves lie in theirs: in the first byte, or its low or high four bits. Each half of `zeros` has the
/// unsigned zero point of one weight.
template <class Layer, u32 Masks>
MOEJIT_DEVICE u32 integer_weights(u32 codes, u32 zeros, u32 scales, int term, int serving) {
  using P = Pairs<Layer::dtype>;
  constexpr int bits = packing_of<Layer>.code_bits();
  // A high code counts sixteenfold.
  constexpr auto evened = [](int exponent, u32 masks) {
    return P::power_of_two(exponent) - (~masks & 0x10001) * (4 << P::mantissa_bits);
  };
  const u32 mask = serving == each_its_own ? Masks : P::both(Masks >> 16 * serving & 0xFFFF);
  const GroupScale<Layer> scale = GroupScale<Layer>::of(scales);
  const u32 negated_zeros =
      ((Layer::zero_points ? zeros : P::both(1 << (bits - 1))) * (bits == 4 ? 0x11 : 1) & mask) | P::signs;
  if constexpr (!P::bf16) {
    const u32 value = ptx::fma_pairs<Layer::dtype>(ptx::mask_or(codes, mask, P::integer_base), evened(0, mask),
                                                   negated_zeros | evened(P::mantissa_bits, mask));
    return scale.spread(serving).times(value, term);
  } else {
    // As it stands, the byte is a bf16 that counts in steps of 2^-133.
    constexpr u32 lift = evened(133 - decoding_shift<Layer>, Masks);
    const auto lifted = GroupScale<Layer>{P::multiply(scale.high, lift), P::multiply(scale.low, lift)}.spread(serving);
    if (Layer::zero_points || GroupScale<Layer>::split || terms_of<Layer> != 1)
      return lifted.times(P::add(codes & mask, negated_zeros), term);
    // The middle code times a scale is exact, so one FMA does it all.
    const u32 offset = P::multiply(scale.high, P::power_of_two(bits - 1 - decoding_shift<Layer>) | P::signs);
    return ptx::fma_pairs<Layer::dtype>(codes & mask, lifted.high, P::spread(offset, serving));
  }
}

/// A pair of mxfp4 weights, from what `from_e2m1` and `from_e8m0` give.
template <class Layer>
MOEJIT_DEVICE u32 mxfp4_weights(u32 tiny, u32 scales, int serving) {
  using P = Pairs<Layer::dtype>;
  constexpr u32 lift = P::power_of_two(P::bias - 1 - decoding_shift<Layer>);
  return P::multiply(P::bf16 ? tiny : P::multiply(tiny, lift),
                     P::spread(P::bf16 ? P::multiply(scales, lift) : scales, serving));
}

/// One unit of a packed matrix, in shared memory.
template <class Layer>
class PackedUnit {
 public:
  static constexpr Packing packing = packing_of<Layer>;

  static constexpr int terms = terms_of<Layer>;

  /// This lane's fragments for the unit's four steps of 16. Registers 0 and 2 are row lane / 4, and 1 and 3 that + 8.
  MOEJIT_DEVICE void decode(u32 (&a)[4][4], int term) const {
    Chunk codes[packing.code_bits() / 4];
    MOEJIT_UNROLL
    for (int i = 0; i < packing.code_bits() / 4; ++i) codes[i] = chunks_[32 * i + lane_index()];
    const auto scales = lane_part<2 * groups * packing.scale_bytes()>(packing.scale_offset(0, 0));
    const auto zeros = lane_part<2 * groups>(packing.zero_points ? packing.zero_offset(0, 0) : 0);
    MOEJIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4;
      const int group = step * groups / 4;
      const u32 zero = P::both(static_cast<u8>(zeros >> 8 * (2 * group + i % 2)));
      a[step][i % 4] = weights_of(codes, step, i % 4, zero, scales, group, term);
    }
  }

 private:
  using P = Pairs<Layer::dtype>;
  static constexpr WeightFormat format = Layer::weights;
  static constexpr int groups = packing.groups();

  /// The `Bytes` that serve this lane's two rows, in one load.
  template <int Bytes>
  [[nodiscard]] MOEJIT_DEVICE u64 lane_part(int offset) const {
    const u8* first = reinterpret_cast<const u8*>(chunks_) + offset + lane_index() / 4 * Bytes;
    if constexpr (Bytes == 2) return *reinterpret_cast<const u16*>(first);
    if constexpr (Bytes == 4) return *reinterpret_cast<const u32*>(first);
    return *reinterpret_cast<const u64*>(first);
  }

  /// `all_scales` has those of the lane's two rows, group by group. The compiler shares the work on them among the
  /// fragments.
  static MOEJIT_DEVICE u32 weights_of(const Chunk* codes, int step, int fragment, u32 zeros, u64 all_scales, int group,
                                      int term) {
    const int row = fragment % 2;
    const auto scales = static_cast<u32>(all_scales >> 16 * packing.scale_bytes() * group);
    const u32 word =
        format == WeightFormat::int8 ? codes[step / 2].pairs[step % 2 * 2 + fragment / 2] : codes[0].pairs[step];
    if constexpr (format == WeightFormat::int8) {
      constexpr u32 unsigning = P::both(128);
      return integer_weights<Layer, 0x00FF00FF>(word >> 8 * row ^ unsigning, zeros ^ unsigning, scales, term, row);
    } else if constexpr (format == WeightFormat::int4) {
      return integer_weights<Layer, 0x00F0000F>(word >> 8 * (fragment / 2), zeros, scales, term, row);
    } else if constexpr (format == WeightFormat::mxfp4) {
      const u32 of_both_groups = static_cast<u32>(all_scales) >> 8 * row & P::both(0xFF);
      return mxfp4_weights<Layer>(P::from_e2m1(word, fragment), P::from_e8m0(of_both_groups), group);
    } else {
      // As much of the codes' missing 2^(bias - 1) as fits beside a scale of 448.
      const u32 lifted = P::multiply(P::from_e4m3(scales, 0), P::power_of_two(P::bias - 8));
      return P::multiply(P::from_e2m1(word, fragment), P::spread(lifted, row));
    }
  }

  Chunk chunks_[packing.unit_bytes() / 16];
};

}  // namespace moejit::device
