// vLLM's quantised grouped GEMMs, on its own layouts. docs/drop-ins.md has the contracts.
#include <utility>

#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

// vLLM's ScalarType ids
constexpr std::int64_t uint4b8 = 0x4000000100400;
constexpr std::int64_t uint8b128 = 0x4000001000800;
constexpr std::int64_t uint4 = 0x4000000000400;
constexpr std::int64_t uint8 = 0x4000000000800;
constexpr std::int64_t float8_e4m3fn = 0xA000000010304;
constexpr std::int64_t float4_e2m1f = 0x2000000010102;

/// vLLM passes a tensor without elements for one that is absent.
bool has_values(const MaybeTensor& tensor) { return tensor && tensor->numel() > 0; }

Tensor describe_values(const MaybeTensor& tensor) { return has_values(tensor) ? describe(tensor) : Tensor{}; }

WeightFormat marlin_format(std::int64_t type, ScalarType scale_dtype, bool has_zeros) {
  require((type == uint4 || type == uint8) == has_zeros,
          "zeros are {}; the weight types uint4 and uint8 alone have them", has_zeros ? "given" : "missing");
  const bool exponents = scale_dtype == ScalarType::Float8_e8m0fnu || scale_dtype == ScalarType::Byte;
  require(type != float8_e4m3fn || !exponents, "the weights are mxfp8, which moejit does not have; use 16-bit scales");
  switch (type) {
    case uint4:
    case uint4b8: return WeightFormat::int4;
    case uint8:
    case uint8b128: return WeightFormat::int8;
    case float8_e4m3fn: return WeightFormat::fp8_group;
    case float4_e2m1f: return exponents ? WeightFormat::mxfp4 : WeightFormat::nvfp4;
    default:
      throw Failure(Fault::unsupported,
                    "the weight type is {:#x}; use uint4, uint4b8, uint8, uint8b128, float8_e4m3fn or float4_e2m1f",
                    type);
  }
}

/// One GEMM on another library's layout, where slot s reads input row s / top_k and writes output row s.
struct ForeignGemm {
  Spec spec{.activation = Activation::none, .gemm_only = true};
  Args args;

  void take_blocks(const TorchTensor& sorted_slots, const TorchTensor& block_experts, const TorchTensor& used_entries,
                   std::int64_t block_rows) {
    args.sorted_slots = describe(sorted_slots);
    args.block_experts = describe(block_experts);
    args.used_entries = describe(used_entries);
    args.block_rows = narrow(block_rows);
  }

  void take_marlin(const TorchTensor& weights, const TorchTensor& scales, const MaybeTensor& zeros,
                   const MaybeTensor& group_index, const MaybeTensor& order, std::int64_t type, bool is_k_full) {
    spec.weights = marlin_format(type, scales.scalar_type(), has_values(zeros));
    spec.weight_layout = WeightLayout::marlin;
    spec.act_order = has_values(group_index);
    spec.indexed_groups = spec.act_order && !is_k_full;
    args.gate_up = describe(weights);
    args.group_scales = describe(scales);
    args.group_zeros = describe_values(zeros);
    if (spec.act_order) args.input_order = describe(order);
    if (spec.indexed_groups) args.group_index = describe(group_index);
  }

  void run(const TorchTensor& input, const TorchTensor& output, std::int64_t top_k) {
    const bool marlin = spec.weight_layout == WeightLayout::marlin;
    args.input = describe(input);
    spec.dtype = dtype_of(args.input);
    spec.experts = axis_size("the weight tensor", args.gate_up, 3, 0);
    spec.top_k = narrow(top_k);
    spec.hidden = axis_size("the input", args.input, 2, 1);
    spec.intermediate = axis_size("the scale tensor", args.group_scales, 3, marlin ? 2 : 1);
    spec.zero_points = is_given(args.group_zeros);
    spec.gate_up_bias = is_given(args.gate_up_bias);
    const int groups = axis_size("the scale tensor", args.group_scales, 3, marlin ? 1 : 2);
    if (spec.weights == WeightFormat::mxfp4 || spec.weights == WeightFormat::nvfp4) {
      if (dtype_of(args.group_scales) == DType::e4m3) args.group_scales.dtype = MOEJIT_UINT8;
    } else {
      spec.scale_dtype = dtype_of(args.group_scales);
      if (!spec.indexed_groups) spec.group_size = groups > 1 ? spec.hidden / groups : 0;
    }
    // A rank may hold fewer experts than a token chooses.
    if (spec.top_k > spec.experts) spec.local_experts = std::exchange(spec.experts, spec.top_k);

    const std::int64_t rows = args.input.shape[0];
    args.ids = viewed(args.ids, {rows, top_k});
    args.weights = viewed(args.weights, {rows, top_k});
    args.output = viewed(describe(output), {rows * top_k, spec.intermediate});
    run_plan(spec, args);
  }
};

