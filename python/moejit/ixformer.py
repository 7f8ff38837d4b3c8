"""Drop-ins for the stages of `ixformer::infer`. docs/drop-ins.md has their arguments."""

from moejit._library import ops

topk_softmax = ops.topk_softmax
moe_compute_token_index = moe_compute_token_index_api = ops.moe_compute_token_index
moe_expand_input = ops.moe_expand_input
moe_w16a16_group_gemm = ops.moe_w16a16_group_gemm
silu_and_mul = ops.activation
moe_output_reduce_sum = ops.moe_output_reduce_sum
