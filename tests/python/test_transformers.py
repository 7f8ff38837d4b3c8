"""experts_implementation="moejit", against transformers' own eager experts."""

import ast
import copy
import importlib
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

transformers = pytest.importorskip("transformers")

import moejit.transformers  # noqa: F401
from moejit.transformers._recognise import activation_of
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

E, K, H, WIDTH = 8, 2, 256, 128
EXPERT_SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], E),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], H),
}
# What the classes compute that do not compute plain SwiGLU. None is a refusal.
SPECIAL = {
    "GptOssExperts": "swiglu_oai",
    "OpenAIPrivacyFilterExperts": "swiglu_oai",
    "MiniMaxM3VLExperts": "swiglu_oai",
    "DeepseekV4Experts": "swiglu_clamp",
    "Glm5NextTextExperts": "swiglu_clamp",
    "HYV4Experts": "swiglu_clamp",
    "HYV4VLExperts": "swiglu_clamp",
    "BailingHybridExperts": "swiglu_step",
    "Step3p7Experts": "swiglu_step",
    "Gemma4TextExperts": "geglu_tanh",
    "DiffusionGemmaTextExperts": "geglu_tanh",
    "NemotronHExperts": "relu2",
    "Inkling2Experts": "situ",
    "Inkling2LoopExperts": "situ",
    "ErgoExperts": None,
    "MuseSparkExperts": None,
}


def experts_classes():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = file.read_text(encoding="utf-8")
        for node in ast.parse(source).body if "\n@use_experts_implementation" in source else ():
            if any("use_experts_implementation" in ast.unparse(line) for line in getattr(node, "decorator_list", ())):
                yield pytest.param(f"transformers.models.{file.parent.name}.{file.stem}", node.name, id=node.name)


def bare_config(**fields):
    return SimpleNamespace(**{**EXPERT_SIZES, "hidden_act": "silu", "_experts_implementation": "moejit", **fields})


def make_experts(module, name, device):
    config = bare_config(
        hidden_activation="gelu_pytorch_tanh",
        mlp_hidden_act="relu2",
        moe_latent_size=None,
        swiglu_limit=7.0,
        swiglu_alpha=1.702,
        swiglu_limits=[7.0],
        limit_after_act=True,
        mlp_gate_softcap=4.0,
        mlp_up_softcap=25.0,
        post_norm_eps=1e-6,
        rms_norm_eps=1e-6,
    )
    kind = getattr(importlib.import_module(module), name)
    with torch.device(device):
        return randomised(kind(config, 0) if name in ("BailingHybridExperts", "Step3p7Experts") else kind(config))


def randomised(module):
    """Experts of unit gain. Under transformers' own small weights a wrong expert would hardly move the logits."""
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        if name.endswith(("up_proj", "down_proj", "_proj_bias")):
            torch.nn.init.normal_(parameter, std=H**-0.5)
    return module.bfloat16().eval()


def routed(tokens, device):
    torch.manual_seed(1)
    weights, ids = torch.randn(tokens, E, device=device).softmax(1).topk(K)
    return 4 * torch.randn(tokens, H, device=device, dtype=torch.bfloat16), ids, weights


def eager_fp32(experts, x, ids, weights):
    twin = copy.deepcopy(experts).float()
    twin.config._experts_implementation = "eager"
    return twin(x.float(), ids, weights)


def row_errors(actual, expected):
    return ((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).flatten()


@pytest.mark.parametrize(("module", "name"), list(experts_classes()))
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_every_experts_class(module, name, device):
    experts, arguments = make_experts(module, name, device), routed(19, device)
    activation = SPECIAL.get(name, "swiglu")
    if activation is None:
        with pytest.raises(NotImplementedError, match="nothing like its post_expert_norm"):
            experts(*arguments)
        return
    assert activation_of(experts)["activation"] == activation
    output = experts(*arguments)
    assert output.shape == (19, H) and output.dtype == torch.bfloat16
    if device == "cuda":
        assert row_errors(output, eager_fp32(experts, *arguments)).max() <= 0.006


def mixtral_experts(device, kind=MixtralExperts, **fields):
    with torch.device(device):
        return randomised(kind(bare_config(**fields)))


@pytest.mark.parametrize("name", ["gelu", "relu", "relu2", "quick_gelu", "mish", "hardswish", "gelu_10", "prelu"])
def test_other_gates_are_refused(name):
    with pytest.raises(NotImplementedError, match="moejit cannot run MixtralExperts.*grouped_mm"):
        mixtral_experts("meta", hidden_act=name)(*routed(3, "meta"))


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: torch.nn.functional.silu(u) * g,
        lambda g, u: torch.nn.functional.silu(g) * u * 1.001,
        lambda g, u: torch.nn.functional.silu(g) * u.clamp(-1000, 1000),
    ],
    ids=["swapped", "scaled", "far clamp"],
)
def test_an_overridden_gate_is_not_taken_for_its_act_fn(gate):
    class Changed(MixtralExperts):
        def _apply_gate(self, gate_up):
            return gate(*gate_up.chunk(2, -1))

    with pytest.raises(NotImplementedError, match="Changed: its activation"):
        mixtral_experts("meta", Changed)(*routed(3, "meta"))