void check_sizes(const TorchTensor& input, std::int64_t rows, std::int64_t depth) {
  const auto sizes = input.sizes();
  require(sizes.size() == 2 && sizes[0] == rows && sizes[1] == depth,
          "a has shape {}; by size_m and size_k it must be [{}, {}]", std::span(sizes.data(), sizes.size()), rows,
          depth);
}

void moe_wna16_gemm_out(const TorchTensor& input, const TorchTensor& output, const TorchTensor& weights,
                        const TorchTensor& scales, const MaybeTensor& zeros, const MaybeTensor& slot_weights,
                        const TorchTensor& sorted_slots, const TorchTensor& block_experts,
                        const TorchTensor& used_entries, std::int64_t top_k, std::int64_t block_rows,
                        std::int64_t bits) {
  require(bits == 4 || bits == 8, "bit is {}; it must be 4 or 8", bits);
  ForeignGemm gemm;
  gemm.spec.weights = bits == 4 ? WeightFormat::int4 : WeightFormat::int8;
  gemm.spec.weight_layout = WeightLayout::wna16;
  gemm.args.gate_up = describe(weights);
  gemm.args.group_scales = describe(scales);
  gemm.args.group_zeros = describe_values(zeros);
  gemm.args.weights = describe(slot_weights);
  gemm.take_blocks(sorted_slots, block_experts, used_entries, block_rows);
  gemm.run(input, output, top_k);
}

void moe_wna16_marlin_gemm_out(const TorchTensor& input, const TorchTensor& output, const TorchTensor& weights,
                               const MaybeTensor& bias, const TorchTensor& scales, const MaybeTensor& global_scale,
                               const MaybeTensor& zeros, const MaybeTensor& group_index, const MaybeTensor& order,
                               const TorchTensor& sorted_slots, const TorchTensor& block_experts,
                               const TorchTensor& used_entries, const MaybeTensor& slot_weights,
                               std::int64_t block_rows, std::int64_t top_k, std::int64_t type, bool is_k_full) {
  ForeignGemm gemm;
  gemm.take_marlin(weights, scales, zeros, group_index, order, type, is_k_full);
  gemm.args.gate_up_bias = describe(bias);
  gemm.args.gate_up_scales = describe(global_scale);
  gemm.args.weights = describe(slot_weights);
  gemm.take_blocks(sorted_slots, block_experts, used_entries, block_rows);
  gemm.run(input, output, top_k);
}

/// The ids say all that the sorted list does, and the locks are not needed.
TorchTensor marlin_gemm_moe(const TorchTensor& input, const TorchTensor& weights, const TorchTensor& /*sorted_slots*/,
                            const TorchTensor& slot_weights, const TorchTensor& ids, const TorchTensor& scales,
                            const TorchTensor& zeros, const TorchTensor& group_index, const TorchTensor& order,
                            const TorchTensor& /*locks*/, std::int64_t type, std::int64_t tokens, std::int64_t width,
                            std::int64_t depth, bool is_k_full, std::int64_t experts, std::int64_t top_k,
                            std::int64_t /*block_rows*/, bool replicate_input, bool apply_weights) {
  ForeignGemm gemm;
  gemm.take_marlin(weights, scales, zeros, group_index, order, type, is_k_full);
  require(experts == gemm.args.gate_up.shape[0], "num_experts is {}, but the weights are those of {}", experts,
          gemm.args.gate_up.shape[0]);
  require(top_k >= 1 && width >= 1, "topk is {} and size_n is {}; both must be at least 1", top_k, width);
  check_sizes(input, replicate_input ? tokens : std::int64_t{narrow(tokens)} * narrow(top_k), depth);
  gemm.args.ids = describe(ids);
  if (apply_weights) gemm.args.weights = describe(slot_weights);
  TorchTensor output = allocate(gemm.args.gate_up.device, {tokens, top_k, width}, input.scalar_type());
  gemm.run(input, output, replicate_input ? top_k : 1);
  return output;
}

}  // namespace

