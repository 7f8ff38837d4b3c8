"""From a vLLM layer to a Spec's settings, or to the reason why vLLM keeps the layer."""

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (
    CompressedTensorsW8A8Fp8MoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.platforms import current_platform

from moejit import LayerArguments

_FP8_SCALES = {Fp8MoEMethod: "weight_scale_inv", CompressedTensorsW8A8Fp8MoEMethod: "weight_scale"}
# These two subclasses change only how checkpoints are read. Others add arithmetic, or reach into vLLM's kernels.
_PLAIN_LAYERS = {"RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"}


class LeftToVllm(NotImplementedError):
    """The layer asks for something that the plugin would not honour."""


def check_deployment(layer: RoutedExperts, config: VllmConfig) -> None:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    # The runner itself only all-gathers and reduce-scatters.
    own_dispatch = parallel.use_all2all_kernels and not (parallel.use_ag_rs_all2all_kernels and moe.pcp_size == 1)
    # It then routes all ranks' tokens, but with only this rank's token ids, and counts only the first rows as load.
    gathers = moe.dp_size > 1 or moe.is_sequence_parallel
    model = getattr(config.model_config, "hf_config", None)
    routes_by_token_id = moe.has_hash_routing or getattr(model, "vision_n_layers", 0) > 0  # DeepSeek-V4's images
    model_type = getattr(model, "model_type", None)
    reaches_in = model_type == "ergo" or (model_type == "flint" and current_platform.is_device_capability_family(100))
    obstacles = {
        f"the model runs them in its own {type(layer).__name__}": type(layer).__name__ not in _PLAIN_LAYERS,
        f"the model configures them with its own {type(moe).__name__}": type(moe) is not FusedMoEConfig,
        f"{model_type} models reach into vLLM's own kernels": reaches_in,
        f"the MoE backend was set to {moe.moe_backend}": moe.moe_backend != "auto",
        f"their dtype is {moe.in_dtype}": moe.in_dtype not in (torch.bfloat16, torch.float16),
        f"their weights are {layer.params_dtype}, unlike their input": layer.params_dtype != moe.in_dtype,
        "LoRA is on": config.lora_config is not None,
        "elastic expert parallelism is on": config.parallel_config.enable_elastic_ep,
        "dual-batch overlap is on": config.parallel_config.enable_dbo,
        f"tokens travel by {parallel.all2all_backend}": own_dispatch or parallel.use_passthrough_all2all,
        "they route by token id under data parallelism": routes_by_token_id and gathers,
        "their load is balanced under data parallelism": parallel.enable_eplb and gathers,
        "shared experts are fused into them": layer.expert_map_manager.num_fused_shared_experts > 0,
        "they were trained for their own activation quantising": moe.qat_activation_key is not None,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise LeftToVllm(reason)


def scales_name(own: FusedMoEMethodBase) -> str | None:
    """What follows "w13_" and "w2_" in the names of the FP8 block scales; None for unquantised weights."""
    kind = type(own)  # Not isinstance: a subclass has weights or arithmetic of its own.
    if kind is UnquantizedFusedMoEMethod:
        return None
    if kind not in _FP8_SCALES or list(own.weight_block_size or ()) != [128, 128]:
        raise LeftToVllm("their weights are neither unquantised nor FP8 in blocks of 128 x 128")
    if getattr(own, "static_input_scales", False):
        raise LeftToVllm("they have static input scales")
    if own.moe.has_bias and kind is CompressedTensorsW8A8Fp8MoEMethod:
        raise LeftToVllm("they have biases, which vLLM does not load for compressed-tensors FP8")
    width = own.moe.intermediate_size_per_partition
    if width % 128:
        raise LeftToVllm(f"a rank's width of {width} cuts FP8 blocks of 128; --enable-expert-parallel keeps them whole")
    return _FP8_SCALES[kind]


def _activation(layer: RoutedExperts) -> LayerArguments:
    situ = layer.moe_config.activation_situ_beta, layer.moe_config.activation_situ_linear_beta
    given = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    match given:
        case "silu", None, None | 1, None | 0:
            return {"activation": "swiglu"}
        case "silu", limit, None | 1, None | 0:
            return {"activation": "swiglu_clamp", "activation_limit": limit}
        case "gelu_tanh", None, None, None:
            return {"activation": "geglu_tanh"}
        case "swigluoai", None | 7, None | 1.702, None | 1:
            return {"activation": "swiglu_oai", "interleaved": True}
        case "swigluoai_uninterleave", float() | int() as limit, float() | int() as alpha, 1:
            return {"activation": "swiglu_oai", "activation_limit": limit, "activation_alpha": alpha}
        case "swiglustep", limit, None, None:
            return {"activation": "swiglu_step", "activation_limit": 7.0 if limit is None else limit}
        case "situ", None, None, None if situ == (4, 25):
            return {"activation": "situ"}
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul" as name, None, None, None:
            return {"activation": name.removesuffix("_no_mul")}
    raise LeftToVllm("moejit has no activation {} with limit {}, alpha {} and beta {}".format(*given))


def settings_of(layer: RoutedExperts, fp8: bool) -> LayerArguments:
    settings = _activation(layer)
    if fp8:
        if settings.get("interleaved"):
            raise LeftToVllm("their gate and up rows alternate within FP8 blocks")
        settings["weights"] = "fp8_block"
    if layer.apply_router_weight_on_input:
        settings["router"] = "sigmoid_on_input"
    if envs.VLLM_BATCH_INVARIANT:
        settings["batch_invariant"] = True
    return settings
