"""Drop-ins for EngineX's three functions, with its conventions, which are not vLLM's: see docs/drop-ins.md."""

from collections.abc import Mapping

from torch import Tensor

from moejit._library import ops

moe_topk_softmax = ops.enginex_topk_softmax
moe_align_block_size = ops.enginex_align_block_size


def moe_fused_kernel(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = True,
    override_config: Mapping[str, object] | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
) -> Tensor:
    """SwiGLU experts with `w1` [E, H, 2I] and `w2` [E, I, H]. With `inplace` the result overwrites `hidden_states`.

    `override_config` holds another kernel's tile sizes, and is not used.
    """
    if inplace and hidden_states.element_size() == 1:
        raise ValueError(f"hidden_states is {hidden_states.dtype}, which cannot hold the result; pass inplace=False")
    scales = (w1_scale, w2_scale, a1_scale, a2_scale)
    output = ops.enginex_fused_experts(
        hidden_states, w1, w2, topk_weights, topk_ids, use_fp8_w8a8, use_int8_w8a16, *scales
    )
    return hidden_states.copy_(output) if inplace else output


# As EngineX's own module spells them
moe_topk_softmax_pytorch = moe_topk_softmax
moe_fused_kernel_pytorch = moe_fused_kernel
moe_align_block_size_pytorch = moe_align_block_size