// The compiler cannot trace an op that returns an argument it has written. So the ops of that kind are split, in
// moejit/_tracing.py, into an `_out` op and the return.
STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "moe_wna16_gemm(Tensor input, Tensor(a!) output, Tensor b_qweight, Tensor b_scales, Tensor? b_qzeros, "
      "Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_pad, int top_k, "
      "SymInt BLOCK_SIZE_M, int BLOCK_SIZE_N, int BLOCK_SIZE_K, int bit) -> Tensor(a!)");
  library.def(
      "moe_wna16_gemm_out(Tensor input, Tensor(a!) output, Tensor b_qweight, Tensor b_scales, Tensor? b_qzeros, "
      "Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_pad, int top_k, "
      "SymInt block_size, int bit) -> ()");
  library.def(
      "moe_wna16_marlin_gemm(Tensor a, Tensor(a!)? c_or_none, Tensor b_q_weight, Tensor? b_bias_or_none, "
      "Tensor b_scales, Tensor? a_scales, Tensor? global_scale, Tensor? b_zeros_or_none, Tensor? g_idx_or_none, "
      "Tensor? perm_or_none, Tensor workspace, Tensor sorted_token_ids, Tensor expert_ids, "
      "Tensor num_tokens_past_padded, Tensor topk_weights, int moe_block_size, int top_k, bool mul_topk_weights, "
      "int b_type_id, SymInt size_m, SymInt size_n, SymInt size_k, bool is_full_k, bool use_atomic_add, "
      "bool use_fp32_reduce, bool is_zp_float, int thread_k=-1, int thread_n=-1, int blocks_per_sm=-1) -> Tensor(a!)");
  library.def(
      "moe_wna16_marlin_gemm.without_act_order(Tensor a, Tensor(a!)? c_or_none, Tensor b_q_weight, "
      "Tensor? b_bias_or_none, Tensor b_scales, Tensor? global_scale, Tensor? b_zeros_or_none, Tensor workspace, "
      "Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_past_padded, Tensor topk_weights, "
      "int moe_block_size, int top_k, bool mul_topk_weights, int b_type_id, SymInt size_m, SymInt size_n, "
      "SymInt size_k, bool use_atomic_add, bool use_fp32_reduce, bool is_zp_float, int thread_k=-1, int thread_n=-1, "
      "int blocks_per_sm=-1) -> Tensor(a!)");
  library.def(
      "moe_wna16_marlin_gemm_out(Tensor a, Tensor(a!) c, Tensor b_q_weight, Tensor? b_bias, Tensor b_scales, "
      "Tensor? global_scale, Tensor? b_zeros, Tensor? g_idx, Tensor? perm, Tensor sorted_token_ids, Tensor expert_ids, "
      "Tensor num_tokens_past_padded, Tensor? topk_weights, int moe_block_size, int top_k, int b_type_id, "
      "bool is_full_k) -> ()");
  library.def(
      "marlin_gemm_moe(Tensor a, Tensor b_q_weights, Tensor sorted_ids, Tensor topk_weights, Tensor topk_ids, "
      "Tensor b_scales, Tensor b_zeros, Tensor g_idx, Tensor perm, Tensor workspace, int b_q_type, SymInt size_m, "
      "SymInt size_n, SymInt size_k, bool is_k_full, int num_experts, int topk, int moe_block_size, "
      "bool replicate_input, bool apply_weights) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("moe_wna16_gemm_out", TORCH_BOX(&moe_wna16_gemm_out));
  library.impl("moe_wna16_marlin_gemm_out", TORCH_BOX(&moe_wna16_marlin_gemm_out));
  library.impl("marlin_gemm_moe", TORCH_BOX(&marlin_gemm_moe));
}

}  // namespace moejit::binding