def test_a_changed_activation_is_seen():
    experts = mixtral_experts("meta")
    assert activation_of(experts)["activation"] == "swiglu"
    experts.act_fn = transformers.activations.ACT2FN["gelu_new"]
    assert activation_of(experts)["activation"] == "geglu_tanh"


def test_parts_without_parameters_are_refused_too():
    with_buffer, with_norm = mixtral_experts("meta"), mixtral_experts("meta")
    with_buffer.register_buffer("output_scale", torch.ones(E))
    with_norm.has_post_expert_norm = True
    for experts, part in ((with_buffer, "output_scale"), (with_norm, "norm after each expert")):
        with pytest.raises(NotImplementedError, match=f"nothing like its {part}"):
            experts(*routed(3, "meta"))


def test_fp32_and_cpu_weights_are_refused():
    with pytest.raises(NotImplementedError, match="weights are torch.float32, not bfloat16"):
        mixtral_experts("meta").float()(*routed(3, "meta"))
    with pytest.raises(NotImplementedError, match="on the CPU"):
        mixtral_experts("cpu")(*routed(3, "cpu"))


def test_only_asking_for_gradients_is_an_error():
    output = mixtral_experts("meta")(*routed(3, "meta"))
    with pytest.raises(NotImplementedError, match="no gradients"):
        output.sum().backward()


def compiled_caller():
    """A compiled function that calls any experts module, and the list of its graphs."""
    torch.compiler.reset()
    graphs = []
    run = torch.compile(
        lambda experts, *arguments: experts(*arguments),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    return run, graphs


@pytest.mark.parametrize("called_before", [False, True])
@torch.no_grad()
def test_a_changed_activation_is_seen_by_a_compiled_call(called_before):
    (run, graphs), arguments = compiled_caller(), routed(3, "meta")
    experts = make_experts("transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4Experts", "meta")
    for limit in (7.0, 2.0, 3.0):
        experts.limit = limit
        if called_before:
            experts(*arguments)
        run(experts, *arguments)
        assert f"activation_limit={limit}" in graphs[-1].code
    experts.act_fn = torch.nn.ReLU()
    with pytest.raises(Exception, match="is none of moejit's"):
        run(experts, *arguments)


@torch.no_grad()
def test_a_limit_that_changes_under_its_second_name_is_not_missed():
    experts = make_experts("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl", "MiniMaxM3VLExperts", "meta")
    assert activation_of(experts)["activation_limit"] == 7
    experts.swiglu_limit = 2.0
    with pytest.raises(NotImplementedError, match="is none of moejit's"):
        activation_of(experts)


@torch.no_grad()
def test_equal_layers_share_a_graph_after_one_call():
    (run, graphs), arguments = compiled_caller(), routed(3, "meta")
    for experts in [mixtral_experts("meta") for _ in range(3)]:
        experts(*arguments)
        run(experts, *arguments)
    assert len(graphs) == 1


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_one_compiled_graph_tells_layers_apart(device):
    run, graphs = compiled_caller()
    arguments = routed(19, device)
    for limit in (7.0, 2.0):
        experts = make_experts("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts", device)
        experts.limit = limit
        output = run(experts, *arguments)
        assert f"activation_limit={limit}" in graphs[-1].code
        assert device == "meta" or torch.equal(output, experts(*arguments))


@pytest.mark.gpu
@torch.no_grad()
def test_a_rank_with_fewer_experts_than_slots():
    whole, (x, ids, weights) = mixtral_experts("cuda"), routed(64, "cuda")
    rank = mixtral_experts("cuda", num_local_experts=1)
    rank.load_state_dict({name: tensor[3:4] for name, tensor in whole.state_dict().items()})
    output, here = rank(x, (ids != 3).long(), weights), (ids == 3).any(1)  # The id 1 is transformers' "skip".
    assert row_errors(output[here], eager_fp32(whole, x, ids, weights * (ids == 3))[here]).max() <= 0.006
    assert not output[~here].any()


def fp8_experts(device, fields=None, **options):
    kind = use_experts_implementation(type("FP8", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)
    with torch.device(device):
        return kind(bare_config(**fields or {}), **options)


def dequantised(codes, scales):
    rows, columns = (whole // part for whole, part in zip(codes.shape[1:], scales.shape[1:], strict=True))
    return codes.float() * scales.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"block_size": (128, 128)}, 0.10),
        ({"block_size": (128, 128), "scale_fmt": "ue8m0"}, 0.10),
        ({}, 0.10),
        ({"activation_scheme": "static"}, 0.006),
    ],
    ids=["block", "ue8m0", "tensor", "static"],
)
@torch.no_grad()
def test_fp8_experts(options, bound):
    experts, exact = fp8_experts("cuda", **options), mixtral_experts("cuda").float()
    for name in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(experts, name), getattr(experts, name + "_scale_inv")
        codes.copy_(torch.randn(codes.shape))
        scales.copy_((torch.rand(scales.shape) + 0.25) / 16)
        getattr(exact, name).copy_(dequantised(codes, scales))
    for tokens in (1, 64):
        arguments = routed(tokens, "cuda")
        assert row_errors(experts(*arguments), eager_fp32(exact, *arguments)).max() <= bound


