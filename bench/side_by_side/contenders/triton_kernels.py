"""Triton's own MoE kernels, with their router. The copy is vLLM's: PyPI's `triton-kernels` is another project."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor

from ..data import Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row

sys.path.append(str(Path(vllm.__file__).parent / "third_party"))  # Its modules import it as a top-level package

from triton_kernels import matmul_ogs, routing, swiglu, tensor
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.tensor_details import layout

PACKAGE = "vllm"
FORMATS = ("bf16", "mxfp4")

WARPS = {"bf16": (None,), "mxfp4": (8, 4)}  # The scales' layout fixes the tile's width
Matrix = tuple[Any, dict[int | None, matmul_ogs.PrecisionConfig]]
Loaded = tuple[Matrix, Tensor, Matrix]


def _convert(projection: Projection) -> Matrix:
    if projection.scales is None:
        return projection.values.mT, {None: matmul_ogs.PrecisionConfig()}
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    values = tensor.convert_layout(tensor.wrap_torch_tensor(projection.values.mT, dtype=tensor.FP4), kind, **options)
    scales = torch.nn.functional.pad(projection.scales, (0, -projection.scales.shape[2] % 4)).mT
    configs = {}
    for warps in WARPS["mxfp4"]:
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
        converted = tensor.convert_layout(tensor.wrap_torch_tensor(scales), kind, **options)
        configs[warps] = matmul_ogs.PrecisionConfig(weight_scale=converted)
    return values, configs


def load(layer: Layer, weights: Weights) -> Loaded:
    opt_flags.update_opt_flags_constraints({"split_k": 1})  # As vLLM does on Hopper
    interleaved = (
        each if each is None else torch.stack(each.chunk(2, dim=1), dim=2).flatten(1, 2) for each in weights.gate_up
    )
    # The fused activation is gpt-oss's, which adds 1 to up. This bias takes it off again.
    bias = torch.tensor([0.0, -1.0], device="cuda").repeat(layer.experts, layer.intermediate)
    return _convert(Projection(*interleaved)), bias, _convert(weights.down)


def _run(layer: Layer, warps: int | None, loaded: Loaded, x: Tensor, logits: Tensor) -> Tensor:
    (gate_up, gate_up_configs), bias, (down, down_configs) = loaded
    routes, gather, scatter = routing.routing(logits, layer.top_k)
    function = matmul_ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    activation = matmul_ogs.FusedActivation(function, (1.0, None), 2)
    rows = matmul_ogs.matmul_ogs(
        x, gate_up, bias, routes, gather, None, gate_up_configs[warps], fused_activation=activation
    )
    return matmul_ogs.matmul_ogs(rows, down, None, routes, None, scatter, down_configs[warps], gammas=routes.gate_scal)


def variants(row: Row) -> dict[str, Variant]:
    return {
        f"warps {warps or 'default'}": functools.partial(_run, row.layer, warps) for warps in WARPS[row.layer.weights]
    }
