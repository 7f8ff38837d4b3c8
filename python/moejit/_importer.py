"""Converts a quantised checkpoint's tensors into the weights that a layer takes."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from typing_extensions import Unpack

from moejit._arguments import Settings, describe
from moejit._library import ops

# Both in the order of the C ABI's enumerations
Checkpoint = Literal[
    "gptq", "gptq_v2", "awq", "compressed_tensors", "gpt_oss", "deepseek_mxfp4", "modelopt", "fp8_block"
]
_DTYPES = (
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.int32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.int8,
    torch.uint8,
)

_MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
_IMPORTED = (*_MATRICES, *(f"{matrix}_scales" for matrix in _MATRICES), "gate_up_bias", "input_order")


class Projection(NamedTuple):
    """One projection's tensors, unsharded and as the checkpoint has them. docs/quantisation.md gives the shapes."""

    weights: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_index: Tensor | None = None
    global_scale: Tensor | None = None
    bias: Tensor | None = None


class Importer:
    """The weights of one layer, which `add` fills from a checkpoint on the GPU and without loss.

        importer = moejit.Importer("awq", weights="int4", zero_points=True, experts=128, hidden=2048, intermediate=768)
        importer.add(gate=Projection(qweight, scales, qzeros), up=..., down=..., first_expert=5)
        layer = moejit.MoeLayer(top_k=8, **importer.arguments)

    The settings must have `weights`, `hidden`, this rank's `intermediate`, and the number of `experts` that it holds.
    `dtype` is that of the layer, and `bias` says that gate and up have one.
    """

    arguments: dict[str, Any]
    """The tensors and settings, as keywords for MoeLayer and fused_experts."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: torch.device | str | int = "cuda",
        dtype: torch.dtype = torch.bfloat16,
        act_order: bool = False,
        bias: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        known = get_args(Checkpoint)
        if checkpoint not in known:
            raise ValueError(f"checkpoint is {checkpoint!r}; use one of {', '.join(known)}")
        self._checkpoint = known.index(checkpoint)
        self._signature = describe({**settings, "dtype": dtype, "act_order": act_order, "gate_up_bias": bias})[1]
        self._device = torch.empty(0, device=device).device
        if self._device.type != "cuda":
            raise ValueError(f"device is {device}; weights are imported on a GPU")
        self._tensors = {}
        for name in _IMPORTED:
            if found := ops.imported_tensor(self._signature + name, self._checkpoint, self._device.index):
                self._tensors[name] = torch.zeros(found[1:], dtype=_DTYPES[found[0]], device=self._device)
        self.arguments = {**settings, **self._tensors}
        # In a layer this counts every rank's experts.
        del self.arguments["experts"]

    def add(
        self,
        *,
        gate: Projection | None = None,
        up: Projection | None = None,
        gate_up: Projection | None = None,
        down: Projection | None = None,
        first_expert: int = 0,
        stacked_experts: int = 0,
        shared: bool = False,
        full_width: int = 0,
        first_column: int = 0,
    ) -> None:
        """Converts any of the projections of one expert, of `stacked_experts` of them, or of the `shared` one.

        A rank takes its columns from `first_column` of the checkpoint's `full_width`. The tensors may be on any device.
        This waits for the GPU, and raises if a value cannot be converted exactly.
        """
        sources = [
            None if tensor is None else tensor.to(self._device).contiguous()
            for projection in (gate, up, gate_up, down)
            for tensor in projection or Projection()
        ]
        layer, names = describe(self._tensors)
        place = (shared, first_expert, stacked_experts, full_width, first_column)
        ops.import_weights(sources, layer, self._signature + names, self._checkpoint, *place)
