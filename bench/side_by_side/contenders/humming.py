"""Humming's GEMMs at its own tiles, in both of the arrangements that vLLM has for them."""

import functools
import json
from typing import Any

import torch
from humming.config import LayerConfig
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import (
    MoEPermuteScratch,
    moe_prepare_scatter,
    moe_unpermute,
)
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

from ..data import FP8_BLOCK, INT4_GROUP, MXFP4_GROUP, Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import route

PACKAGE = "humming-kernels"
WEIGHT_CONFIGS = {
    "fp8_block": {"dtype": "float8e4m3", "group_size": FP8_BLOCK, "group_size_n": FP8_BLOCK},
    "int4": {"dtype": "uint4", "group_size": INT4_GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": MXFP4_GROUP, "scale_dtype": "float8e8m0"},
}
FORMATS = tuple(WEIGHT_CONFIGS)

NO_ACTIVATION: dict[str, Any] = {}
SWIGLU = get_humming_activation(MoEActivation.SILU)


def _load(layer: Layer, projection: Projection, depth: int) -> HummingLayer:
    with torch.device("cuda"):
        module = HummingLayer(
            shape_n=projection.values.shape[1],
            shape_k=depth,
            weight_config=dict(WEIGHT_CONFIGS[layer.weights]),
            input_config={"dtype": "float8e4m3", "group_size": FP8_BLOCK} if layer.weights == "fp8_block" else None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=layer.experts,
            torch_dtype=torch.bfloat16,
        )
    assert projection.scales is not None
    scales = projection.scales.view(module.weight_scale.dtype)
    module.load_from_tensors({"weight": projection.values.view(torch.int32), "weight_scale": scales})
    module.transform()
    return module


def load(layer: Layer, weights: Weights) -> list[HummingLayer]:
    return [_load(layer, weights.gate_up, layer.hidden), _load(layer, weights.down, layer.intermediate)]


@functools.cache
def _settings(config: LayerConfig, slots: int, gemm_type: str) -> tuple[int, dict[str, Any]]:
    """The tile's height, and the GEMM's arguments. One row's tile is compiled, not Humming's whole table."""
    tile = get_heuristics_config(config, shape_m=slots, gemm_type=gemm_type)
    texts = {"compute_config": json.dumps({"gemm_type": gemm_type}), "tuning_config": json.dumps(tile)}
    return tile["block_shape"][0], {"valid_shape_m": slots, **texts}


def _multiply(module: HummingLayer, rows: Tensor, processing: dict[str, Any], **arguments: Any) -> Tensor:
    rows, scales, _ = may_process_input(module.humming_config, rows, **processing)
    return module(rows, input_scale=scales, **arguments)


def _indexed(layer: Layer, modules: list[HummingLayer], x: Tensor, logits: Tensor) -> Tensor:
    shares, ids = route(logits, layer.top_k)
    align = functools.cache(
        lambda height: moe_align_block_size(ids, height, layer.experts, ignore_invalid_experts=True)
    )
    for module, processing, top_k in zip(modules, (NO_ACTIVATION, SWIGLU), (layer.top_k, 1)):
        height, settings = _settings(module.humming_config, ids.numel(), "indexed")
        blocks = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), align(height)))
        x = _multiply(module, x, processing, top_k=top_k, **blocks, **settings)
    return moe_fused_mul_sum(x.view(*ids.shape, -1), shares)


def _grouped(
    layer: Layer, scratch: MoEPermuteScratch, modules: list[HummingLayer], x: Tensor, logits: Tensor
) -> Tensor:
    output = torch.empty_like(x)
    shares, ids = route(logits, layer.top_k)
    starts, places = moe_prepare_scatter(ids, None, scratch)
    for module, processing in zip(modules, ({"layout": "scatter", "scatter_idx": places}, SWIGLU)):
        _, settings = _settings(module.humming_config, ids.numel(), "grouped_contiguous")
        x = _multiply(module, x, processing, expert_layout=starts, **settings)
    moe_unpermute(output, x, shares, places.flatten(), starts)
    return output


def variants(row: Row) -> dict[str, Variant]:
    found: dict[str, Variant] = {"indexed": functools.partial(_indexed, row.layer)}
    if row.rows_per_expert >= 8:  # With fewer, the copy into expert order cannot pay for itself
        experts = row.layer.experts
        found["grouped"] = functools.partial(
            _grouped, row.layer, MoEPermuteScratch(experts, experts, torch.device("cuda"))
        )
    return found
