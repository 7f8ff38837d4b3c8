// What follows from a Spec, and whether it can be built.
#pragma once

#include <array>
#include <cstdint>

#include "moejit/spec.hpp"
#include "templates/formats.hpp"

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

/// The layer's two GEMMs as stand-alone ops on rows in expert order, without the activation between them.
[[nodiscard]] std::array<Spec, 2> grouped_gemms_of(const Spec& layer);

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

[[nodiscard]] constexpr device::Packing packing_of(const Spec& spec) {
  return {spec.weights, spec.group_size, spec.zero_points};
}
[[nodiscard]] constexpr bool is_packed(const Spec& spec) { return device::is_packed(packing_of(spec).format); }
[[nodiscard]] constexpr bool is_bytewise(const Spec& spec) { return device::is_bytewise(packing_of(spec).format); }

/// One expert's weights in one GEMM.
struct Matrix {
  int halves;  ///< 2 where gate and up each have `columns` rows
  int columns;
  int depth;
};
[[nodiscard]] constexpr Matrix gate_up_matrix(const Spec& spec, int width) {
  return {is_gated(spec) ? 2 : 1, width, spec.hidden};
}
[[nodiscard]] constexpr Matrix down_matrix(const Spec& spec, int width) { return {1, spec.hidden, width}; }

[[nodiscard]] constexpr std::int64_t weight_bytes(const Spec& spec, const Matrix& matrix) {
  if (is_packed(spec)) return packing_of(spec).matrix_bytes(matrix.halves, matrix.columns, matrix.depth);
  return std::int64_t{is_bytewise(spec) ? 1 : 2} * matrix.halves * matrix.columns * matrix.depth;
}

/// The matrix's share of a device::WeightScales array; 0 for a format that has none.
[[nodiscard]] constexpr std::int64_t scale_count(const Spec& spec, const Matrix& matrix) {
  switch (spec.weights) {
    case WeightFormat::fp8_tensor:
    case WeightFormat::nvfp4: return matrix.halves;
    case WeightFormat::fp8_channel:
    case WeightFormat::int8_w8a8: return std::int64_t{matrix.halves} * matrix.columns;
    case WeightFormat::fp8_block:
      return std::int64_t{matrix.halves} * ceil_div(matrix.columns, device::scale_block) *
             ceil_div(matrix.depth, device::scale_block);
    default: return 0;
  }
}

/// Elements in the weights of both GEMMs, for an expert of this width.
[[nodiscard]] constexpr std::int64_t expert_elements(const Spec& spec, int width) {
  return std::int64_t{is_gated(spec) ? 3 : 2} * spec.hidden * width;
}

}  // namespace moejit::codegen
