"""What the table of cases cannot say: chains of ops, Python wrappers and refusals."""

import contracts as plain
import moejit
import pytest
import torch
from cases import EXPERTS, HIDDEN, TOKENS, TOP_K, WIDTH, build
from cases_others import random_experts
from cases_vllm import UINT4
from moejit import enginex, ixformer, vllm_ops


def five_stages(x, gate_up, down, logits, start, end):
    tokens, slots = len(x), len(x) * TOP_K
    ids, numbers = (x.new_empty(tokens, TOP_K, dtype=torch.int32) for _ in range(2))
    src_dst, dst_src, sizes = (x.new_empty(size, dtype=torch.int32) for size in (slots, slots, end - start))
    rows, both, middle, results = (x.new_empty(slots, width) for width in (HIDDEN, 2 * WIDTH, WIDTH, HIDDEN))
    weights, output = x.new_empty(tokens, TOP_K, dtype=torch.float32), torch.empty_like(x)
    ixformer.topk_softmax(weights, ids, numbers, logits, True)
    ixformer.moe_compute_token_index_api(ids, src_dst, dst_src, sizes, None, None, None, start, end, EXPERTS)
    ixformer.moe_expand_input(rows, x, dst_src, src_dst, slots, TOP_K)
    ixformer.moe_w16a16_group_gemm(both, rows, gate_up, sizes, None, None, "TN", 0, slots)
    ixformer.silu_and_mul(both, middle)
    ixformer.moe_w16a16_group_gemm(results, middle, down, sizes, dst_src, None, "TN", 0, slots)
    ixformer.moe_output_reduce_sum(output, results.view(tokens, TOP_K, HIDDEN), weights, src_dst < 0, None, 1.0)
    return output


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "start", "end"), [(7, 0, EXPERTS), (100, 0, EXPERTS), (7, 2, 6), (0, 0, EXPERTS)])
def test_the_ixformer_stages_equal_the_fused_layer(tokens, start, end):
    torch.manual_seed(0)
    x, gate_up, down = (tensor.cuda() for tensor in random_experts(tokens=tokens)[:3])
    tensors = (gate_up[start:end], down[start:end])
    logits = torch.randn(tokens, EXPERTS).cuda()
    fused = moejit.MoeLayer(*tensors, top_k=TOP_K, experts=EXPERTS, first_expert=start)(x, logits)
    staged = five_stages(x, *tensors, logits, start, end)
    # The stages round each row to bf16 twice more, so the whole output is held to the layer's tolerance.
    plain.assert_rows_close(staged.flatten(), fused.cpu().flatten())
    torch.compiler.reset()
    compiled = torch.compile(five_stages, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, *tensors, logits, start, end), staged)


def test_the_ixformer_stages_trace_once_for_all_token_counts():
    torch.compiler.reset()
    _, gate_up, down, *_ = (tensor.to("meta") for tensor in random_experts())
    compiled = torch.compile(five_stages, fullgraph=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (33, "fail_on_recompile")):
        x, logits = gate_up.new_empty(tokens, HIDDEN), gate_up.new_empty(tokens, EXPERTS)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(logits, 0)
        with torch.compiler.set_stance(stance):
            assert compiled(x, gate_up, down, logits, 0, EXPERTS).shape == x.shape


@pytest.mark.gpu
def test_ixformer_copies_the_sizes_to_the_host():
    case = build("moe_compute_token_index-all")
    arguments = list(case.arguments_on("cuda"))
    arguments[5] = torch.zeros(EXPERTS, dtype=torch.int32)
    case.op(*arguments)
    assert torch.equal(arguments[5], case.arguments[3].expected)


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [True, False])
def test_enginex_honours_inplace(inplace):
    case = build("enginex_fused_experts-bf16")
    x, *others = case.arguments_on("cuda")[:5]
    result = enginex.moe_fused_kernel(x, *others, inplace, {"BLOCK_SIZE_M": 16})
    plain.assert_rows_close(result, case.returns[0].expected)
    assert result is x if inplace else torch.equal(x.cpu(), case.arguments[0])


def test_enginex_does_not_round_its_result_into_an_8_bit_input():
    x, *others = build("enginex_fused_experts-bf16").arguments_on("meta")[:5]
    with pytest.raises(ValueError, match="pass inplace=False"):
        enginex.moe_fused_kernel(x.to(torch.float8_e4m3fn), *others)


