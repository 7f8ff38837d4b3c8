"""The cases of the layer, ixformer, EngineX and FBGEMM."""

import contracts as plain
import torch
from cases import EXPERTS, HIDDEN, SLOTS, TOKENS, TOP_K, WIDTH, Case, Written, case
from contracts import EXACT, QUANTISED, SIXTEEN_BIT, normal

ops = torch.ops.moejit
BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8


def random_experts(gated=True, tokens=TOKENS):
    """The input, gate_up, down, and the choice's weights and ids."""
    gate_up = normal(EXPERTS, (1 + gated) * WIDTH, HIDDEN, scale=HIDDEN**-0.5)
    down = normal(EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5)
    return normal(tokens, HIDDEN), gate_up, down, *plain.random_choice(tokens, EXPERTS, TOP_K)


@case()
def layer():
    x, *tensors = random_experts()
    output = Written(plain.experts_sum(x, *tensors), BF16)
    return Case(ops.layer.default, (x, tensors, "gate_up,down,weights,ids"), (output,))


@case()
def plain_layer():
    x, gate_up, down, *_ = random_experts()
    logits = torch.randn(TOKENS, EXPERTS)
    weights, ids = plain.top_k(logits.double().softmax(-1), logits, TOP_K)
    output = Written(plain.experts_sum(x, gate_up, down, plain.normalised(weights), ids), BF16)
    return Case(ops.plain_layer.default, (x, gate_up, down, logits, f"gate_up,down,top_k={TOP_K}"), (output,))


@case()
def layer_out():
    x, gate_up, down, *_ = random_experts()
    logits = torch.randn(TOKENS, EXPERTS)
    weights, ids = plain.top_k(logits.double().softmax(-1), logits, TOP_K)
    weights = plain.normalised(weights)
    output = Written(plain.experts_sum(x, gate_up, down, weights, ids), BF16)
    outputs = [output, Written(ids), Written(weights, torch.float32)]
    signature = f"top_k={TOP_K},gate_up,down,logits,output,chosen_ids,chosen_weights"
    return Case(ops.layer_out.default, (x, [gate_up, down, logits], outputs, signature))


@case(swiglu={"signature": ()}, geglu={"signature": ("activation=geglu_tanh",)})
def activation(signature):
    rows = normal(SLOTS, 2 * WIDTH)
    expected = (plain.geglu if signature else plain.swiglu)(rows.double())
    return Case(ops.activation.default, (rows, Written(expected, BF16), *signature))


@case(all={"start": 0, "end": EXPERTS}, some={"start": 2, "end": 6})
def moe_compute_token_index(start, end):
    ids = plain.random_choice(TOKENS, EXPERTS, TOP_K)[1]
    runs = plain.slots_by_expert(ids, EXPERTS)[start:end]
    slots = [slot for run in runs for slot in run]
    rows = [slots.index(slot) if slot in slots else -1 for slot in range(SLOTS)]
    lists = (rows, slots + [-1] * (SLOTS - len(slots)), [len(run) for run in runs], [len(slots)])
    src_dst, dst_src, sizes, total = (Written(torch.tensor(values, dtype=torch.int32)) for values in lists)
    arguments = (ids, src_dst, dst_src, sizes, None, None, total, start, end, EXPERTS)
    return Case(ops.moe_compute_token_index.default, arguments)


