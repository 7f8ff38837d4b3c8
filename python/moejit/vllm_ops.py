"""Drop-ins for vLLM's `torch.ops._moe_C`. docs/drop-ins.md has their arguments."""

from typing import Any

from torch import Tensor

from moejit._library import ops

topk_softmax = ops.topk_softmax
topk_sigmoid = ops.topk_sigmoid
moe_align_block_size = ops.moe_align_block_size
sgl_moe_align_block_size = ops.sgl_moe_align_block_size
moe_sum = ops.moe_sum
moe_wna16_gemm = ops.moe_wna16_gemm
marlin_gemm_moe = ops.marlin_gemm_moe


# These two choose their form here. PyTorch would try each, and print the argument that does not fit into an exception:
# that is slow, and for a tensor it waits for the GPU, which ends a graph's capture.


def grouped_topk(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    with_sums = "scores_with_bias" in keywords or _is_tensor_at(1, arguments)
    return (ops.grouped_topk.with_sums if with_sums else ops.grouped_topk.default)(*arguments, **keywords)


def moe_wna16_marlin_gemm(*arguments: Any, **keywords: Any) -> Tensor:
    forms = ops.moe_wna16_marlin_gemm
    with_act_order = "is_full_k" in keywords or _is_tensor_at(12, arguments)  # Else that is moe_block_size.
    return (forms.default if with_act_order else forms.without_act_order)(*arguments, **keywords)


def _is_tensor_at(place: int, arguments: tuple[object, ...]) -> bool:
    return len(arguments) > place and isinstance(arguments[place], Tensor)
