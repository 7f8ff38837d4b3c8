"""What describes a layer, and its translation into an op's signature."""

from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor


class Settings(TypedDict, total=False):
    """The Spec's fields, with the meanings and defaults of docs/spec.md.

    Sizes are read from the tensors. Only these cannot be: `top_k` for a call with logits; `experts` where a rank holds
    a range of them and gets logits; and the two widths of packed weights.
    """

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    shared_intermediate: int
    weights: str
    router: str
    renormalize: bool
    routed_scale: float
    groups: int
    top_groups: int
    norm_floor: float
    jitter: float
    activation: str
    activation_limit: float
    activation_alpha: float
    interleaved: bool
    transposed: bool
    first_expert: int
    layout: str
    batch_invariant: bool
    group_size: int
    zero_points: bool
    scale_dtype: torch.dtype
    weight_only: bool


class LayerArguments(Settings, total=False):
    """The settings, and a layer's other tensors. Each tensor turns on the Spec's field for it; None is left out."""

    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    shared_gate_up: Tensor | None
    shared_down: Tensor | None
    shared_gate: Tensor | None
    selection_bias: Tensor | None
    expert_scales: Tensor | None
    hash_table: Tensor | None
    expert_map: Tensor | None
    gate_up_scales: Tensor | None
    down_scales: Tensor | None
    shared_gate_up_scales: Tensor | None
    shared_down_scales: Tensor | None
    input_scale: Tensor | None
    activation_scale: Tensor | None
    smoothing: Tensor | None
    input_order: Tensor | None


class CallTensors(TypedDict, total=False):
    """The tensors that change with each call, besides the input and the logits. None is left out."""

    ids: Tensor | None
    weights: Tensor | None
    residual: Tensor | None
    token_ids: Tensor | None
    counts: Tensor | None
    input_scales: Tensor | None
    out: Tensor | None
    chosen_ids: Tensor | None
    chosen_weights: Tensor | None


_DTYPE_NAMES: dict[object, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def as_constant(value: object) -> object:
    """Each value of a setting has its own kernels, so the compiler must not keep it as a symbol."""
    if torch.compiler.is_compiling() and isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def describe(arguments: Mapping[str, object]) -> tuple[list[Tensor], str]:
    """The tensors, and their part of a signature: a name for each tensor, in order, and name=value for the rest."""
    tensors = []
    signature = ""
    for name, value in arguments.items():
        if value is None:
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
            signature += name + ","
            continue
        constant = as_constant(value)
        signature += f"{name}={_DTYPE_NAMES.get(constant, constant)},"
    return tensors, signature
