"""The fused layer, as a module and as a function. Every line here is paid for in each eager call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from typing_extensions import Self, Unpack

from moejit._arguments import CallTensors, LayerArguments, describe
from moejit._library import implementations, ops

_layer = ops.layer.default
_layer_out = ops.layer_out.default
# Without their Python wrappers, which only the compiler needs
_bare_layer = _layer.op
_bare_plain_layer = ops.plain_layer.default.op
_untraced_call = Module.__call__

# `forward` asks about gradients itself, and PyTorch's stand-in for a missing backward costs half a microsecond.
implementations.impl("plain_layer", torch.library.fallthrough_kernel, "Autograd")

_FP32_SUFFIXES = ("_scale", "_scales", "smoothing", "selection_bias")
_NO_BACKWARD = "moejit is for inference and has no gradients; train with another implementation"


@torch.library.custom_op("moejit::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise NotImplementedError(_NO_BACKWARD)


_refuse_gradient.register_fake(lambda gradient, like: torch.empty_like(like))


class _WithoutBackward(torch.autograd.Function):
    """The backward pass fails when it is run, not when it is traced: many callers leave gradients on but never ask."""

    @staticmethod
    def forward(context: Any, signature: str, x: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(x, *tensors)
        return _layer(x, tensors, signature)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling():
            raise NotImplementedError(_NO_BACKWARD)
        inputs = context.saved_tensors
        return None, *(_refuse_gradient(gradient, like) if like.is_floating_point() else None for like in inputs)


def _run(x: Tensor, tensors: list[Tensor], signature: str, outputs: list[Tensor] | None) -> Tensor:
    if torch.is_grad_enabled():
        for tensor in (x, *tensors):
            if tensor.requires_grad:
                if outputs is not None:
                    raise NotImplementedError("moejit has no gradients; with `out`, call it under torch.no_grad()")
                # The compiler refuses a Function that gets one tensor twice, as when x is the residual.
                return _WithoutBackward.apply(signature, x.view_as(x), *tensors)
    if outputs is None:
        return (_layer if is_dynamo_compiling() else _bare_layer)(x, tensors, signature)
    _layer_out(x, tensors, outputs, signature)
    return outputs[0]


def _has_own_dtype(name: str, tensor: Tensor) -> bool:
    if tensor.dtype == torch.float32:
        return name.endswith(_FP32_SUFFIXES)
    return tensor.element_size() == 1 or not tensor.is_floating_point()


class MoeLayer(Module):
    """Routing, the experts and their sum, on weights that stay where they are.

        layer = moejit.MoeLayer(w13, w2, top_k=8)  # [E, 2I, H] with the gate first, and [E, H, I]
        y = layer(x, router_logits)

    The tensors become buffers that share the given memory. The first call compiles or loads, and tunes, a plan, which
    the process keeps for every layer of the same Spec.
    """

    _buffers: dict[str, Any]

    def __init__(self, gate_up: Tensor, down: Tensor, **arguments: Unpack[LayerArguments]) -> None:
        super().__init__()
        named = {"gate_up": gate_up, "down": down, **arguments}
        for name, value in named.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.detach())
        self.signature = describe(named)[1]

    def extra_repr(self) -> str:
        return self.signature.rstrip(",").replace(",", ", ")

    def __setattr__(self, name: str, value: Any) -> None:
        """Module's own would move a Parameter out of the buffers, also when it loads with `assign=True`."""
        replaces_buffer = isinstance(value, Tensor) and name in self._buffers
        super().__setattr__(name, value.detach() if replaces_buffer else value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast changes the layer's dtype, and must only move what has a dtype of its own."""
        exact = {id(tensor) for name, tensor in self._buffers.items() if _has_own_dtype(name, tensor)}

        def change(tensor: Tensor) -> Tensor:
            if id(tensor) in exact and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        return super()._apply(change, recurse)

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        """Module's own takes over a microsecond to find that no hook, tracer or compiler wants to see the call."""
        state = self.__dict__
        if (
            keywords
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or _global_forward_hooks
            or _global_forward_pre_hooks
            or "_compiled_call_impl" in state
            or Module.__call__ is not _untraced_call
        ):
            return super().__call__(*args, **keywords)
        return self.forward(*args)

    def forward(self, x: Tensor, logits: Tensor | None = None, **tensors: Unpack[CallTensors]) -> Tensor:
        """Runs `x` [T, H] on the current stream, and returns `out` or a new tensor like `x`.

        Give `logits` [T, experts], or else `ids` and `weights` [T, k]. The other keywords are the tensors of
        docs/spec.md that change with each call: `residual`, `token_ids`, `counts` and `input_scales`. `chosen_ids` and
        `chosen_weights` [T, k] receive the router's choice. `out` may be the residual but not `x`, and an 8-bit `x`
        needs it.
        """
        buffers = self._buffers
        # The buffers are detached, so the usual call has only two tensors to ask about gradients.
        if logits is not None and not (tensors or is_dynamo_compiling() or x.requires_grad or logits.requires_grad):
            if len(buffers) == 2:
                return _bare_plain_layer(x, buffers["gate_up"], buffers["down"], logits, self.signature)
            return _bare_layer(x, [*buffers.values(), logits], self.signature + "logits,")
        out = tensors.pop("out", None)
        chosen_ids, chosen_weights = tensors.pop("chosen_ids", None), tensors.pop("chosen_weights", None)
        more, names = describe({"logits": logits, **tensors})
        inputs, signature = [*buffers.values(), *more], self.signature + names
        if out is None and chosen_ids is None and chosen_weights is None:
            return _run(x, inputs, signature, None)
        output = x.new_empty(x.shape) if out is None else out
        outputs, names = describe({"output": output, "chosen_ids": chosen_ids, "chosen_weights": chosen_weights})
        return _run(x, inputs, signature + names, outputs)


def fused_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    out: Tensor | None = None,
    residual: Tensor | None = None,
    input_scales: Tensor | None = None,
    **arguments: Unpack[LayerArguments],
) -> Tensor:
    """The experts that `topk_ids` [T, k] names, on `x` [T, H], summed with `topk_weights` [T, k].

    `gate_up` is [E, 2I, H] with the gate first, and `down` is [E, H, I]. An id outside the experts skips its slot. The
    result is `out` or a new tensor like `x`. `out` may be `residual` but not `x`, and an 8-bit `x` needs it.
    The first call for a Spec makes a plan, which the process keeps.

        y = moejit.fused_experts(x, w13, w2, w, ids, weights="fp8_block", gate_up_scales=s13, down_scales=s2)
    """
    tensors = [gate_up, down, topk_weights, topk_ids]
    signature = "gate_up,down,weights,ids,"
    if arguments or residual is not None or input_scales is not None:
        more, names = describe({"residual": residual, "input_scales": input_scales, **arguments})
        tensors += more
        signature += names
    if out is None:
        return _run(x, tensors, signature, None)
    return _run(x, tensors, signature + "output,", [out])
