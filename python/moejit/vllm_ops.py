"""Drop-ins for vLLM's `torch.ops._moe_C`. docs/drop-ins.md has their arguments."""

from moejit._library import ops

topk_softmax = ops.topk_softmax
topk_sigmoid = ops.topk_sigmoid
grouped_topk = ops.grouped_topk
moe_align_block_size = ops.moe_align_block_size
sgl_moe_align_block_size = ops.sgl_moe_align_block_size
moe_sum = ops.moe_sum
moe_wna16_gemm = ops.moe_wna16_gemm
marlin_gemm_moe = ops.marlin_gemm_moe
moe_wna16_marlin_gemm = ops.moe_wna16_marlin_gemm
