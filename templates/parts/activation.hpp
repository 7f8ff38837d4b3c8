// The function between the two GEMMs.
#pragma once

#include "parts/layer.hpp"

namespace moejit::device {

MOEJIT_DEVICE float silu(float x) { return x * sigmoid(x); }

/// (1 + tanh(y)) / 2 is sigmoid(2y), which keeps its precision where x is very negative.
MOEJIT_DEVICE float gelu_tanh(float x) { return x * sigmoid(x * (1.0F + 0.044715F * x * x), 1.5957691216057308F); }

/// 4 tanh(x / 4) sigmoid(x) 25 tanh(up / 25). With t = tanh(x / 4), the sigmoid is (1 + t)^2 / (2 + 2 t^2), which
/// spares the special function unit, the epilogue's bound, one of four calls.
MOEJIT_DEVICE float situ(float x, float up) {
  const float t = ptx::fast_tanh(x * 0.25F);
  return t * (1.0F + t) * (1.0F + t) * ptx::fast_reciprocal(0.02F + 0.02F * t * t) * ptx::fast_tanh(up * 0.04F);
}

MOEJIT_DEVICE float within(float x, float limit) { return larger_or_nan(smaller_or_nan(x, limit), -limit); }

/// Without a gate, `up` is ignored.
template <class Layer>
MOEJIT_DEVICE float activate(float x, float up) {
  constexpr float limit = Layer::activation_limit;
  switch (Layer::activation) {
    case Activation::swiglu: return silu(x) * up;
    case Activation::geglu_tanh: return gelu_tanh(x) * up;
    case Activation::swiglu_oai:
      return smaller_or_nan(x, limit) * sigmoid(smaller_or_nan(x, limit), Layer::activation_alpha) *
             (within(up, limit) + 1.0F);
    case Activation::swiglu_clamp: return silu(smaller_or_nan(x, limit)) * within(up, limit);
    case Activation::swiglu_step: return smaller_or_nan(silu(x), limit) * within(up, limit);
    case Activation::situ: return situ(x, up);
    case Activation::relu2: return larger_or_nan(x, 0.0F) * x;
    case Activation::gelu: return 0.5F * x * (1.0F + erff(x * 0.7071067811865476F));
    case Activation::gelu_tanh: return gelu_tanh(x);
    case Activation::silu: return silu(x);
    case Activation::none: break;
  }
  return x;
}

}  // namespace moejit::device
