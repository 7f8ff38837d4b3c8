#include "codegen/spec.hpp"

#include <cmath>
#include <type_traits>

#include "codegen/names.hpp"

namespace moejit::codegen {
namespace {

template <class... Values>
void require(bool holds, fmt::format_string<Values...> message, Values&&... values) {
  if (!holds) throw Failure(Fault::invalid_argument, message, std::forward<Values>(values)...);
}

void require_range(std::string_view field, int value, int least, int most) {
  require(value >= least && value <= most, "{} is {}; it must be from {} to {}", field, value, least, most);
}

void require_width(std::string_view field, int value, int least) {
  require_range(field, value, least, max_width);
  require(value % 8 == 0, "{} is {}; it must be a multiple of 8, so that rows are 16-byte aligned", field, value);
}

void check_field_types(const Spec& spec) {
  for_each_field(spec, []<class T>(std::string_view field, const T& value) {
    if constexpr (std::is_enum_v<T>) {
      require(is_known(value), "{} is {}; use one of {}", field, static_cast<int>(value), fmt::join(names<T>, ", "));
    } else if constexpr (std::is_floating_point_v<T>) {
      require(std::isfinite(value), "{} is {}; it must be finite", field, value);
    }
  });
  require(spec.dtype == DType::bf16 || spec.dtype == DType::fp16, "dtype is {}; use bf16 or fp16", name_of(spec.dtype));
}

void check_groups(const Spec& spec) {
  require_range("groups", spec.groups, 1, std::min(max_groups, spec.experts));
  require_range("top_groups", spec.top_groups, 1, spec.groups);
  if (spec.groups == 1) return;
  require(spec.router == Router::softmax_group_max || spec.router == Router::sigmoid_grouped,
          "groups is {}, but router {} has no groups; use softmax_group_max or sigmoid_grouped", spec.groups,
          name_of(spec.router));
  require(!spec.hash_routing, "groups is {}, but hash_routing takes its ids from a table; set groups to 1",
          spec.groups);
  require(spec.experts % spec.groups == 0, "groups is {}; it must divide experts, which is {}", spec.groups,
          spec.experts);
  const int group_size = spec.experts / spec.groups;
  require(spec.router != Router::sigmoid_grouped || group_size >= 2,
          "groups is {} for {} experts; sigmoid_grouped scores a group by its best two, so use at most {}", spec.groups,
          spec.experts, spec.experts / 2);
  require(spec.top_k <= spec.top_groups * group_size, "top_k is {}, but top_groups = {} keeps only {} experts",
          spec.top_k, spec.top_groups, spec.top_groups * group_size);
}

void check_router(const Spec& spec) {
  check_groups(spec);
  require(spec.norm_floor >= 0, "norm_floor is {}; it must not be negative", spec.norm_floor);
  require(spec.jitter >= 0, "jitter is {}; it must not be negative", spec.jitter);
  require(spec.router != Router::sparsemixer || !spec.hash_routing,
          "hash_routing is set, but sparsemixer's weights depend on its own choice; use another router");
}

/// A value that the activation would ignore is more likely a missing clamp than a leftover.
void check_activation(const Spec& spec) {
  const std::string_view activation = name_of(spec.activation);
  const bool clamps = spec.activation == Activation::swiglu_oai || spec.activation == Activation::swiglu_clamp ||
                      spec.activation == Activation::swiglu_step;
  require(spec.activation_limit > 0, "activation_limit is {}; it must be positive", spec.activation_limit);
  require(clamps || spec.activation_limit == Spec{}.activation_limit,
          "activation_limit is {}, but activation {} does not clamp; use swiglu_clamp, swiglu_step or swiglu_oai",
          spec.activation_limit, activation);
  require(spec.activation == Activation::swiglu_oai || spec.activation_alpha == Spec{}.activation_alpha,
          "activation_alpha is {}, but activation {} has none; use swiglu_oai", spec.activation_alpha, activation);
  require(!spec.interleaved || is_gated(spec), "interleaved is set, but activation {} has no gate to interleave",
          activation);
}

void check_sharding(const Spec& spec) {
  require_range("local_experts", spec.local_experts, 0, spec.experts);
  require_range("first_expert", spec.first_expert, 0, spec.experts - 1);
  require(spec.first_expert + local_experts(spec) <= spec.experts,
          "first_expert is {} and local_experts is {}, which runs past the {} experts", spec.first_expert,
          local_experts(spec), spec.experts);
  require(!spec.expert_map || spec.first_expert == 0, "first_expert is {} and expert_map is set; use only one of them",
          spec.first_expert);
  if (spec.layout == Layout::tokens) return;
  const std::string_view layout = name_of(spec.layout);
  require(spec.top_k == 1, "top_k is {}; in the {} layout each row has one expert, so it must be 1", spec.top_k,
          layout);
  require(spec.shared_intermediate == 0, "shared_intermediate is {}; the {} layout has no shared expert",
          spec.shared_intermediate, layout);
  require(!spec.expert_map, "expert_map is set; the {} layout's rows are already with their local experts", layout);
}

void check_format(const Spec& spec) {
  const auto only_with = [&](std::string_view field, bool set, bool allowed, std::string_view formats) {
    require(!set || allowed, "{} is set, but weights is {}; it applies only to {}", field, weights_name(spec), formats);
  };
  const bool integer = packing_of(spec).is_integer();
  only_with("zero_points", spec.zero_points, integer, "int4 and int8");
  only_with("act_order", spec.act_order, integer, "int4 and int8");
  only_with("static_scales", spec.static_scales, is_bytewise(spec), "FP8 and int8_w8a8");
  only_with("quantized_input", spec.quantized_input, is_bytewise(spec), "FP8 and int8_w8a8");
  only_with("weight_only", spec.weight_only, is_bytewise(spec), "FP8 and int8_w8a8");
  only_with("group_size", spec.group_size != Spec{}.group_size, integer || spec.weights == WeightFormat::fp8_group,
            "int4, int8 and fp8_group");
  only_with("smoothing", spec.smoothing, spec.weights == WeightFormat::int8_w8a8, "int8_w8a8");
  require(spec.group_size == 0 || spec.group_size == 32 || spec.group_size == 64 || spec.group_size == 128,
          "group_size is {}; use 32, 64, 128, or 0 for whole rows", spec.group_size);
  require(spec.scale_dtype == DType::bf16 || spec.scale_dtype == DType::fp16, "scale_dtype is {}; use bf16 or fp16",
          name_of(spec.scale_dtype));
}

void check_gemm_only(const Spec& spec) {
  const auto only_if = [](std::string_view field, bool set, bool allowed, std::string_view need) {
    require(!set || allowed, "{} is set, and needs {}", field, need);
  };
  const std::string_view layout = name_of(spec.weight_layout);
  const bool foreign = spec.weight_layout != WeightLayout::own;
  require(spec.gemm_only || spec.activation != Activation::none, "activation is none, which needs gemm_only");
  const bool marlin = spec.weight_layout == WeightLayout::marlin;
  require(!foreign || (spec.gemm_only && !is_gated(spec)),
          "weight_layout is {}, which needs gemm_only and an activation without a gate", layout);
  require(!foreign || (marlin ? is_packed(spec) : packing_of(spec).is_integer()),
          "weight_layout is {} and weights is {}; use int4 or int8, or in the marlin layout mxfp4, nvfp4 or fp8_group",
          layout, weights_name(spec));
  require(marlin || spec.weights != WeightFormat::fp8_group, "weights is fp8_group, which needs the marlin layout");
  require(!foreign || spec.scale_dtype == spec.dtype || spec.weights != WeightFormat::fp8_group,
          "scale_dtype is {}; fp8_group's scales have the layer's dtype", name_of(spec.scale_dtype));
  only_if("indexed_groups", spec.indexed_groups, spec.weight_layout == WeightLayout::marlin && spec.act_order,
          "the marlin layout and act_order");
  if (!spec.gemm_only) return;
  require(spec.router == Spec{}.router, "router is {}, but gemm_only has no router", name_of(spec.router));
  for (const auto& [field, set] : {std::pair{"hash_routing", spec.hash_routing},
                                   {"routed_scale", spec.routed_scale != 1.0F},
                                   {"down_bias", spec.down_bias},
                                   {"shared_intermediate", spec.shared_intermediate > 0}}) {
    only_if(field, set, false, "a whole layer, not gemm_only");
  }
  if (!foreign) return;
  const int depth_unit = std::max(marlin ? 64 : 32, spec.indexed_groups ? 0 : packing_of(spec).group_depth());
  require(spec.hidden % depth_unit == 0,
          "hidden is {}; in the {} layout with group_size {} it must be a multiple of {}", spec.hidden, layout,
          packing_of(spec).group_depth(), depth_unit);
  require(!marlin || spec.intermediate % 64 == 0, "intermediate is {}; the marlin layout needs a multiple of 64",
          spec.intermediate);
}

/// Specs that make sense and that no kernel implements.
void check_supported(const Spec& spec) {
  const auto refuse_if = [&](bool refused, std::string_view reason) {
    if (refused) throw Failure(Fault::unsupported, "weights is {}, and {}", weights_name(spec), reason);
  };
  refuse_if(spec.transposed && spec.weights != WeightFormat::native, "transposed is set; only 16-bit weights may be");
  refuse_if(spec.interleaved && spec.weights == WeightFormat::fp8_block,
            "interleaved is set; store gate and up as halves, each with its own blocks");
  refuse_if(
      is_bytewise(spec) && (spec.hidden | spec.intermediate | spec.shared_intermediate) % 16 != 0,
      fmt::format("hidden, intermediate and shared_intermediate are {}, {} and {}; rows of bytes need multiples of 16",
                  spec.hidden, spec.intermediate, spec.shared_intermediate));
  const int slice_unit = spec.weights == WeightFormat::fp8_block ? device::scale_block
                         : is_packed(spec)                       ? device::Packing::depth
                                                                 : 1;
  refuse_if(shared_slices(spec) > 1 && spec.intermediate % slice_unit != 0,
            fmt::format("intermediate is {}; a wider shared expert needs a multiple of {}, or must run apart",
                        spec.intermediate, slice_unit));
  refuse_if(spec.act_order && spec.shared_intermediate > 0, "act_order is set; run the shared expert apart");
  refuse_if(spec.quantized_input && spec.shared_gate, "quantized_input is set; shared_gate needs a 16-bit input");
}

}  // namespace

void check_spec(const Spec& spec) {
  check_field_types(spec);
  require_range("experts", spec.experts, 1, max_experts);
  require_range("top_k", spec.top_k, 1, std::min(max_top_k, spec.experts));
  require_width("hidden", spec.hidden, 8);
  require_width("intermediate", spec.intermediate, 8);
  require_width("shared_intermediate", spec.shared_intermediate, 0);
  require(shared_slices(spec) <= max_shared_slices,
          "shared_intermediate is {}; it may be at most {} x intermediate = {}", spec.shared_intermediate,
          max_shared_slices, max_shared_slices * spec.intermediate);
  require(!spec.shared_gate || spec.shared_intermediate > 0,
          "shared_gate is set, but shared_intermediate is 0; give the shared expert's width");
  check_activation(spec);
  check_router(spec);
  check_sharding(spec);
  check_format(spec);
  check_gemm_only(spec);
}

std::array<Spec, 2> grouped_gemms_of(const Spec& layer) {
  Spec up{.experts = local_experts(layer), .top_k = 1, .dtype = layer.dtype, .weights = layer.weights};
  up.activation = Activation::none;
  up.layout = Layout::sorted;
  up.gemm_only = true;
  up.transposed = layer.transposed;
  up.group_size = layer.group_size;
  up.zero_points = layer.zero_points;
  up.scale_dtype = layer.scale_dtype;
  Spec down = up;
  up.hidden = layer.hidden;
  up.intermediate = layer.intermediate * (is_gated(layer) ? 2 : 1);
  up.gate_up_bias = layer.gate_up_bias;
  down.hidden = layer.intermediate;
  down.intermediate = layer.hidden;
  down.gate_up_bias = layer.down_bias;
  return {up, down};
}

void check_buildable(const Spec& spec, int max_tokens) {
  check_spec(spec);
  require_range("max_tokens", max_tokens, 1, max_plan_tokens);
  check_supported(spec);
}

}  // namespace moejit::codegen
