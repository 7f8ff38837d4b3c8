"""The method that runs a vLLM layer's experts. Importing this module makes vLLM's MoE layers pick it."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import moejit
from moejit.vllm_plugin._translate import LeftToVllm, check_deployment, scales_name, settings_of

logger = init_logger("vllm.moejit")  # Only names under vllm get its handlers.


class MoejitMethod(FusedMoEMethodBase):
    """Runs the weights that vLLM's own method creates and loads, as they lie before that method would shuffle them.

    It has no `moe_kernel`, so vLLM's runner does the routing, the shared experts and all communication.
    """

    def __init__(self, layer: RoutedExperts, own: FusedMoEMethodBase) -> None:
        super().__init__(layer.moe_config)
        check_deployment(layer, get_current_vllm_config())
        self.own = own
        self.scales_name = scales_name(own)
        self.settings = settings_of(layer, self.scales_name is not None)
        self.weight_block_size = getattr(own, "weight_block_size", None)  # Some models' loaders read it.

    @property
    def supports_eplb(self) -> bool:
        return True  # Rebalancing moves weights and scales in place, and `apply` keeps no copy.

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def create_weights(self, layer: RoutedExperts, *sizes: Any, **attributes: Any) -> None:
        self.own.create_weights(layer, *sizes, **attributes)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None  # It only configures vLLM's kernels.

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Makes the plan, so that tuning ends before vLLM measures its free memory or captures a graph."""
        device = layer.w13_weight.device
        if device.type != "cuda":
            raise RuntimeError(f"moejit needs a CUDA device, but {layer.layer_name} is on {device}; unset MOEJIT_VLLM")
        moe = self.moe
        moejit.configure(max_tokens=moe.max_num_tokens * moe.dp_size * moe.pcp_size)
        x = torch.zeros(1, moe.hidden_dim, dtype=moe.in_dtype, device=device)
        weights = torch.zeros(1, moe.experts_per_token, dtype=torch.float32, device=device)
        self.apply(layer, x, weights, weights.int(), None, None)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """This rank's part of the routed sum. The runner runs the shared experts of a method with no `moe_kernel`."""
        arguments: moejit.LayerArguments = {**self.settings, "expert_map": layer.expert_map}
        if self.moe.has_bias:  # vLLM's loader zeroes the down bias on all ranks but one.
            arguments.update({"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias})
        if self.scales_name is not None:
            arguments["gate_up_scales"] = getattr(layer, "w13_" + self.scales_name)
            arguments["down_scales"] = getattr(layer, "w2_" + self.scales_name)
        x, topk_weights, topk_ids = x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous()
        return moejit.fused_experts(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, **arguments)


def pick_method(
    layer: RoutedExperts, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
) -> FusedMoEMethodBase:
    pick_own = partial(_pick_as_vllm, layer, prefix, quant_config, moe_config)
    # vLLM's methods search for a kernel when they are made. That is skipped where making one twice is harmless.
    skip_search = quant_config is None or (
        type(quant_config) is Fp8Config
        and quant_config.store_dtype is None
        and quant_config.online_quantization_config is None
    )
    with skip_checkpoint_backend_selection() if skip_search else nullcontext():
        own = pick_own()
    try:
        method = MoejitMethod(layer, own)
    except LeftToVllm as reason:
        logger.warning_once("moejit leaves MoE layers to vLLM's %s: %s", type(own).__name__, str(reason))
        return pick_own() if skip_search else own
    logger.info_once("moejit runs MoE layers in place of vLLM's %s", type(own).__name__)
    return method


# vLLM's `register_oot` replaces one class by name, and so would miss the subclasses that many models build.
_pick_as_vllm = RoutedExperts._get_quant_method
RoutedExperts._get_quant_method = pick_method
