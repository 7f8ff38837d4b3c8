"""DeepGEMM's contiguous grouped GEMMs, with the scatter, activation and gather of vLLM's DeepGemmExperts."""

import functools

import deep_gemm
import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import ep_gather, ep_scatter
from vllm.model_executor.layers.fused_moe.utils import count_expert_num_tokens
from vllm.model_executor.layers.quantization.utils.fp8_utils import silu_mul_per_token_group_quant_fp8_colmajor

from ..data import FP8_BLOCK, Projection, Weights
from ..runner import Variant
from ..suite import Layer, Row
from ..vllm_ops import quantize, route, swiglu

PACKAGE = "sgl-deep-gemm"
FORMATS = ("bf16", "fp8_block")


def load(layer: Layer, weights: Weights) -> Weights:
    deep_gemm.set_pdl(True)
    return weights


def _run(layer: Layer, alignment: int, weights: Weights, x: Tensor, logits: Tensor) -> Tensor:
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    fp8 = layer.weights == "fp8_block"
    shares, ids = route(logits, layer.top_k)
    capacity = ids.numel() + min(ids.numel(), layer.experts) * (alignment - 1)
    capacity += -capacity % FP8_BLOCK

    # The scatter always moves scales, so a bf16 row takes one unused value along.
    tokens, token_scales = quantize(x) if fp8 else (x, shares.new_empty(len(x), 1))
    rows, scales = tokens.new_empty(capacity, layer.hidden), shares.new_empty(capacity, token_scales.shape[1])
    counts = count_expert_num_tokens(ids, layer.experts, None)
    ends, places = torch.empty_like(counts), torch.empty_like(ids)
    ep_scatter(
        *(tokens, token_scales, ids, counts, None, torch.empty_like(counts), rows, scales, ends, places),
        align_m=alignment,
        block_size=FP8_BLOCK if fp8 else layer.hidden,
        use_psum_layout=True,
    )

    def multiply(operand: Tensor | tuple[Tensor, Tensor], projection: Projection) -> Tensor:
        output = x.new_empty(capacity, projection.values.shape[1])
        if fp8:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(operand, tuple(projection), output, ends, use_psum_layout=True)
        else:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(operand, projection.values, output, ends, use_psum_layout=True)
        return output

    if fp8:
        active = silu_mul_per_token_group_quant_fp8_colmajor(
            multiply((rows, scales), weights.gate_up), use_ue8m0=False, expert_ends=ends, expert_alignment=alignment
        )
    else:
        active = swiglu(multiply(rows, weights.gate_up))
    output = torch.empty_like(x)
    ep_gather(multiply(active, weights.down), ids, shares, places, None, output)
    return output


def variants(row: Row) -> dict[str, Variant]:
    """vLLM pads each expert's rows to 128. Less padding is better where experts have few."""
    alignments = [64] if row.rows_per_expert <= 32 else [64, 128] if row.rows_per_expert <= 512 else [128]
    return {f"align {alignment}": functools.partial(_run, row.layer, alignment) for alignment in alignments}
