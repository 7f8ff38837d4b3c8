// The description of one MoE layer. docs/spec.md gives each field's formula.
#pragma once

#include <cstdint>

#include "moejit/enums.hpp"

namespace moejit {

struct Spec {
  std::int32_t experts = 0;  ///< All that the router chooses from, on every rank
  std::int32_t top_k = 0;
  std::int32_t hidden = 0;        ///< The width that the experts see
  std::int32_t intermediate = 0;  ///< This rank's slice of an expert's width
  DType dtype = DType::bf16;
  WeightFormat weights = WeightFormat::native;

  Router router = Router::softmax;
  bool renormalize = true;      ///< Divide the chosen weights by their sum; sparsemixer and sigmoid_on_input never do
  float routed_scale = 1.0F;    ///< Multiplies the router's weights; never supplied weights or the shared expert
  std::int32_t groups = 1;      ///< softmax_group_max and sigmoid_grouped: contiguous groups of experts...
  std::int32_t top_groups = 1;  ///< ...and how many of them a token may use
  float norm_floor = 1e-12F;    ///< softmax_bias: the least sum to divide by
  float jitter = 0.01F;         ///< sparsemixer: the model's router_jitter_noise
  bool hash_routing = false;    ///< Ids come from a table indexed by token id; the router gives only their weights

  Activation activation = Activation::swiglu;
  float activation_limit = 7.0F;    ///< swiglu_oai, swiglu_clamp and swiglu_step
  float activation_alpha = 1.702F;  ///< swiglu_oai
  bool interleaved = false;         ///< Routed experts' gate and up alternate, gate first, in weights and bias
  bool transposed = false;          ///< Routed experts are stored as [E, H, 2I] and [E, I, H]
  bool gate_up_bias = false;
  bool down_bias = false;

  std::int32_t shared_intermediate = 0;  ///< This rank's width S of the shared expert: [2S, H] in halves, and [H, S]
  bool shared_gate = false;              ///< The shared expert's output is scaled by sigmoid(x . w)

  std::int32_t local_experts = 0;  ///< How many experts this rank holds; 0 means all
  std::int32_t first_expert = 0;   ///< The first of them, when they are a range
  bool expert_map = false;         ///< They are named by a map that each call passes
  Layout layout = Layout::tokens;

  bool batch_invariant = false;  ///< A token's bits do not depend on the batch or on tuning

  std::int32_t group_size = 128;  ///< int4 and int8: the weights of a row that share a scale; 32, 64, 128, or 0 for all
  bool zero_points = false;       ///< int4 and int8
  DType scale_dtype = DType::bf16;  ///< int4 and int8: the checkpoint's, bf16 or fp16
  bool act_order = false;           ///< int4 and int8: each expert reads the input's columns in an order of its own
  bool static_scales = false;       ///< FP8 and int8_w8a8: one given scale for each GEMM's activations
  bool quantized_input = false;     ///< FP8 and int8_w8a8: the input arrives in 8 bits, with its scales
  bool smoothing = false;           ///< int8_w8a8: a scale for each expert and column multiplies the activations
  bool weight_only = false;  ///< FP8 and int8_w8a8: activations keep 16 bits, which is slower with many rows an expert

  /// A grouped GEMM alone: the layer ends after its first GEMM and activation, and has no router. K is `hidden` and N
  /// is `intermediate`. Each slot has an output row, which its weight multiplies last.
  bool gemm_only = false;
  WeightLayout weight_layout = WeightLayout::own;
  bool indexed_groups = false;  ///< marlin with act_order: each column of K names its group, as in a shard of K

  friend bool operator==(const Spec&, const Spec&) = default;
};

}  // namespace moejit
