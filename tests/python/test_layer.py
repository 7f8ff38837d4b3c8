"""MoeLayer, fused_experts and Importer."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import contracts as plain
import moejit
import pytest
import torch
from cases import EXPERTS, HIDDEN, TOKENS, TOP_K, WIDTH
from cases_others import random_experts
from contracts import QUANTISED, assert_rows_close, normal


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def on_gpu(named):
    return {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in named.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 1, 16, 200])
def test_any_token_count_is_served(tokens):
    tensors = random_experts(tokens=tokens)
    assert_rows_close(moejit.fused_experts(*on("cuda", *tensors)), plain.experts_sum(*tensors))


@pytest.mark.gpu
def test_tensors_turn_their_fields_on():
    x, gate_up, down, *_ = random_experts()
    logits, residual, bias = torch.randn(TOKENS, 16), normal(TOKENS, HIDDEN, scale=0.5), 0.1 * torch.randn(16)
    expert_map = torch.randperm(16).int() - EXPERTS
    biases = {"gate_up_bias": normal(EXPERTS, 2 * WIDTH), "down_bias": normal(EXPERTS, HIDDEN)}
    shared = {"shared_gate_up": gate_up[0], "shared_down": down[1], "shared_gate": normal(HIDDEN, scale=0.1)}
    weights, ids = plain.top_k(logits.sigmoid(), plain.in_best_groups(logits.sigmoid() + bias, 4, 2), TOP_K)
    routed = plain.experts_sum(x, gate_up, down, 2.5 * plain.normalised(weights), expert_map[ids], **biases)
    share = (x.double() @ shared["shared_gate"].double()).sigmoid()[:, None]
    expected = residual + routed + plain.experts_sum(x, gate_up[:1], down[1:2], share, torch.zeros(TOKENS, 1))

    router = {"router": "sigmoid_grouped", "groups": 4, "top_groups": 2, "routed_scale": 2.5, "selection_bias": bias}
    layer = moejit.MoeLayer(gate_up, down, top_k=TOP_K, expert_map=expert_map, **router, **biases, **shared).cuda()
    x, logits, out, chosen = on("cuda", x, logits, residual, torch.zeros_like(ids))
    assert layer(x, logits, residual=out, out=out, chosen_ids=chosen) is out
    assert_rows_close(out, expected)
    assert_rows_close(chosen, ids)


@pytest.mark.gpu
def test_the_batched_layout():
    _, gate_up, down, *_ = random_experts()
    x, counts = normal(EXPERTS, 2, HIDDEN), torch.full((EXPERTS,), 2, dtype=torch.int32)
    ids = torch.arange(2 * EXPERTS)[:, None] // 2
    expected = plain.experts_sum(x.flatten(0, 1), gate_up, down, torch.ones_like(ids), ids)
    layer = moejit.MoeLayer(gate_up, down, layout="batched").cuda()
    assert_rows_close(layer(x.cuda(), counts=counts.cuda()), expected.view_as(x))


@pytest.mark.gpu
def test_an_8_bit_input_needs_out():
    x, gate_up, down, *choice = random_experts()
    codes, scales, values = zip(*(plain.quantise(tensor, torch.float8_e4m3fn) for tensor in (x, gate_up, down)))
    named = on_gpu(dict(zip(("input_scales", "gate_up_scales", "down_scales"), scales), weights="fp8_channel"))
    with pytest.raises(RuntimeError, match="as `out`"):
        moejit.fused_experts(*on("cuda", *codes, *choice), **named)
    result = moejit.fused_experts(*on("cuda", *codes, *choice), out=x.cuda(), **named)
    assert_rows_close(result, plain.experts_sum(*values, *choice), QUANTISED)


@pytest.mark.gpu
def test_threads_use_their_own_current_streams():
    tensors = random_experts()
    x, *others = on("cuda", *tensors)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)
            return moejit.fused_experts(late.copy_(x), *others).cpu()

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(work, range(8)):
            assert_rows_close(result, plain.experts_sum(*tensors))


@pytest.mark.gpu
def test_a_compiled_layer_replays_graphs():
    _, gate_up, down, *_ = random_experts()
    layer = moejit.MoeLayer(gate_up, down, top_k=TOP_K).cuda()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for tokens in (3, 3, 3, 9, 9, 9):
        x, logits = on("cuda", normal(tokens, HIDDEN), torch.randn(tokens, EXPERTS))
        assert torch.equal(compiled(x, logits), layer(x, logits))


@pytest.mark.gpu
def test_a_miss_without_a_compiler_is_named_and_a_capture_may_tune(tmp_path):
    tensors = random_experts()
    # A Spec that no cache has, with the same arithmetic
    call = partial(moejit.fused_experts, *on("cuda", *tensors), routed_scale=2 + hash(tmp_path) % 999983)
    graph = torch.cuda.CUDAGraph()
    try:
        moejit.configure(no_compile=True)
        with pytest.raises(RuntimeError, match="moejit build"):
            call()
        moejit.configure(no_compile=False, tune=True, tune_seconds=1)
        with torch.cuda.graph(graph):
            result = call()
    finally:
        moejit.configure(no_compile=False, tune=False)
    graph.replay()
    assert_rows_close(result, plain.experts_sum(*tensors))


@pytest.mark.gpu
def test_running_out_of_memory_is_named():
    tensors = on("cuda", *random_experts(tokens=100_000))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(RuntimeError, match="CUDA out of memory"):
            moejit.fused_experts(*tensors)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_wrong_tensors_are_named():
    x, gate_up, down, weights, ids = on("cuda", *random_experts())
    for tensors, message in (
        ((x, gate_up[:, :WIDTH], down, weights, ids), r"gate_up has shape \[8, 128, 256\]"),
        ((x[None], gate_up, down, weights, ids), "input has shape .* it must have 2 axes"),
        ((x.float(), gate_up, down, weights, ids), "dtype is fp32"),
        ((x, gate_up, down, weights[:3], ids), "weights has .* shape"),
    ):
        with pytest.raises(RuntimeError, match=message):
            moejit.fused_experts(*tensors)


def gptq_projection(rows, depth):
    codes = torch.randint(16, (EXPERTS, rows, depth))
    scales = ((0.5 + torch.rand(EXPERTS, depth // 128, rows)) / 64).bfloat16()
    zeros = plain.pack(torch.full(scales.shape, 7), 4, torch.int32)
    values = (codes - 8) * scales.double().mT.repeat_interleave(128, 2)
    return moejit.Projection(plain.pack(codes, 4, torch.int32).mT, scales, zeros), values


@pytest.mark.gpu
def test_imported_weights_run_and_a_bad_checkpoint_harms_no_other():
    x, _, _, *choice = random_experts()
    (gate_up, first), (down, second) = gptq_projection(2 * WIDTH, HIDDEN), gptq_projection(HIDDEN, WIDTH)
    importer = moejit.Importer("gptq", weights="int4", experts=EXPERTS, hidden=HIDDEN, intermediate=WIDTH)
    with pytest.raises(RuntimeError, match="zero"):
        importer.add(down=down._replace(zeros=down.zeros * 0), stacked_experts=EXPERTS)
    importer.add(gate_up=gate_up, stacked_experts=EXPERTS)
    for expert in range(EXPERTS):
        importer.add(down=moejit.Projection(*(tensor[expert] for tensor in down[:3])), first_expert=expert)
    weights, ids = on("cuda", *choice)
    result = moejit.MoeLayer(**importer.arguments)(x.cuda(), ids=ids, weights=weights)
    assert_rows_close(result, plain.experts_sum(x, first, second, *choice))

    sources = [None] * 18 + on("cuda", *(tensor.contiguous() for tensor in down[:3])) + [None] * 3
    signature = f"weights=int4,experts={EXPERTS},hidden={HIDDEN},intermediate={WIDTH},gate_up,down"
    layer = [importer.arguments["gate_up"], importer.arguments["down"]]
    torch.library.opcheck(torch.ops.moejit.import_weights, (sources, layer, signature, 0, False, 0, EXPERTS, 0, 0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_forms_trace_whole(dynamic):
    torch.compiler.reset()
    x, gate_up, down, weights, ids = on("meta", *random_experts())
    layer = moejit.MoeLayer(gate_up, down, top_k=TOP_K, activation="swiglu_clamp", activation_limit=10.0)

    def model(x, logits, limit, first):
        y = layer(x, logits, residual=x)
        y = layer(y, ids=ids, weights=weights, out=torch.empty_like(y))
        settings = {"activation": "swiglu_oai", "activation_limit": limit, "first_expert": first, "down_bias": None}
        return moejit.fused_experts(y, gate_up, down, weights, ids, scale_dtype=torch.float16, **settings)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert compiled(x, x.new_empty(TOKENS, EXPERTS), 6.5, 8).shape == x.shape


def test_an_exported_layer_holds_its_signature():
    x, gate_up, down, *_ = on("meta", *random_experts())
    program = torch.export.export(moejit.MoeLayer(gate_up, down, top_k=TOP_K), (x, x.new_empty(TOKENS, EXPERTS)))
    assert "gate_up,down,top_k=2" in program.graph_module.code


@pytest.mark.parametrize("when", ["forward_hook", "forward_pre_hook"])
def test_hooks_see_a_call(when):
    x, gate_up, down, *_ = on("meta", *random_experts())
    layer, seen = moejit.MoeLayer(gate_up, down, top_k=TOP_K), []
    for register in (getattr(layer, f"register_{when}"), getattr(torch.nn.modules.module, f"register_module_{when}")):
        with register(lambda module, inputs, *output: seen.append((module, len(inputs)))):
            layer(x, x.new_empty(TOKENS, EXPERTS))
    assert seen == [(layer, 2)] * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_the_compiler_sees_a_plain_call(in_place):
    torch.compiler.reset()
    x, gate_up, down, *_ = on("meta", *random_experts())
    layer, graphs = moejit.MoeLayer(gate_up, down, top_k=TOP_K), []
    options = {"fullgraph": True, "backend": lambda graph, inputs: graphs.append(graph) or graph}
    if in_place:
        layer.compile(**options)
    (layer if in_place else torch.compile(lambda *inputs: layer(*inputs), **options))(x, x.new_empty(TOKENS, EXPERTS))
    assert ["moejit.layer" in graph.code for graph in graphs] == [True]


def test_a_tracer_may_keep_the_layer_whole():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return True

    class Model(torch.nn.Sequential):
        def forward(self, x, logits):
            return self[0](x, logits)

    _, gate_up, down, *_ = random_experts()
    graph = Tracer().trace(Model(moejit.MoeLayer(gate_up, down, top_k=TOP_K)))
    assert [node.op for node in graph.nodes].count("call_module") == 1


def test_a_layer_shares_its_weights():
    _, gate_up, down, *_ = random_experts()
    state = moejit.MoeLayer(torch.nn.Parameter(gate_up), down, top_k=TOP_K, down_bias=None).state_dict()
    assert {name: x.data_ptr() for name, x in state.items()} == {"gate_up": gate_up.data_ptr(), "down": down.data_ptr()}


def test_a_parameter_that_is_loaded_becomes_a_buffer():
    x, gate_up, down, *_ = on("meta", *random_experts())
    layer = moejit.MoeLayer(gate_up, down, top_k=TOP_K)
    layer.load_state_dict({"gate_up": torch.nn.Parameter(gate_up), "down": down}, assign=True)
    layer.down = torch.nn.Parameter(down)
    assert list(dict(layer.named_buffers())) == ["gate_up", "down"]
    assert not layer(x, x.new_empty(TOKENS, EXPERTS)).requires_grad


def test_a_weight_that_was_never_loaded_is_refused():
    x, gate_up, down, *_ = random_experts()
    with pytest.raises(RuntimeError, match=rf"\[{EXPERTS}, {HIDDEN}, {WIDTH}\] is on meta"):
        moejit.MoeLayer(gate_up, down.to("meta"), top_k=TOP_K)(x, x.new_zeros(TOKENS, EXPERTS))


@pytest.mark.parametrize("cast", [lambda model: model.bfloat16(), lambda model: model.type(torch.bfloat16)])
def test_a_cast_rounds_no_scale_code_or_selection_bias(cast):
    _, gate_up, down, *_ = random_experts()
    (gate_up, first, _), (down, second, _) = (plain.quantise(matrix, torch.float8_e4m3fn) for matrix in (gate_up, down))
    exact = {"gate_up": gate_up, "down": down, "gate_up_scales": first, "down_scales": second}
    exact |= {"input_scale": torch.tensor(0.1), "selection_bias": 5 + torch.randn(EXPERTS) / 100}
    exact |= {"expert_map": torch.arange(EXPERTS, dtype=torch.int32)}
    layer = moejit.MoeLayer(**exact, weights="fp8_channel", down_bias=torch.ones(EXPERTS, HIDDEN))
    state = cast(torch.nn.Sequential(layer))[0].state_dict()
    assert state.pop("down_bias").dtype == torch.bfloat16
    torch.testing.assert_close(state, exact, rtol=0, atol=0)
    assert all(tensor.is_meta for tensor in layer.to("meta", torch.float16).buffers())


def test_gradients_are_a_clear_error():
    x, *others = on("meta", *random_experts())
    logits = x.new_empty(TOKENS, EXPERTS, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no gradients"):
        moejit.MoeLayer(*others[:2], top_k=TOP_K)(x, logits).sum().backward()
    result = moejit.fused_experts(x.requires_grad_(), *others)
    with pytest.raises(NotImplementedError, match="no gradients"):
        result.sum().backward()
    with pytest.raises(NotImplementedError, match="no gradients"):
        moejit.fused_experts(x, *others, out=torch.empty_like(x))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_call_refuses_gradients_only_when_asked_for_them(device):
    x, *others = on(device, *random_experts())
    compiled = torch.compile(
        lambda x: moejit.fused_experts(x, *others, residual=x), fullgraph=True, backend="aot_eager"
    )
    result = compiled(x.requires_grad_())
    assert result.requires_grad
    if device == "cuda":
        with pytest.raises(NotImplementedError, match="no gradients"):
            result.sum().backward()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "relu"}, "activation is 'relu'; use one of swiglu"),
        ({"topk": 2}, "no field named 'topk'"),
        ({"top_k": 2.5}, "top_k is '2.5'"),
        ({"top_k": 1 << 40}, "32-bit integer"),
        ({"transposed": "yes"}, "use True or False"),
        ({"bias": torch.ones(1)}, "no tensor named 'bias'"),
        ({"ids": torch.ones(1)}, "ids is given twice"),
        ({}, "is not on a GPU"),
    ],
)
def test_wrong_keywords_are_named(keywords, message):
    with pytest.raises(RuntimeError, match=message):
        moejit.fused_experts(*random_experts(), **keywords)


def test_wrong_options_are_named():
    with pytest.raises(RuntimeError, match="max_tokens is 0"):
        moejit.configure(max_tokens=0, cache_limit=2**64 - 1)
    with pytest.raises(TypeError, match="integer"):
        moejit.configure(cache_limit="500MB")
    with pytest.raises(ValueError, match="use one of gptq"):
        moejit.Importer("gguf")
