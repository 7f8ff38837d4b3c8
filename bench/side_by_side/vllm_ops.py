"""The small vLLM ops that go around a peer's GEMMs to make a whole layer."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from .data import FP8_BLOCK


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The renormalised weights and the ids, each [T, k]."""
    weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    ops.topk_softmax(weights, ids, torch.empty_like(ids), logits, renormalize=True)
    return weights, ids


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    return per_token_group_quant_fp8(x, FP8_BLOCK, use_ue8m0=False)


def swiglu(gate_up: Tensor) -> Tensor:
    output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    torch.ops._C.silu_and_mul(output, gate_up)
    return output


def sum_slots(slots: Tensor) -> Tensor:
    """[T, k, H] to [T, H]."""
    output = slots.new_empty(len(slots), slots.shape[2])
    ops.moe_sum(slots, output)
    return output