@case()
def moe_expand_input():
    x, slots, rows = normal(TOKENS, HIDDEN), torch.randperm(SLOTS).int(), SLOTS - 3
    expected = x[slots // TOP_K]
    expected[rows:] = 77
    return Case(ops.moe_expand_input.default, (Written(expected), x, slots, None, rows, TOP_K), tolerance=0)


@case(tn={"format": "TN", "scatters": False}, nn_bias_scatter={"format": "NN", "scatters": True})
def moe_w16a16_group_gemm(format, scatters):
    counts = torch.tensor([3, 0, 1, 5, 0, 0, 2, 1], dtype=torch.int32)
    ids = torch.arange(EXPERTS).repeat_interleave(counts)[:, None]
    rows, matrices = normal(len(ids), HIDDEN), normal(EXPERTS, 2 * WIDTH, HIDDEN)
    bias, slots = (normal(EXPERTS, 2 * WIDTH, scale=8), torch.randperm(SLOTS).int()) if scatters else (None, None)
    expected = torch.full((SLOTS, 2 * WIDTH), 77, dtype=torch.float64)
    expected[slots[: len(ids)] if scatters else slice(len(ids))] = plain.slot_products(rows, matrices, ids, bias)[:, 0]
    stored = matrices if format == "TN" else matrices.mT.contiguous()
    arguments = (Written(expected, BF16), rows, stored, counts, slots, bias, format, 0, len(ids))
    return Case(ops.moe_w16a16_group_gemm.default, arguments)


@case()
def moe_output_reduce_sum():
    rows, weights, residual = normal(TOKENS, TOP_K, HIDDEN), torch.rand(TOKENS, TOP_K), normal(TOKENS, HIDDEN)
    mask = torch.arange(SLOTS) % 3 == 0
    expected = 2.5 * (rows.double() * (weights * ~mask.view_as(weights))[..., None]).sum(1) + residual
    return Case(ops.moe_output_reduce_sum.default, (Written(expected, BF16), rows, weights, mask, residual, 2.5))


@case(fp32={"dtype": torch.float32, "numbered": SLOTS}, fp16_unnumbered={"dtype": torch.float16, "numbered": 0})
def enginex_topk_softmax(dtype, numbered):
    logits = torch.randn(TOKENS, 60)
    weights, ids = plain.top_k(logits.double().softmax(-1), logits, TOP_K)
    weights = Written(weights / (weights.sum(-1, keepdim=True) + 1e-8), dtype)
    numbers = Written(torch.arange(numbered).view(numbered // TOP_K, TOP_K))
    tolerance = EXACT if dtype == torch.float32 else SIXTEEN_BIT
    return Case(ops.enginex_topk_softmax.default, (weights, Written(ids), numbers, logits), tolerance=tolerance)


@case()
def enginex_align_block_size():
    ids = plain.random_choice(TOKENS, 256, 8)[1]
    outputs = plain.align(ids, 256, 4, entry=lambda slot: slot // 8, padding=0, tail=0)
    return Case(ops.enginex_align_block_size.default, (ids, 256, 4, *map(Written, outputs)))


@case(
    bf16={},
    bf16_views={"views": True},
    fp8={"dtype": FP8, "axes": (1, 2)},
    fp8_static_views={"dtype": FP8, "axes": (1, 2), "static": True, "views": True},
    fp8_channels={"dtype": FP8},
    int8={"dtype": INT8},
)
def enginex_fused_experts(dtype=BF16, axes=-1, static=False, views=False):
    x, w1, w2, weights, ids = random_experts()
    gate_up, down, scales = w1, w2, [None] * 4
    if dtype != BF16:
        (w1, scale1, gate_up), (w2, scale2, down) = plain.quantise(w1, dtype, axes), plain.quantise(w2, dtype, axes)
        scales[:2] = scale1.squeeze(), scale2.squeeze()
    # Static scales are small enough to clamp, so that the result shows whether they were used.
    limit = 0.5 if static else torch.inf
    if static:
        scales[2:] = torch.tensor(2 * limit / 448), torch.tensor(limit / 448)
    clamped = x.double().clamp(-2 * limit, 2 * limit)
    expected = plain.experts_sum(clamped, gate_up, down, weights, ids, lambda y: plain.swiglu(y).clamp(-limit, limit))
    matrices = (w1.mT, w2.mT) if views else (w1.mT.contiguous(), w2.mT.contiguous())
    arguments = (x, *matrices, weights, ids, dtype == FP8, dtype == INT8, *scales)
    tolerance = QUANTISED if dtype == FP8 else SIXTEEN_BIT
    return Case(ops.enginex_fused_experts.default, arguments, (Written(expected, BF16),), tolerance)


@case(
    gate_only={},
    gated={"gate_only": False},
    int8_weights={"dtype": INT8},
    int8_smooth={"dtype": INT8, "mode": 1, "gate_only": False},
    int8_input={"dtype": INT8, "mode": 2, "quantised_input": True},
    fp8_dynamic={"dtype": FP8, "mode": 2},
)
def fused_moe(gate_only=True, dtype=BF16, mode=0, quantised_input=False):
    x, w1, w2, weights, ids = random_experts(gated=not gate_only)
    rows, gate_up, down, scales = x, w1, w2, [None] * 4
    if dtype != BF16:
        (w1, scale1, gate_up), (w2, scale2, down) = plain.quantise(w1, dtype), plain.quantise(w2, dtype)
        scales[1:3] = scale1.mT, scale2.mT
    if quantised_input:
        x, scales[0], rows = plain.quantise(x, dtype)
    if mode == 1:
        scales[3] = 0.25 + 2 * torch.rand(WIDTH)
        down = down * scales[3]
    expected = plain.experts_sum(rows, gate_up, down, weights, ids, plain.gelu if gate_only else plain.geglu)
    arguments = (x, w1, w2, ids, weights, *scales, 32, gate_only, mode)
    return Case(ops.fused_moe.default, arguments, (Written(expected, BF16),), QUANTISED if mode else SIXTEEN_BIT)
