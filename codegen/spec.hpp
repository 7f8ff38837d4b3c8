// What follows from a Spec, and whether it can be built.
#pragma once

#include <cstdint>

#include "moejit/spec.hpp"

namespace moejit::codegen {

inline constexpr int max_experts = 2048;
inline constexpr int max_top_k = 32;
inline constexpr int max_groups = 32;
inline constexpr int max_width = 1 << 17;
inline constexpr int max_shared_slices = 32;
inline constexpr int max_plan_tokens = 1 << 22;

/// Throws a Failure that names the field, for a spec that makes no sense.
void check_spec(const Spec& spec);
/// The same, and also for a spec that no kernel implements or a token count past the limit.
void check_buildable(const Spec& spec, int max_tokens);

[[nodiscard]] constexpr bool is_gated(const Spec& spec) { return spec.activation < Activation::relu2; }

[[nodiscard]] constexpr int local_experts(const Spec& spec) {
  return spec.local_experts > 0 ? spec.local_experts : spec.experts;
}

[[nodiscard]] constexpr bool uses_selection_bias(const Spec& spec) {
  return !spec.hash_routing && (spec.router == Router::sigmoid_grouped || spec.router == Router::sigmoid_bias ||
                                spec.router == Router::sqrtsoftplus || spec.router == Router::softmax_bias);
}

template <class T>
[[nodiscard]] constexpr T ceil_div(T count, T unit) {
  return (count + unit - 1) / unit;
}

/// The kernels run the shared expert as this many more experts of the routed width, which every token chooses.
[[nodiscard]] constexpr int shared_slices(const Spec& spec) {
  return ceil_div(spec.shared_intermediate, spec.intermediate);
}

[[nodiscard]] constexpr int slots_per_token(const Spec& spec) { return spec.top_k + shared_slices(spec); }

/// Elements in the weights of both GEMMs, for an expert of this width.
[[nodiscard]] constexpr std::int64_t expert_elements(const Spec& spec, int width) {
  return std::int64_t{is_gated(spec) ? 3 : 2} * spec.hidden * width;
}

}  // namespace moejit::codegen