@torch.no_grad()
def test_fp8_experts_get_16_bits_of_an_fp32_input(monkeypatch):
    dtypes = []
    monkeypatch.setattr("moejit.transformers.fused_experts", lambda x, *_, **__: dtypes.append(x.dtype) or x)
    x, *routing = routed(3, "meta")
    assert fp8_experts("meta", block_size=(128, 128))(x.float(), *routing).dtype == torch.float32
    assert dtypes == [torch.bfloat16]


@pytest.mark.parametrize(
    ("fields", "block_size", "reason"),
    [({}, (1, 32), r"blocks are \(1, 32\)"), ({"moe_intermediate_size": 96}, (128, 128), "width of 96")],
)
def test_fp8_blocks_that_would_be_misread_are_refused(fields, block_size, reason):
    with pytest.raises(NotImplementedError, match=reason):
        fp8_experts("meta", fields, block_size=block_size)(*routed(3, "meta"))


MODELS = {
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 128},
    "qwen3_moe": {"norm_topk_prob": True},
    "mixtral": {},
    "deepseek_v3": {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "q_lora_rank": 64, "head_dim": 64},
    "gpt_oss": {},
}


def make_model(name):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 512}
    config = transformers.AutoConfig.for_model(name, **EXPERT_SIZES, **sizes, **MODELS[name], num_experts_per_tok=K)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return randomised(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moejit"))


def logits_of(model, implementation):
    model.set_experts_implementation(implementation)
    return model(torch.arange(64, device="cuda").view(2, 32) * 7).logits


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_eager_experts(name):
    model = make_model(name)
    ours, eager = logits_of(model, "moejit"), logits_of(model, "eager")  # Deliberately not under no_grad.
    exact = logits_of(copy.deepcopy(model).float(), "eager")
    apart, our_error, eager_error = row_errors(ours, eager), row_errors(ours, exact), row_errors(eager, exact)
    print(
        f"{name}: medians {apart.median():.4f} to eager; to fp32 {our_error.median():.4f}, eager's {eager_error.median():.4f}"
    )
    # Rounding can flip a near tie in a router, for eager as for us, so a few tokens may differ by much more.
    assert 0 < apart.quantile(0.9) <= 0.02
    assert our_error.median() <= 1.1 * eager_error.median()
    with pytest.raises(NotImplementedError, match="no gradients"):
        ours.sum().backward()


@pytest.mark.gpu
def test_a_whole_model_compiles_even_with_gradients_on():
    model, tokens = make_model("mixtral"), torch.arange(8, device="cuda")[None]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    logits = compiled(tokens, use_cache=False).logits
    assert row_errors(logits, model(tokens).logits).max() <= 0.006
    with pytest.raises(NotImplementedError, match="no gradients"):
        logits.sum().backward()


@pytest.mark.gpu
@torch.no_grad()
def test_an_fp8_checkpoint_loads_and_generates(tmp_path):
    pytest.importorskip("accelerate")
    exact = make_model("qwen3_moe")
    exact.save_pretrained(tmp_path)
    # transformers' FP8 linear layers would download a kernel.
    linear = [name for name, module in exact.named_modules() if isinstance(module, torch.nn.Linear)]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        device_map="cuda",
        experts_implementation="moejit",
        quantization_config=transformers.FineGrainedFP8Config(modules_to_not_convert=linear),
    )
    for name, codes in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            assert codes.dtype == torch.float8_e4m3fn
            exact.get_parameter(name).copy_(dequantised(codes, model.get_parameter(name + "_scale_inv")))
    for tokens, (ours, theirs) in product((1, 64), zip(model.model.layers, exact.model.layers, strict=True)):
        arguments = routed(tokens, "cuda")
        assert row_errors(ours.mlp.experts(*arguments), eager_fp32(theirs.mlp.experts, *arguments)).max() <= 0.10
    assert model.generate(torch.tensor([[5, 6]], device="cuda"), min_new_tokens=4, max_new_tokens=4).shape == (1, 6)
