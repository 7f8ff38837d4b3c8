// The names of the enumerations' values, as the CLI, the records and the generated source spell them.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

#include "codegen/error.hpp"
#include "moejit/spec.hpp"

namespace moejit::codegen {

template <class Enum>
inline constexpr std::array<std::string_view, 0> names{};

template <>
inline constexpr auto names<DType> = std::to_array<std::string_view>({"bf16", "fp16", "fp32", "int32", "int64", "e4m3",
                                                                      "int8", "uint8"});
template <>
inline constexpr auto names<WeightFormat> = std::to_array<std::string_view>({"native", "fp8_tensor", "fp8_channel",
                                                                             "fp8_block", "int8", "int8_w8a8", "int4",
                                                                             "mxfp4", "nvfp4", "fp8_group"});
template <>
inline constexpr auto names<Router> = std::to_array<std::string_view>({"softmax", "topk_then_softmax",
                                                                       "softmax_group_max", "sigmoid_grouped",
                                                                       "sigmoid_bias", "sqrtsoftplus", "softmax_bias",
                                                                       "sigmoid_on_input", "gemma4", "sparsemixer"});
template <>
inline constexpr auto names<Activation> = std::to_array<std::string_view>({"swiglu", "geglu_tanh", "swiglu_oai",
                                                                           "swiglu_clamp", "swiglu_step", "situ",
                                                                           "relu2", "gelu", "gelu_tanh", "silu",
                                                                           "none"});
template <>
inline constexpr auto names<Layout> = std::to_array<std::string_view>({"tokens", "sorted", "batched"});
template <>
inline constexpr auto names<WeightLayout> = std::to_array<std::string_view>({"own", "marlin", "wna16"});

template <class Enum>
[[nodiscard]] constexpr bool is_known(Enum value) {
  return static_cast<std::size_t>(value) < names<Enum>.size();
}

template <class Enum>
[[nodiscard]] constexpr std::string_view name_of(Enum value) {
  return is_known(value) ? names<Enum>[static_cast<std::size_t>(value)] : "unknown";
}

/// In any letter case. The error names `field` and lists the choices.
template <class Enum>
[[nodiscard]] Enum parse_name(std::string_view field, std::string_view text) {
  const auto found = std::ranges::find_if(names<Enum>, [&](std::string_view name) {
    return std::ranges::equal(name, text, [](char known, unsigned char given) { return known == std::tolower(given); });
  });
  if (found == names<Enum>.end()) {
    throw Failure(Fault::invalid_argument, "{} is '{}'; use one of {}", field, text, fmt::join(names<Enum>, ", "));
  }
  return static_cast<Enum>(found - names<Enum>.begin());
}

/// Native weights go by their dtype's name.
[[nodiscard]] constexpr std::string_view weights_name(const Spec& spec) {
  return spec.weights == WeightFormat::native ? name_of(spec.dtype) : name_of(spec.weights);
}

/// Calls `visit(name, field)` for every field of a Spec, in order.
template <class AnySpec, class Visit>
constexpr void for_each_field(AnySpec& spec, Visit visit) {
  visit("experts", spec.experts);
  visit("top_k", spec.top_k);
  visit("hidden", spec.hidden);
  visit("intermediate", spec.intermediate);
  visit("dtype", spec.dtype);
  visit("weights", spec.weights);
  visit("router", spec.router);
  visit("renormalize", spec.renormalize);
  visit("routed_scale", spec.routed_scale);
  visit("groups", spec.groups);
  visit("top_groups", spec.top_groups);
  visit("norm_floor", spec.norm_floor);
  visit("jitter", spec.jitter);
  visit("hash_routing", spec.hash_routing);
  visit("activation", spec.activation);
  visit("activation_limit", spec.activation_limit);
  visit("activation_alpha", spec.activation_alpha);
  visit("interleaved", spec.interleaved);
  visit("transposed", spec.transposed);
  visit("gate_up_bias", spec.gate_up_bias);
  visit("down_bias", spec.down_bias);
  visit("shared_intermediate", spec.shared_intermediate);
  visit("shared_gate", spec.shared_gate);
  visit("local_experts", spec.local_experts);
  visit("first_expert", spec.first_expert);
  visit("expert_map", spec.expert_map);
  visit("layout", spec.layout);
  visit("batch_invariant", spec.batch_invariant);
  visit("group_size", spec.group_size);
  visit("zero_points", spec.zero_points);
  visit("scale_dtype", spec.scale_dtype);
  visit("act_order", spec.act_order);
  visit("static_scales", spec.static_scales);
  visit("quantized_input", spec.quantized_input);
  visit("smoothing", spec.smoothing);
  visit("weight_only", spec.weight_only);
  visit("gemm_only", spec.gemm_only);
  visit("weight_layout", spec.weight_layout);
  visit("indexed_groups", spec.indexed_groups);
}

}  // namespace moejit::codegen
