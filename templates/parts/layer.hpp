// The vocabulary of the generated `Layer` struct, which holds a Spec's fields and what follows from them:
//   gated, selection_bias, local_experts (never 0), shared_slices, slots_per_token.
// The shared expert runs as `shared_slices` more experts, numbered after the local ones.
#pragma once

#include "formats.hpp"
#include "parts/basics.hpp"

namespace moejit::device {

template <class Layer>
constexpr bool weighs_input = Layer::router == Router::sigmoid_on_input;

template <class Layer>
constexpr Packing packing_of{Layer::weights, Layer::group_size, Layer::zero_points};

/// In bf16 these formats decode fastest to weights that are 2^32 too small, which their sums make up in fp32.
template <class Layer>
constexpr int decoding_shift = (Layer::dtype == Type::bf16) &&
                                       (is_integer(Layer::weights) || Layer::weights == WeightFormat::mxfp4)
                                   ? 32
                                   : 0;

/// Slot outputs that L2 holds until the sum has read and discarded them never go to DRAM. Only whole lines can be
/// discarded.
template <class Layer>
constexpr bool keeps_slot_rows_in_l2 = (Layer::layout == Layout::tokens) && (Layer::hidden % 64 == 0);

/// What 8-bit activations are, and the largest of them.
template <class Layer>
constexpr Type byte_type = is_fp8(Layer::weights) ? Type::e4m3 : Type::int8;
template <class Layer>
constexpr float largest_byte = is_fp8(Layer::weights) ? 448.0F : 127.0F;

template <class Layer>
MOEJIT_DEVICE bool is_shared_slice(int expert) {
  return Layer::shared_slices > 0 && expert >= Layer::local_experts;
}

}  // namespace moejit::device
