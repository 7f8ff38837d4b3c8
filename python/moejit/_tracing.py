"""What lets torch.compile and torch.export see through the ops: their fake kernels, and the ops that are split."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moejit._library import implementations, ops


def _fake_of(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """One tensor on `meta` sends a real call here too, and it must not pass for having run."""

    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arguments: Any) -> Any:
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
            empty = [tensor for tensor in tensors if tensor.is_meta]
            if 0 < len(empty) < len(tensors):
                raise RuntimeError(f"a tensor of shape {list(empty[0].shape)} is on meta and has no data; load it")
            return kernel(*arguments)

        torch.library.register_fake(f"moejit::{name}", checked)
        return kernel

    return register


for _name in (
    "layer_out",
    "activation",
    "import_weights",
    "topk_softmax",
    "topk_sigmoid",
    "moe_align_block_size",
    "sgl_moe_align_block_size",
    "moe_sum",
    "moe_wna16_gemm_out",
    "moe_wna16_marlin_gemm_out",
    "moe_compute_token_index",
    "moe_expand_input",
    "moe_w16a16_group_gemm",
    "moe_output_reduce_sum",
    "enginex_topk_softmax",
    "enginex_align_block_size",
):
    _fake_of(_name)(lambda *arguments: None)


@_fake_of("layer")
@_fake_of("plain_layer")
def _like_input(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


@_fake_of("enginex_fused_experts")
@_fake_of("fused_moe")
def _like_input_in_16_bits(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bfloat16 if x.element_size() == 1 else x.dtype)


@_fake_of("grouped_topk")
def _grouped_topk(scores: Tensor, n_group: int, topk_group: int, topk: int, *others: object) -> tuple[Tensor, Tensor]:
    shape = (scores.shape[0], topk)
    return scores.new_empty(shape, dtype=torch.float32), scores.new_empty(shape, dtype=torch.int32)


@_fake_of("grouped_topk.with_sums")
def _grouped_topk_with_sums(scores: Tensor, scores_with_bias: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _grouped_topk(scores, *others)


@_fake_of("marlin_gemm_moe")
def _marlin_gemm_moe(a: Tensor, *others: Any) -> Tensor:
    *_, size_m, size_n, _size_k, _is_k_full, _num_experts, topk, _block_size, _replicate, _apply_weights = others
    return a.new_empty((size_m, topk, size_n))


def _moe_wna16_gemm(x: Tensor, output: Tensor, *others: object) -> Tensor:
    *needed, _tile_n, _tile_k, bit = others
    ops.moe_wna16_gemm_out.default(x, output, *needed, bit)
    return output


def _moe_wna16_marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    weights: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    a_scales: Tensor | None,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_type_id: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_full_k: bool,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
    *tiling: int,
) -> Tensor:
    if a_scales is not None:
        raise NotImplementedError("a_scales is given; on Marlin's layout moejit takes only bf16 or fp16 activations")
    if is_zp_float:
        raise NotImplementedError("is_zp_float is set; moejit takes only integer zero points")
    if a.shape != (size_m, size_k):
        raise ValueError(f"a has shape {list(a.shape)}; by size_m and size_k it must be [{size_m}, {size_k}]")
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)  # Inductor cannot lower a writing op that has an argument of this dtype
    output = a.new_empty((size_m * top_k, size_n)) if c is None else c
    matrix = (weights, bias, scales, global_scale, zeros, g_idx, perm)
    slots = (sorted_token_ids, expert_ids, num_tokens_past_padded, topk_weights if mul_topk_weights else None)
    ops.moe_wna16_marlin_gemm_out.default(a, output, *matrix, *slots, block_size, top_k, b_type_id, is_full_k)
    return output


def _marlin_gemm_without_act_order(*given: Any) -> Tensor:
    """The same, less a_scales, g_idx, perm and is_full_k."""
    whole: list[Any] = [*given[:5], None, *given[5:7], None, None, *given[7:19], True, *given[19:]]
    return _moe_wna16_marlin_gemm(*whole)


implementations.impl("moe_wna16_gemm", _moe_wna16_gemm, "CompositeImplicitAutograd")
implementations.impl("moe_wna16_marlin_gemm", _moe_wna16_marlin_gemm, "CompositeImplicitAutograd")
implementations.impl(
    "moe_wna16_marlin_gemm.without_act_order", _marlin_gemm_without_act_order, "CompositeImplicitAutograd"
)
