"""vLLM's Marlin MoE, at the block height that it would choose and at the one below."""

import functools
import types

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    MARLIN_MAX_BLOCKS_PER_SM,
    marlin_make_workspace_new,
    marlin_moe_permute_scales,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin
from vllm.scalar_type import scalar_types

from ..data import INT4_GROUP, MXFP4_GROUP, Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import route, sum_slots, swiglu

PACKAGE = "vllm"
FORMATS = ("int4", "mxfp4")

BLOCK_HEIGHTS = (8, 16, 32, 48, 64)
Loaded = tuple[Weights, Tensor]


def _padded_widths(layer: Layer) -> tuple[int, int]:
    """The hidden and intermediate widths that vLLM gives an mxfp4 layer for Marlin."""
    if layer.weights == "int4":
        return layer.hidden, layer.intermediate
    return layer.hidden + -layer.hidden % 256, layer.intermediate + -layer.intermediate % 128


def _pad_mxfp4(projection: Projection, parts: int, rows: int, depth: int) -> Projection:
    def pad(tensor: Tensor, columns: int, value: int) -> Tensor:
        split = tensor.unflatten(1, (parts, -1))
        padding = (0, columns - split.shape[3], 0, rows - split.shape[2])
        return torch.nn.functional.pad(split, padding, value=value).flatten(1, 2)

    assert projection.scales is not None
    return Projection(pad(projection.values, depth // 2, 0), pad(projection.scales, depth // MXFP4_GROUP, 127))


def _repack_int4(projection: Projection) -> Projection:
    assert projection.scales is not None
    rows, depth = projection.values.shape[1], 2 * projection.values.shape[2]
    codes = ops.gptq_marlin_moe_repack(projection.values.view(torch.int32).mT.contiguous(), depth, rows, 4)
    return Projection(codes, marlin_moe_permute_scales(projection.scales.mT, depth, rows, INT4_GROUP))


def load(layer: Layer, weights: Weights) -> Loaded:
    locks = marlin_make_workspace_new(weights.down.values.device, MARLIN_MAX_BLOCKS_PER_SM)
    if layer.weights == "int4":
        return Weights(*map(_repack_int4, weights)), locks
    hidden, intermediate = _padded_widths(layer)
    gate_up = _pad_mxfp4(weights.gate_up, 2, intermediate, hidden)
    down = _pad_mxfp4(weights.down, 1, hidden, intermediate)
    owner = types.SimpleNamespace(params_dtype=torch.bfloat16)
    gate_up_codes, down_codes, gate_up_scales, down_scales, _, _ = prepare_moe_mxfp4_layer_for_marlin(
        owner, gate_up.values, down.values, gate_up.scales, down.scales, None, None
    )
    return Weights(Projection(gate_up_codes, gate_up_scales), Projection(down_codes, down_scales)), locks


def _run(layer: Layer, height: int, loaded: Loaded, x: Tensor, logits: Tensor) -> Tensor:
    weights, locks = loaded
    hidden, intermediate = _padded_widths(layer)
    shares, ids = route(logits, layer.top_k)
    blocks = moe_align_block_size(ids, height, layer.experts, ignore_invalid_experts=True)

    def multiply(rows: Tensor, projection: Projection, width: int, is_down: bool) -> Tensor:
        output = x.new_empty(ids.numel(), width)
        return ops.moe_wna16_marlin_gemm(
            *(rows, output, projection.values, None, projection.scales, None, None, locks, *blocks, shares),
            moe_block_size=height,
            top_k=1 if is_down else layer.top_k,
            mul_topk_weights=is_down,
            b_q_type=scalar_types.uint4b8 if layer.weights == "int4" else scalar_types.float4_e2m1f,
            size_m=len(rows),
            size_n=width,
            size_k=rows.shape[1],
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )

    padded = x if hidden == layer.hidden else torch.nn.functional.pad(x, (0, hidden - layer.hidden))
    slots = multiply(swiglu(multiply(padded, weights.gate_up, 2 * intermediate, False)), weights.down, hidden, True)
    return sum_slots(slots.view(len(x), layer.top_k, hidden))[:, : layer.hidden]


def variants(row: Row) -> dict[str, Variant]:
    # vLLM takes the first height that an expert's rows fill to under 90%.
    too_low = sum(row.slots / row.layer.experts >= 0.9 * height for height in BLOCK_HEIGHTS)
    heights = BLOCK_HEIGHTS[: too_low + 1][-2:]
    return {f"block {height}": functools.partial(_run, row.layer, height) for height in heights}
