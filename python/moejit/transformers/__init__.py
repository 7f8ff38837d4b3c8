"""Importing this module gives transformers `experts_implementation="moejit"`, for 16-bit and FP8 experts."""

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moejit import LayerArguments, fused_experts
from moejit.transformers._recognise import activation_of, refusal

_BLOCK = 128


def _as_fp32(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _fp8_arguments(module: nn.Module, first: str) -> LayerArguments:
    gate_up_scales = _as_fp32(getattr(module, first + "_scale_inv"))
    down_scales = _as_fp32(module.down_proj_scale_inv)
    if module.block_size is None:
        weights = "fp8_tensor"
        gate_up_scales = gate_up_scales.flatten(1).expand(-1, 2 if module.has_gate else 1).contiguous()
        down_scales = down_scales.flatten(1)
    else:
        weights = "fp8_block"
        if tuple(module.block_size) != (_BLOCK, _BLOCK):
            raise refusal(module, f"its scale blocks are {module.block_size}, not {_BLOCK} x {_BLOCK}")
        width = module.down_proj.shape[2]
        if module.has_gate and width % _BLOCK:
            raise refusal(module, f"its width of {width} puts gate and up rows in one scale block of {_BLOCK}")
    # A Spec has one static input scale where these checkpoints have one for each expert, so the inputs stay 16-bit.
    static = module.activation_scheme == "static"
    return {"weights": weights, "gate_up_scales": gate_up_scales, "down_scales": down_scales, "weight_only": static}


def experts_forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The function in both of transformers' tables. It reads the module's parameters anew in each call."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up = getattr(module, first)
    arguments = activation_of(module)
    x = hidden_states  # Under autocast, a norm hands over fp32.
    if gate_up.dtype == torch.float8_e4m3fn:
        arguments.update(_fp8_arguments(module, first))
        x = x.bfloat16() if x.dtype == torch.float32 else x
    elif gate_up.dtype in (torch.bfloat16, torch.float16):
        x = x.to(gate_up.dtype)
    else:
        raise refusal(module, f"its weights are {gate_up.dtype}, not bfloat16, float16 or float8_e4m3fn")
    if gate_up.is_cpu:
        raise refusal(module, "its weights are on the CPU, not on a CUDA device")
    if module.has_bias:
        arguments.update({"gate_up_bias": getattr(module, first + "_bias"), "down_bias": module.down_proj_bias})
    if module.is_transposed:
        arguments["transposed"] = True
    output = fused_experts(
        x.contiguous(), gate_up, module.down_proj, top_k_weights.contiguous(), top_k_index.contiguous(), **arguments
    )
    return output.to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register("moejit", experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("moejit", experts_forward)
