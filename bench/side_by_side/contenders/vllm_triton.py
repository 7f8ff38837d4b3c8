"""vLLM's Triton kernel, with the ops and in the order of its TritonExperts, at the best of several tiles."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
import triton.language as tl
import vllm
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.fused_moe import (
    _prepare_expert_assignment,
    get_default_config,
    invoke_fused_moe_triton_kernel,
)

from ..data import FP8_BLOCK, Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import quantize, route, sum_slots, swiglu

PACKAGE = "vllm"
FORMATS = ("bf16", "fp8_block")

Tile = tuple[int, ...]
TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
SHIPPED = Path(vllm.__file__).parent / "model_executor/layers/fused_moe/configs"
# Further tiles, by the most rows an expert that they are meant for.
MORE_TILES: dict[str, dict[float, list[Tile]]] = {
    "bf16": {
        1.1: [(16, 32, 256, 1, 4, 3), (16, 32, 128, 1, 4, 5), (16, 64, 128, 1, 4, 5), (16, 64, 256, 1, 4, 3)],
        16: [(16, 64, 128, 1, 4, 3), (16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 3), (32, 128, 128, 1, 4, 3)],
        64: [(64, 64, 64, 1, 4, 4), (64, 128, 64, 1, 4, 4), (64, 256, 64, 1, 8, 4), (128, 128, 64, 16, 8, 4)],
        float("inf"): [
            (64, 128, 64, 1, 4, 3),
            (128, 128, 64, 1, 8, 3),
            (128, 256, 64, 1, 8, 4),
            (128, 256, 64, 16, 8, 4),
        ],
    },
    "fp8_block": {
        16: [(16, 32, 128, 1, 4, 5), (16, 64, 128, 1, 4, 5), (16, 128, 128, 1, 4, 3), (16, 128, 128, 1, 8, 4)],
        64: [(32, 128, 128, 1, 4, 3), (64, 64, 128, 1, 4, 3), (64, 128, 128, 1, 4, 3), (64, 128, 128, 1, 4, 4)],
        float("inf"): [(64, 128, 128, 1, 4, 3), (64, 128, 128, 16, 4, 4), (128, 128, 128, 1, 8, 4)],
    },
}


def load(layer: Layer, weights: Weights) -> Weights:
    return weights


def _run(layer: Layer, tile: Tile, weights: Weights, x: Tensor, logits: Tensor) -> Tensor:
    config = dict(zip(TILE_FIELDS, tile))
    fp8 = layer.weights == "fp8_block"
    shares, ids = route(logits, layer.top_k)
    blocks = _prepare_expert_assignment(ids, config, len(x), layer.top_k, layer.experts, None)

    def multiply(rows: Tensor, scales: Tensor | None, projection: Projection, is_down: bool) -> Tensor:
        output = x.new_empty(len(x), layer.top_k, projection.values.shape[1])
        invoke_fused_moe_triton_kernel(
            *(rows, projection.values, output, scales, projection.scales, shares if is_down else None, *blocks),
            mul_routed_weight=is_down,
            top_k=1 if is_down else layer.top_k,
            config=config,
            compute_type=tl.bfloat16,
            use_fp8_w8a8=fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=[FP8_BLOCK, FP8_BLOCK] if fp8 else None,
        )
        return output

    if not fp8:
        active = swiglu(multiply(x, None, weights.gate_up, False).flatten(0, 1))
        return sum_slots(multiply(active, None, weights.down, True))
    rows, scales = quantize(x)
    gate_up = multiply(rows, scales, weights.gate_up, False).flatten(0, 1)
    rows, scales = ops.silu_and_mul_per_block_quant(gate_up, FP8_BLOCK, torch.float8_e4m3fn)
    return sum_slots(multiply(rows, scales, weights.down, True))


def _vllm_configs(row: Row) -> Iterator[dict[str, int]]:
    layer = row.layer
    fp8 = layer.weights == "fp8_block"
    quantization = ("fp8_w8a8", [FP8_BLOCK, FP8_BLOCK]) if fp8 else (None, None)
    yield get_default_config(row.tokens, layer.experts, layer.intermediate, layer.hidden, layer.top_k, *quantization)
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if fp8 else ""
    for gpu in ("H100_80GB_HBM3", "H200"):
        path = SHIPPED / f"E={layer.experts},N={layer.intermediate},device_name=NVIDIA_{gpu}{suffix}.json"
        if path.exists():
            configs = {int(key): config for key, config in json.loads(path.read_text()).items() if key.isdecimal()}
            yield configs[min(configs, key=lambda tokens: abs(tokens - row.tokens))]


def variants(row: Row) -> dict[str, Variant]:
    tiles = [tuple(config[field] for field in TILE_FIELDS) for config in _vllm_configs(row)]
    tiles += next(more for most, more in MORE_TILES[row.layer.weights].items() if row.rows_per_expert <= most)
    name = "{}x{}x{} group {} warps {} stages {}"
    return {name.format(*tile): functools.partial(_run, row.layer, tile) for tile in tiles}
