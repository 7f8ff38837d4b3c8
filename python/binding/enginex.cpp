// EngineX's three functions, whose conventions are not vLLM's. docs/drop-ins.md has the contracts.
#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

/// EngineX fills outputs of any dtype. One that the kernel cannot write is filled from a stand-in.
class AnyOutput {
 public:
  AnyOutput(const TorchTensor& output, ScalarType dtype)
      : output_(output),
        written_(output.scalar_type() == dtype ? output : torch::stable::new_empty(output, output.sizes(), dtype)) {}

  [[nodiscard]] const TorchTensor& written() const { return written_; }

  void finish() {
    if (written_.get() != output_.get()) torch::stable::copy_(output_, written_);
  }

 private:
  TorchTensor output_;
  TorchTensor written_;
};

void enginex_topk_softmax(const TorchTensor& topk_weights, const TorchTensor& ids,
                          const TorchTensor& token_expert_indices, const TorchTensor& logits) {
  AnyOutput weights(topk_weights, ScalarType::Float);
  AnyOutput slot_numbers(token_expert_indices, ScalarType::Int);
  TopKArgs args;
  args.norm_epsilon = 1e-8F;
  if (token_expert_indices.numel() > 0) args.slot_numbers = describe(slot_numbers.written());
  run_top_k({.renormalize = false}, args, logits, weights.written(), ids);
  weights.finish();
  slot_numbers.finish();
}

void enginex_align_block_size(const TorchTensor& ids, std::int64_t experts, std::int64_t block_rows,
                              const TorchTensor& sorted_tokens, const TorchTensor& block_experts,
                              const TorchTensor& used_entries) {
  AlignArgs args;
  args.token_numbers = 1;
  args.tail_expert = 0;
  run_align({.experts = narrow(experts)}, args, ids, block_rows, sorted_tokens, block_experts, used_entries);
}

TorchTensor enginex_fused_experts(const TorchTensor& input, const TorchTensor& w1, const TorchTensor& w2,
                                  const TorchTensor& weights, const TorchTensor& ids, bool fp8, bool int8,
                                  const MaybeTensor& w1_scale, const MaybeTensor& w2_scale, const MaybeTensor& a1_scale,
                                  const MaybeTensor& a2_scale) {
  const bool quantized = fp8 || int8;
  require(!(fp8 && int8), "use_fp8_w8a8 and use_int8_w8a16 are both set; set one");
  require(quantized == w1_scale.has_value() && quantized == w2_scale.has_value(),
          "w1_scale and w2_scale must both be given with use_fp8_w8a8 or use_int8_w8a16, and only then");
  require(a1_scale.has_value() == a2_scale.has_value() && (fp8 || !a1_scale),
          "a1_scale and a2_scale must be given together, and only with use_fp8_w8a8");
  const Tensor first = describe(w1);
  const std::int64_t experts = first.shape[0];
  const std::int64_t up_width = axis_size("w1", first, 3, 2);
  const std::int64_t hidden = axis_size("w2", describe(w2), 3, 2);

  // The 8-bit kernels need K innermost. Transposed views of such weights cost nothing here; others cost a copy.
  Spec spec{.transposed = !quantized && first.strides[1] != 1, .weight_only = int8};
  const auto stored = [&](const TorchTensor& matrix) {
    const TorchTensor oriented = spec.transposed ? matrix : torch::stable::transpose(matrix, 1, 2);
    return oriented.is_contiguous() ? oriented : torch::stable::contiguous(oriented);
  };
  const TorchTensor gate_up = stored(w1);
  const TorchTensor down = stored(w2);

  const bool per_tensor = fp8 && w1_scale->numel() == experts && w2_scale->numel() == experts;
  if (fp8) spec.weights = per_tensor ? WeightFormat::fp8_tensor : WeightFormat::fp8_channel;
  if (int8) spec.weights = WeightFormat::int8_w8a8;
  const MaybeTensor gate_up_scales = spread_scales("w1_scale", w1_scale, experts, per_tensor ? 2 : up_width, true);
  const MaybeTensor down_scales = spread_scales("w2_scale", w2_scale, experts, per_tensor ? 1 : hidden, true);

  Args args;
  args.gate_up = describe(gate_up);
  args.down = describe(down);
  args.gate_up_scales = describe(gate_up_scales);
  args.down_scales = describe(down_scales);
  args.input_scale = describe(a1_scale);
  args.activation_scale = describe(a2_scale);
  return run_experts(spec, args, input, weights, ids);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "enginex_topk_softmax(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!) token_expert_indices, "
      "Tensor gating_output) -> ()");
  library.def(
      "enginex_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_ids, "
      "Tensor(b!) expert_ids, Tensor(c!) num_tokens_post_pad) -> ()");
  library.def(
      "enginex_fused_experts(Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, "
      "bool use_fp8_w8a8, bool use_int8_w8a16, Tensor? w1_scale, Tensor? w2_scale, Tensor? a1_scale, "
      "Tensor? a2_scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("enginex_topk_softmax", TORCH_BOX(&enginex_topk_softmax));
  library.impl("enginex_align_block_size", TORCH_BOX(&enginex_align_block_size));
  library.impl("enginex_fused_experts", TORCH_BOX(&enginex_fused_experts));
}

}  // namespace moejit::binding
