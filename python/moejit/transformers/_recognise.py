"""Finds which of a Spec's activations an experts module computes, by running the module's own code.

Names cannot tell: gpt-oss's config says "silu", and `FP8Experts._apply_gate` gains formulas between releases.
"""

import ctypes
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, relu, silu

from moejit._arguments import LayerArguments, as_constant

_PARAMETERS = {
    projection + suffix
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias", "_scale_inv", "_activation_scale")
}
_CHILDREN = {"act_fn", "parametrizations"}


def refusal(module: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f'moejit cannot run {type(module).__name__}: {reason}. Use experts_implementation="grouped_mm" or "eager"'
    )


def _probe(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows of gate and up that hold every pair from 0 and both signs of 2^-4 to 2^16, in half octaves."""
    magnitudes = torch.logspace(-4, 16, 41, base=2, dtype=torch.float32, device=device)
    values = torch.cat([-magnitudes, magnitudes.new_zeros(1), magnitudes])
    pairs = torch.cartesian_prod(values, values)
    rows = -(-len(pairs) // width)
    return pairs.repeat(-(-rows * width // len(pairs)), 1)[: rows * width].view(rows, width, 2).unbind(2)


def _ungated(u: Tensor) -> Iterator[tuple[LayerArguments, Tensor]]:
    yield {"activation": "relu2"}, relu(u).square()
    yield {"activation": "silu"}, silu(u)
    yield {"activation": "gelu"}, gelu(u)
    yield {"activation": "gelu_tanh"}, gelu(u, approximate="tanh")


def _gated(g: Tensor, u: Tensor, limit: float | None, alpha: float | None) -> Iterator[tuple[LayerArguments, Tensor]]:
    yield {"activation": "swiglu"}, silu(g) * u
    yield {"activation": "geglu_tanh"}, gelu(g, approximate="tanh") * u
    yield {"activation": "situ"}, 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()
    if limit is None:
        return
    c, u = g.clamp(max=limit), u.clamp(-limit, limit)
    yield {"activation": "swiglu_clamp", "activation_limit": limit}, silu(c) * u
    yield {"activation": "swiglu_step", "activation_limit": limit}, silu(g).clamp(max=limit) * u
    if alpha is not None:
        settings: LayerArguments = {"activation": "swiglu_oai", "activation_limit": limit, "activation_alpha": alpha}
        yield settings, c * (alpha * c).sigmoid() * (u + 1)


def _recognise(module: nn.Module, limit: float | None, alpha: float | None) -> LayerArguments:
    unread = [name for name, _ in module.named_children() if name not in _CHILDREN]
    unread += [
        name for name, _ in module.named_parameters() if name.split(".")[0] not in _PARAMETERS | {"parametrizations"}
    ]
    unread += [name for name, _ in module.named_buffers(recurse=False) if name not in _PARAMETERS]
    if getattr(module, "has_post_expert_norm", False):
        unread.append("norm after each expert")
    if unread:
        raise refusal(module, f"moejit has nothing like its {unread[0]}")
    down = module.down_proj
    g, u = _probe(down.shape[1 if module.is_transposed else 2], torch.device("cpu") if down.is_meta else down.device)
    if module.has_gate:
        actual = module._apply_gate(
            torch.cat([g, u], 1) if module.is_concatenated else torch.stack([g, u], 2).flatten(1)
        )
        candidates, noise = _gated(g, u, limit, alpha), 1 + u.abs()
    else:
        actual = module.act_fn(u.clone())
        candidates, noise = _ungated(u), 1
    for settings, expected in candidates:
        if actual.shape == expected.shape and ((actual - expected).abs() <= 1e-5 * (noise + expected.abs())).all():
            return {**settings, "interleaved": module.has_gate and not module.is_concatenated}
    raise refusal(module, f"its activation (act_fn is {getattr(module, 'act_fn', None)}) is none of moejit's")


def _first_of(value: float | None, other: float | None) -> float | None:
    return other if value is None else value


@torch.compiler.assume_constant_result
def _recognise_while_tracing(address: int, _act_fn_type: str, limit: Any, alpha: Any) -> tuple[tuple[str, Any], ...]:
    # torch.compile can pass only constants. It guards on each, and on a module whose id was taken.
    return tuple(_recognise(ctypes.cast(address, ctypes.py_object).value, limit, alpha).items())


def activation_of(module: nn.Module) -> LayerArguments:
    """The settings under which a Spec computes what lies between the module's two projections, or else a refusal."""
    act_fn = getattr(module, "act_fn", None)
    # A module may have both names of a pair, and its gate may read either.
    limits = getattr(module, "limit", None), getattr(module, "swiglu_limit", None)
    alphas = getattr(module, "alpha", None), getattr(module, "swiglu_alpha", None)
    # Kept on the module, where torch.compile guards on its values, so that equal layers share one graph.
    known = getattr(module, "_moejit_activation", None)
    if known is not None and known[0] is act_fn and known[1:3] == (limits, alphas):
        return known[3].copy()
    limit, alpha = _first_of(*limits), _first_of(*alphas)
    if torch.compiler.is_dynamo_compiling():
        found = _recognise_while_tracing(id(module), type(act_fn).__name__, as_constant(limit), as_constant(alpha))
        return cast(LayerArguments, dict(found))
    settings = _recognise(module, limit, alpha)
    module._moejit_activation = act_fn, limits, alphas, settings
    return settings.copy()
