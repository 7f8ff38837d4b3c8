// The scalar functions of the routers and the activations.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "moejit/spec.hpp"

namespace moejit::reference {

[[nodiscard]] inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

[[nodiscard]] inline double sqrt_softplus(double x) {
  return std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
}

[[nodiscard]] inline double silu(double x) { return x * sigmoid(x); }

[[nodiscard]] inline double gelu_tanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

/// An activation without a gate reads only `up`.
[[nodiscard]] inline double activate(const Spec& spec, double gate, double up) {
  const double limit = spec.activation_limit;
  const double capped_gate = std::min(gate, limit);
  const double clamped_up = std::clamp(up, -limit, limit);
  switch (spec.activation) {
    case Activation::swiglu: return silu(gate) * up;
    case Activation::geglu_tanh: return gelu_tanh(gate) * up;
    case Activation::swiglu_oai: return capped_gate * sigmoid(spec.activation_alpha * capped_gate) * (clamped_up + 1);
    case Activation::swiglu_clamp: return silu(capped_gate) * clamped_up;
    case Activation::swiglu_step: return std::min(silu(gate), limit) * clamped_up;
    case Activation::situ: return 4 * std::tanh(gate / 4) * sigmoid(gate) * 25 * std::tanh(up / 25);
    case Activation::relu2: return std::max(up, 0.0) * std::max(up, 0.0);
    case Activation::gelu: return up / 2 * std::erfc(-up / std::numbers::sqrt2);
    case Activation::gelu_tanh: return gelu_tanh(up);
    case Activation::silu: return silu(up);
    case Activation::none: return up;
  }
  return NAN;
}

}  // namespace moejit::reference
