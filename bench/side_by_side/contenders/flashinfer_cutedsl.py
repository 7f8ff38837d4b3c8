"""FlashInfer's CuTe-DSL kernels for Hopper: a gathering GEMM with the activation, and one that adds to the output."""

import functools
from typing import NamedTuple

from flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion import interleave_up_gate_sm90
from flashinfer.fused_moe.cute_dsl.sm90_fused_moe import cute_dsl_fused_moe_bf16
from torch import Tensor

from ..data import Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import route

PACKAGE = "flashinfer-python"
FORMATS = ("bf16",)


class Tactic(NamedTuple):
    height: int
    up_width: int
    down_width: int
    swizzle: int = 1
    cluster: int = 1
    along_rows: bool = False


def load(layer: Layer, weights: Weights) -> tuple[Tensor, Tensor]:
    return interleave_up_gate_sm90(weights.gate_up.values), weights.down.values


def _run(layer: Layer, tactic: Tactic, weights: tuple[Tensor, Tensor], x: Tensor, logits: Tensor) -> Tensor:
    shares, ids = route(logits, layer.top_k)
    up = (tactic.height, tactic.up_width), tactic.swizzle
    down = (tactic.height, tactic.down_width), (1, tactic.cluster), tactic.along_rows
    return cute_dsl_fused_moe_bf16(
        x, ids, shares, *weights, layer.experts, layer.top_k, tactic=(tactic.height, up, down)
    )


def tactics(row: Row) -> list[Tactic]:
    """A few of the hundreds that its tuner would try, within that tuner's own rules."""
    if row.rows_per_expert <= 32:
        return [Tactic(64, 64, 64), Tactic(64, 64, 128), Tactic(64, 128, 64), Tactic(64, 128, 128)]
    found = [Tactic(64, 128, 128), Tactic(128, 128, 128), Tactic(128, 256, 256)]
    if row.layer.intermediate <= 384:
        return [*found, Tactic(128, 256, 128, along_rows=True), Tactic(128, 256, 256, along_rows=True)]
    return [*found, Tactic(128, 256, 256, swizzle=8), Tactic(128, 256, 256, swizzle=8, cluster=2)]


def variants(row: Row) -> dict[str, Variant]:
    name = "{0}x{1} then {0}x{2} swizzle {3} cluster {4} along rows {5}"
    return {name.format(*tactic): functools.partial(_run, row.layer, tactic) for tactic in tactics(row)}
