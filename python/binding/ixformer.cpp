// ixformer's stages; its topk_softmax is vLLM's. docs/drop-ins.md has the contracts.
#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

void moe_compute_token_index(const TorchTensor& ids, const TorchTensor& slot_rows, const TorchTensor& row_slots,
                             const TorchTensor& counts, const MaybeTensor& expert_mask, MaybeTensor host_counts,
                             const MaybeTensor& used_rows, std::int64_t start, std::int64_t end, std::int64_t experts) {
  require(!expert_mask,
          "expert_mask is given, but ixformer does not say what it means; name the experts by their range");
  require(0 <= start && start < end && end <= experts,
          "start_expert_id is {} and end_expert_id is {}; they must enclose some of the {} experts", start, end,
          experts);
  TokenIndexArgs args;
  args.slot_rows = viewed(describe(slot_rows), {ids.numel()});
  args.row_slots = viewed(describe(row_slots), {ids.numel()});
  args.counts = describe(counts);
  args.used_rows = describe(used_rows);
  const Spec spec{.experts = narrow(experts),
                  .local_experts = end - start == experts ? 0 : narrow(end - start),
                  .first_expert = narrow(start)};
  run_sort(OpKind::token_index, spec, args, ids);
  if (host_counts) torch::stable::copy_(*host_counts, counts);
}

void moe_expand_input(const TorchTensor& output, const TorchTensor& input, const TorchTensor& row_slots,
                      const MaybeTensor& /*slot_rows*/, std::int64_t rows, std::int64_t top_k) {
  require(rows >= 0 && rows <= row_slots.numel(), "dst_tokens is {}; it must be from 0 to dst_to_src's {} entries",
          rows, row_slots.numel());
  ExpandArgs args;
  args.input = describe(input);
  args.row_slots = first_rows(viewed(describe(row_slots), {row_slots.numel()}), rows);
  args.output = first_rows(describe(output), rows);
  const Spec spec{
      .top_k = narrow(top_k), .hidden = axis_size("inputs", args.input, 2, 1), .dtype = dtype_of(args.input)};
  run_op(OpKind::expand, spec, args, args.input.device);
}

void moe_w16a16_group_gemm(const TorchTensor& output, const TorchTensor& input, const TorchTensor& weights,
                           const TorchTensor& counts, const MaybeTensor& output_rows, const MaybeTensor& bias,
                           const std::string& format, std::int64_t /*persistent*/, std::int64_t /*output_n*/) {
  require(format == "TN" || format == "NN", "format is '{}'; use TN for weights [E, N, K], or NN for [E, K, N]",
          format);
  const bool transposed = format == "NN";
  Args args;
  args.input = describe(input);
  args.gate_up = describe(weights);
  args.gate_up_bias = describe(bias);
  args.counts = describe(counts);
  args.output_rows = first_rows(describe(output_rows), args.input.shape[0]);
  const Spec spec{.experts = axis_size("weights", args.gate_up, 3, 0),
                  .top_k = 1,
                  .hidden = axis_size("inputs", args.input, 2, 1),
                  .intermediate = axis_size("weights", args.gate_up, 3, transposed ? 2 : 1),
                  .dtype = dtype_of(args.input),
                  .activation = Activation::none,
                  .transposed = transposed,
                  .gate_up_bias = bias.has_value(),
                  .layout = Layout::sorted,
                  .gemm_only = true};
  args.output = viewed(describe(output), {output.numel() / std::max(spec.intermediate, 1), spec.intermediate});
  if (!output_rows) args.output = first_rows(args.output, args.input.shape[0]);
  run_plan(spec, args);
}

void moe_output_reduce_sum(const TorchTensor& output, const TorchTensor& input, const MaybeTensor& weights,
                           const MaybeTensor& mask, const MaybeTensor& residual, double scale) {
  SumArgs args;
  args.weights = describe(weights);
  args.mask = describe(mask);
  args.residual = describe(residual);
  args.scale = static_cast<float>(scale);
  run_sum(args, input, output);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "moe_compute_token_index(Tensor topk_ids, Tensor(a!) src_dst, Tensor(b!) dst_src, Tensor(c!) expert_sizes_gpu, "
      "Tensor? expert_mask, Tensor(d!)? expert_sizes_cpu, Tensor(e!)? expand_tokens_gpu, int start_expert_id, "
      "int end_expert_id, int num_experts) -> ()");
  library.def(
      "moe_expand_input(Tensor(a!) outputs, Tensor inputs, Tensor dst_to_src, Tensor? src_to_dst, SymInt dst_tokens, "
      "int expand_factor) -> ()");
  library.def(
      "moe_w16a16_group_gemm(Tensor(a!) output, Tensor inputs, Tensor weights, Tensor tokens_per_experts, "
      "Tensor? dst_to_src=None, Tensor? bias=None, str format='TN', int persistent=0, SymInt output_n=0) -> ()");
  library.def(
      "moe_output_reduce_sum(Tensor(a!) outputs, Tensor inputs, Tensor? mul_weight=None, Tensor? mask=None, "
      "Tensor? extra_residual=None, float scaling_factor=1.0) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("moe_compute_token_index", TORCH_BOX(&moe_compute_token_index));
  library.impl("moe_expand_input", TORCH_BOX(&moe_expand_input));
  library.impl("moe_w16a16_group_gemm", TORCH_BOX(&moe_w16a16_group_gemm));
  library.impl("moe_output_reduce_sum", TORCH_BOX(&moe_output_reduce_sum));
}

}  // namespace moejit::binding
