"""torch._grouped_mm on sorted rows, with PyTorch's own ops around it, or with vLLM's fused ones."""

import functools
import importlib.util

import torch
from torch import Tensor

from ..data import Weights
from ..runner import Variant
from ..suite import Layer, Row

PACKAGE = "torch"
FORMATS = ("bf16",)


def load(layer: Layer, weights: Weights) -> list[Tensor]:
    return [projection.values.transpose(1, 2) for projection in weights]


def _with_torch_ops(layer: Layer, weights: list[Tensor], x: Tensor, logits: Tensor) -> Tensor:
    top = logits.topk(layer.top_k)
    experts, slots = top.indices.flatten().short().sort()
    all_experts = torch.arange(layer.experts, dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[slots // layer.top_k], weights[0], ends).chunk(2, dim=1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights[1], ends)
    by_token = torch.empty_like(rows).index_copy_(0, slots, rows).view(len(x), layer.top_k, -1)
    return (top.values.softmax(-1)[:, None] @ by_token)[:, 0]


def _with_vllm_ops(layer: Layer, weights: list[Tensor], x: Tensor, logits: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute, moe_unpermute

    from ..vllm_ops import route, swiglu

    shares, ids = route(logits, layer.top_k)
    rows, _, starts, places, _ = moe_permute(x, None, ids, layer.experts)
    ends = starts[1:].int()
    rows = torch._grouped_mm(swiglu(torch._grouped_mm(rows, weights[0], ends)), weights[1], ends)
    output = torch.empty_like(x)
    moe_unpermute(output, rows, shares, places, starts)
    return output


def variants(row: Row) -> dict[str, Variant]:
    found: dict[str, Variant] = {"torch ops": functools.partial(_with_torch_ops, row.layer)}
    if importlib.util.find_spec("vllm"):
        found["vllm ops"] = functools.partial(_with_vllm_ops, row.layer)
    return found
