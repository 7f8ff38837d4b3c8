// The vocabulary of the generated `Layer` struct, which holds a Spec's fields and what follows from them:
//   gated, selection_bias, local_experts (never 0), shared_slices, slots_per_token.
// The shared expert runs as `shared_slices` more experts, numbered after the local ones.
#pragma once

#include "formats.hpp"
#include "parts/basics.hpp"

namespace moejit::device {

using DType = Type;

enum class Router {
  softmax,
  topk_then_softmax,
  softmax_group_max,
  sigmoid_grouped,
  sigmoid_bias,
  sqrtsoftplus,
  softmax_bias,
  sigmoid_on_input,
  gemma4,
  sparsemixer,
};

enum class Activation {
  swiglu,
  geglu_tanh,
  swiglu_oai,
  swiglu_clamp,
  swiglu_step,
  situ,
  relu2,
  gelu,
  gelu_tanh,
  silu,
  none
};

enum class Layout { tokens, sorted, batched };

enum class WeightLayout { own, marlin, wna16 };

template <class Layer>
constexpr bool weighs_input = Layer::router == Router::sigmoid_on_input;

template <class Layer>
constexpr Packing packing_of{Layer::weights, Layer::group_size, Layer::zero_points};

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
