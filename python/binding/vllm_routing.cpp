// vLLM's top-k, align and sum. docs/drop-ins.md has the contracts.
#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

void plain_top_k(const Spec& spec, const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& slot_numbers,
                 const TorchTensor& logits, const MaybeTensor& bias, const MaybeTensor& is_padding) {
  TopKArgs args;
  args.selection_bias = describe(bias);
  args.is_padding = describe(is_padding);
  args.slot_numbers = describe(slot_numbers);
  args.choice_major = 1;
  run_top_k(spec, args, logits, weights, ids);
}

void topk_softmax(const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& slot_numbers,
                  const TorchTensor& logits, bool renormalize, const MaybeTensor& bias, const MaybeTensor& is_padding) {
  const Spec spec = bias ? Spec{.router = Router::softmax_bias, .renormalize = renormalize, .norm_floor = 0}
                         : Spec{.router = Router::softmax, .renormalize = renormalize};
  plain_top_k(spec, weights, ids, slot_numbers, logits, bias, is_padding);
}

void topk_sigmoid(const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& slot_numbers,
                  const TorchTensor& logits, bool renormalize, const MaybeTensor& bias, double scale,
                  const MaybeTensor& is_padding) {
  const Spec spec{
      .router = Router::sigmoid_bias, .renormalize = renormalize, .routed_scale = static_cast<float>(scale)};
  plain_top_k(spec, weights, ids, slot_numbers, logits, bias, is_padding);
}

using WeightsAndIds = std::tuple<TorchTensor, TorchTensor>;

WeightsAndIds top_k_in_groups(TopKArgs& args, const TorchTensor& scores, std::int64_t groups, std::int64_t top_groups,
                              std::int64_t top_k, bool renormalize, double scale) {
  require(top_k >= 1, "topk is {}; it must be at least 1", top_k);
  const Tensor rows = describe(scores);
  const TorchTensor weights = allocate(rows.device, {rows.shape[0], top_k}, ScalarType::Float);
  const TorchTensor ids = allocate(rows.device, {rows.shape[0], top_k}, ScalarType::Int);
  const Spec spec{.router = Router::sigmoid_grouped,
                  .renormalize = renormalize,
                  .routed_scale = static_cast<float>(scale),
                  .groups = narrow(groups),
                  .top_groups = narrow(top_groups)};
  run_top_k(spec, args, scores, weights, ids);
  return {weights, ids};
}

WeightsAndIds grouped_topk(const TorchTensor& scores, std::int64_t groups, std::int64_t top_groups, std::int64_t top_k,
                           bool renormalize, double scale, const TorchTensor& bias, std::int64_t scoring_func,
                           const MaybeTensor& is_padding) {
  require(scoring_func == 0 || scoring_func == 1, "scoring_func is {}; use 0 for scores as given, or 1 for sigmoid",
          scoring_func);
  TopKArgs args;
  args.selection_bias = describe(bias);
  args.is_padding = describe(is_padding);
  args.activated = scoring_func == 0;
  return top_k_in_groups(args, scores, groups, top_groups, top_k, renormalize, scale);
}

WeightsAndIds grouped_topk_with_sums(const TorchTensor& scores, const TorchTensor& scores_with_bias,
                                     std::int64_t groups, std::int64_t top_groups, std::int64_t top_k, bool renormalize,
                                     double scale) {
  TopKArgs args;
  args.selection_bias = describe(scores_with_bias);
  args.bias_includes_scores = 1;
  args.activated = 1;
  return top_k_in_groups(args, scores, groups, top_groups, top_k, renormalize, scale);
}

void moe_align_block_size(const TorchTensor& ids, std::int64_t experts, std::int64_t block_rows,
                          const TorchTensor& sorted_slots, const TorchTensor& block_experts,
                          const TorchTensor& used_entries, const MaybeTensor& expert_map,
                          const MaybeTensor& kept_slots) {
  AlignArgs args;
  args.expert_map = describe(expert_map);
  args.kept_slots = viewed(describe(kept_slots), {ids.numel()});
  run_align({.experts = narrow(experts), .expert_map = expert_map.has_value()}, args, ids, block_rows, sorted_slots,
            block_experts, used_entries);
}

void moe_sum(const TorchTensor& input, const TorchTensor& output, const MaybeTensor& ids,
             const MaybeTensor& expert_map) {
  SumArgs args;
  args.ids = describe(ids);
  args.expert_map = describe(expert_map);
  run_sum(args, input, output);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "topk_softmax(Tensor(a!) topk_weights, Tensor(b!) topk_indices, Tensor(c!) token_expert_indices, "
      "Tensor gating_output, bool renormalize=False, Tensor? bias=None, Tensor? is_padding=None) -> ()");
  library.def(
      "topk_sigmoid(Tensor(a!) topk_weights, Tensor(b!) topk_indices, Tensor(c!) token_expert_indices, "
      "Tensor gating_output, bool renormalize=False, Tensor? bias=None, float routed_scaling_factor=1.0, "
      "Tensor? is_padding=None) -> ()");
  library.def(
      "grouped_topk(Tensor scores, int n_group, int topk_group, int topk, bool renormalize, "
      "float routed_scaling_factor, Tensor bias, int scoring_func, Tensor? is_padding=None) -> (Tensor, Tensor)");
  library.def(
      "grouped_topk.with_sums(Tensor scores, Tensor scores_with_bias, int n_group, int topk_group, int topk, "
      "bool renormalize, float routed_scaling_factor) -> (Tensor, Tensor)");
  for (const std::string name : {"moe_align_block_size", "sgl_moe_align_block_size"}) {
    const std::string schema =
        name +
        "(Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, Tensor(b!) experts_ids, "
        "Tensor(c!) num_tokens_post_pad, Tensor? maybe_expert_map=None, Tensor(d!)? scatter_idx=None) -> ()";
    library.def(schema.c_str());
  }
  library.def("moe_sum(Tensor input, Tensor(a!) output, Tensor? topk_ids=None, Tensor? expert_map=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("topk_softmax", TORCH_BOX(&topk_softmax));
  library.impl("topk_sigmoid", TORCH_BOX(&topk_sigmoid));
  library.impl("grouped_topk", TORCH_BOX(&grouped_topk));
  library.impl("grouped_topk.with_sums", TORCH_BOX(&grouped_topk_with_sums));
  library.impl("moe_align_block_size", TORCH_BOX(&moe_align_block_size));
  library.impl("sgl_moe_align_block_size", TORCH_BOX(&moe_align_block_size));
  library.impl("moe_sum", TORCH_BOX(&moe_sum));
}

}  // namespace moejit::binding