@pytest.mark.parametrize(
    "name",
    [
        "grouped_topk-logits",
        "grouped_topk-with_sums",
        "moe_wna16_marlin_gemm-bias",
        "moe_wna16_marlin_gemm_on_floats-fp8",
    ],
)
def test_each_form_is_found_without_printing_a_tensor(name, monkeypatch):
    """Printing one waits for the GPU, and so cannot be captured."""
    case, printed = build(name), []
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda tensor: printed.append(tensor.shape) or "")
    function, arguments = getattr(vllm_ops, case.op.overloadpacket.__name__), case.arguments_on("meta")
    function(*arguments)
    function(**{parameter.name: value for parameter, value in zip(case.op._schema.arguments, arguments)})
    torch.compiler.reset()
    torch.compile(function, fullgraph=True, backend="eager")(*arguments)
    assert not printed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["enginex_fused_experts-bf16", "enginex_fused_experts-fp8_static_views", "fused_moe-int8_smooth"]
)
def test_weights_are_not_copied(name):
    case = build(name)
    arguments = case.arguments_on("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.op(*arguments)
    assert torch.cuda.max_memory_allocated() - before < arguments[2].nbytes


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("grouped_topk-logits", {"scoring_func": 2}, "scoring_func is 2"),
        ("moe_wna16_gemm-int4", {"bit": 3}, "bit is 3"),
        ("marlin_gemm_moe-uint4b8", {"b_q_type": 0x1234}, "weight type is 0x1234"),
        ("marlin_gemm_moe-uint4b8", {"b_q_type": UINT4}, "zeros are missing"),
        ("moe_wna16_marlin_gemm-bias", {"a_scales": torch.ones(1)}, "a_scales is given"),
        ("moe_wna16_marlin_gemm-bias", {"is_zp_float": True}, "is_zp_float is set"),
        ("moe_wna16_marlin_gemm-bias", {"size_m": 3}, "by size_m and size_k"),
        ("moe_wna16_marlin_gemm_on_floats-mxfp4", {"b_type_id": 0xA000000010304}, "mxfp8"),
        ("moe_compute_token_index-all", {"expert_mask": torch.ones(1)}, "expert_mask is given"),
        ("moe_compute_token_index-all", {"end_expert_id": 9}, "end_expert_id is 9"),
        ("moe_expand_input", {"dst_tokens": 15}, "dst_tokens is 15"),
        ("moe_w16a16_group_gemm-tn", {"format": "NT"}, "format is 'NT'"),
        ("moe_sum-bf16", {"input": torch.ones(1, 1, 1).double()}, "has dtype Double"),
        ("enginex_fused_experts-fp8", {"use_fp8_w8a8": False}, "and only then"),
        ("enginex_fused_experts-fp8_static_views", {"a2_scale": None}, "given together"),
        ("fused_moe-gated", {"fused_quant": 2}, "needs int8 or float8_e4m3fn weights"),
        ("fused_moe-int8_weights", {"fused_quant": 1}, "needs smooth_scales"),
    ],
)
def test_refusals_name_the_argument(name, changes, message):
    case = build(name)
    keywords = {parameter.name: value for parameter, value in zip(case.op._schema.arguments, case.arguments_on("cpu"))}
    with pytest.raises((RuntimeError, ValueError), match=message):
        case.op(**keywords | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "argument", "reshape", "message"),
    [
        ("moe_w16a16_group_gemm-tn", "output", lambda x: x.view(-1, 2 * x.shape[1]), "output has .* shape"),
        ("moe_output_reduce_sum", "mul_weight", lambda x: x.view(TOP_K, TOKENS), "weights has .* shape"),
        ("fused_moe-int8_weights", "down_scales", lambda x: x.reshape(-1, EXPERTS).bfloat16(), "down_scales has shape"),
        ("fused_moe-int8_weights", "down_scales", lambda x: x[0].reshape(-1, 1, 1), "down_scales has shape"),
    ],
)
def test_as_many_values_in_another_shape_are_refused(name, argument, reshape, message):
    case = build(name)
    keywords = {parameter.name: value for parameter, value in zip(case.op._schema.arguments, case.arguments_on("cuda"))}
    with pytest.raises(RuntimeError, match=message):
        case.op(**keywords | {argument: reshape(keywords[argument])})
