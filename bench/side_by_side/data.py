"""Seeded weights and inputs, the same in every process, and the layer in fp32 arithmetic."""

from typing import NamedTuple

import torch
from torch import Tensor

from .suite import Layer, Row

INT4_GROUP = 128
MXFP4_GROUP = 32
FP8_BLOCK = 128
CHECKED_TOKENS = 4
ROUTING_DRAWS = 64
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Projection(NamedTuple):
    """Every expert's [N, K] matrix, as checkpoints hold it.

    4-bit values are uint8 [E, N, K / 2] with the even column in the low half, and int4's zero is 8. Scales are fp32
    [E, N / 128, K / 128] for fp8_block, bf16 [E, N, K / 128] for int4, and biased exponents [E, N, K / 32] for mxfp4.
    """

    values: Tensor
    scales: Tensor | None = None


class Weights(NamedTuple):
    gate_up: Projection  # The gate's rows come first
    down: Projection


class Call(NamedTuple):
    x: Tensor
    logits: Tensor


def _projection(layer: Layer, rows: int, depth: int) -> Projection:
    def normal(deviation: float) -> Tensor:
        return torch.empty(layer.experts, rows, depth, dtype=torch.bfloat16).normal_(0, deviation)

    def scales(code_deviation: float, block_rows: int, block_depth: int) -> Tensor:
        if rows % block_rows or depth % block_depth:
            raise ValueError(f"{layer.weights} needs whole {block_rows} x {block_depth} blocks, not {rows} x {depth}")
        draws = torch.rand(layer.experts, rows // block_rows, depth // block_depth)
        return (draws + 0.5) / (code_deviation * depth**0.5)

    if layer.weights == "bf16":
        return Projection(normal(depth**-0.5))
    if layer.weights == "fp8_block":
        return Projection(normal(64).to(torch.float8_e4m3fn), scales(64, FP8_BLOCK, FP8_BLOCK))
    codes = torch.randint(256, (layer.experts, rows, depth // 2), dtype=torch.uint8)
    if layer.weights == "int4":
        return Projection(codes, scales(4.6, 1, INT4_GROUP).bfloat16())
    return Projection(codes, (scales(2.9, 1, MXFP4_GROUP).log2().round() + 127).to(torch.uint8))


def make_weights(layer: Layer) -> Weights:
    torch.cuda.manual_seed(0)
    with torch.device("cuda"):
        gate_up = _projection(layer, 2 * layer.intermediate, layer.hidden)
        return Weights(gate_up, _projection(layer, layer.hidden, layer.intermediate))


def make_calls(row: Row) -> tuple[list[Call], float]:
    """The inputs of a graph's calls, and the mean number of experts that a call uses."""
    layer = row.layer
    draws = []
    torch.cuda.manual_seed(1)
    for _ in range(ROUTING_DRAWS):
        logits = torch.randn(row.calls, row.tokens, layer.experts, device="cuda")
        chosen = torch.zeros_like(logits).scatter_(2, logits.topk(layer.top_k).indices, 1)
        distinct = chosen.amax(1).sum().item() / row.calls
        # Routers break ties differently, so the chosen logits are lifted clear of the rest before rounding.
        draws.append((abs(distinct / row.distinct_experts - 1), distinct, (logits + chosen / 16).bfloat16()))
        if draws[-1][0] <= 0.01:
            break
    _, distinct, logits = min(draws, key=lambda draw: draw[0])
    inputs = torch.randn(row.calls, row.tokens, layer.hidden, dtype=torch.bfloat16, device="cuda")
    return [Call(x, each.clone()) for x, each in zip(inputs, logits)], distinct


def checked_tokens(tensors: list[Tensor]) -> Tensor:
    """From each call's tensor, evenly spaced tokens that include the last."""
    tokens = len(tensors[0])
    step = max(1, (tokens - 1) // (CHECKED_TOKENS - 1))
    return torch.cat([tensor[(tokens - 1) % step :: step] for tensor in tensors]).float()


def _dequantize(projection: Projection, expert: int, weights: str, e2m1: Tensor) -> Tensor:
    values = projection.values[expert]
    if projection.scales is None:
        return values.float()
    scales = projection.scales[expert].float()
    if weights != "fp8_block":
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1).int()
        values, scales = (values - 8, scales) if weights == "int4" else (e2m1[values], (scales - 127).exp2())
    blocks = values.float().view(len(scales), len(values) // len(scales), scales.shape[1], -1)
    return (blocks * scales[:, None, :, None]).view(values.shape)


def reference(layer: Layer, weights: Weights, calls: list[Call]) -> Tensor:
    """The right outputs for the checked tokens."""
    x = checked_tokens([call.x for call in calls])
    logits = checked_tokens([call.logits for call in calls])
    top = logits.topk(layer.top_k)
    shares = torch.zeros_like(logits).scatter_(1, top.indices, top.values.softmax(-1))
    e2m1 = x.new_tensor([*_E2M1, *(-value for value in _E2M1)])
    output = torch.zeros_like(x)
    for expert in top.indices.unique().tolist():
        gate_up, down = (_dequantize(projection, expert, layer.weights, e2m1) for projection in weights)
        gate, up = (x @ gate_up.T).chunk(2, dim=1)
        output.addmm_(torch.nn.functional.silu(gate) * up * shares[:, expert, None], down.T)
    return output
