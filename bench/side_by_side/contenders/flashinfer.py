"""FlashInfer's Hopper kernels that do both GEMMs in one block: its Colonels family, from Alpha-MoE, and monomoe."""

import functools
import math

import torch
from flashinfer.fused_moe import monomoe
from flashinfer.fused_moe.backends.colonels.prepare import interleave_gate_up
from flashinfer.fused_moe.backends.colonels.runtime import launch, precompile_kernels
from flashinfer.fused_moe.backends.colonels.tactics import ColonelsTactic
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

from ..data import Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import quantize, route

PACKAGE = "flashinfer-python"
FORMATS = ("bf16", "fp8_block")

SWIGLU = 0
HOPPER = 90
MONOMOE_LAYER = Layer("fp8_block", experts=256, top_k=8, hidden=2048, intermediate=512)
MONOMOE_TOKENS = 8
GEMV_TILES = ((16, 1, 1), (32, 2, 1), (64, 4, 1), (64, 4, 2))
Loaded = tuple[Weights, Tensor | None]  # Colonels interleaves the scales too; monomoe takes them as they were


def load(layer: Layer, weights: Weights) -> Loaded:
    def interleave(tensor: Tensor, rows: int) -> Tensor:
        gate, up = tensor.view(torch.uint8).chunk(2, dim=1)
        return interleave_gate_up(torch.cat([up, gate], dim=1), rows).view(tensor.dtype)

    values, scales = weights.gate_up
    return Weights(
        Projection(interleave(values, 8), None if scales is None else interleave(scales, 1)), weights.down
    ), scales


def _colonels(layer: Layer, tactic: ColonelsTactic, loaded: Loaded, x: Tensor, logits: Tensor) -> Tensor:
    (gate_up, down), _ = loaded
    output = torch.empty_like(x)
    shares, ids = route(logits, layer.top_k)
    if tactic.variant == "bf16_gemv":
        blocks = (ids, ids.new_empty(1), ids.new_empty(1))
    else:
        blocks = moe_align_block_size(ids, tactic.block_m, layer.experts, pad_sorted_ids=True)
    x, x_scales = (x, None) if down.scales is None else quantize(x)
    scales = {"x_scale": x_scales, "w1_scale": gate_up.scales, "w2_scale": down.scales}
    if not launch(tactic, SWIGLU, x, gate_up.values, down.values, blocks, shares, output, **scales):
        raise RuntimeError(f"{tactic} does not fit this layer or GPU")
    return output


def _monomoe(layer: Layer, scratch: Tensor, loaded: Loaded, x: Tensor, logits: Tensor) -> Tensor:
    (gate_up, down), scales = loaded
    return monomoe.mono_moe(
        x, logits, gate_up.values, scales, *down, layer.top_k, scratchpad=scratch, interleave_up=False
    )


def _tactics(row: Row) -> list[ColonelsTactic]:
    """A few of its several hundred: each kind of tile, at a height that nearly every expert's rows fill evenly."""
    rows = row.rows_per_expert + 2 * math.sqrt(row.rows_per_expert)
    height = 8 if rows <= 8.5 else 16 * math.ceil(rows / math.ceil(rows / 128) / 16)
    few_stages = 3 if height <= 32 else 2
    plain = "bf16" if row.layer.weights == "bf16" else "w8a8"
    tactics = [ColonelsTactic(plain, height, 64, 4, few_stages)]
    for kind, block_m in ((plain, height), (f"{plain}_persistent", max(height, 16))):
        tactics += [ColonelsTactic(kind, block_m, 32, 8, 4), ColonelsTactic(kind, min(block_m, 64), 64, 8, few_stages)]
    if plain == "bf16" and row.tokens <= 4:
        tactics += [ColonelsTactic("bf16_gemv", block_n=n, warp_n=warps, z_split=z) for n, warps, z in GEMV_TILES]
    return [tactic for tactic in tactics if tactic.supports_shape(row.layer.hidden, row.layer.intermediate, True)]


def variants(row: Row) -> dict[str, Variant]:
    if row.layer.intermediate > 1024 and row.rows_per_expert > 64:
        return {}  # Every 128 or 256 columns of an expert add to the output in memory, so these rows are not its case
    tactics = _tactics(row)
    precompile_kernels(tactics, SWIGLU, HOPPER)
    name = "{0.variant} {0.block_m}x{0.block_n} warps {0.warp_n} stages {0.stages} split {0.z_split}"
    found: dict[str, Variant] = {
        name.format(tactic): functools.partial(_colonels, row.layer, tactic) for tactic in tactics
    }
    if row.layer == MONOMOE_LAYER and row.tokens <= MONOMOE_TOKENS:
        found["monomoe"] = functools.partial(_monomoe, row.layer, monomoe.alloc_scratchpad(torch.device("cuda")))
    return found
