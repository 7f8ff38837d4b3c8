"""moejit.MoeLayer, with stored tuning records where there are any, and otherwise its defaults."""

from typing import Any

import moejit
import torch

from ..data import INT4_GROUP, Weights
from ..runner import Variant
from ..suite import Layer, Row

PACKAGE = "moejit"
FORMATS = ("bf16", "fp8_block", "int4", "mxfp4")

moejit.configure(tune=False)  # A search would share the GPU with the other contenders' preparations


def _import(layer: Layer, weights: Weights) -> dict[str, Any]:
    settings = {name: getattr(layer, name) for name in ("weights", "experts", "hidden", "intermediate")}
    if layer.weights == "int4":
        importer = moejit.Importer("compressed_tensors", group_size=INT4_GROUP, scale_dtype=torch.bfloat16, **settings)
    else:
        importer = moejit.Importer("deepseek_mxfp4", **settings)
    words = torch.int32 if layer.weights == "int4" else torch.uint8
    gate_up, down = (moejit.Projection(values.view(words), scales) for values, scales in weights)
    importer.add(gate_up=gate_up, down=down, stacked_experts=layer.experts)
    return importer.arguments


def load(layer: Layer, weights: Weights) -> moejit.MoeLayer:
    if layer.weights in ("int4", "mxfp4"):
        return moejit.MoeLayer(top_k=layer.top_k, **_import(layer, weights))
    gate_up, down = weights
    return moejit.MoeLayer(
        gate_up.values,
        down.values,
        top_k=layer.top_k,
        weights="native" if layer.weights == "bf16" else layer.weights,
        gate_up_scales=gate_up.scales,
        down_scales=down.scales,
    )


def variants(row: Row) -> dict[str, Variant]:
    return {"default": lambda module, x, logits: module(x, logits)}
