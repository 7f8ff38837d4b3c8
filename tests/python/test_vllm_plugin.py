"""The plugin in real vLLM, found through the installed package's entry point. docs/engines.md has the command."""

import importlib.util
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, relu, silu

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

import vllm_layers as layers  # Sets vLLM's environment, so it comes first.

# isort: split
from moejit.vllm_plugin import register
from moejit.vllm_plugin._translate import LeftToVllm, check_deployment
from vllm.config import LoRAConfig
from vllm.logger import _print_warning_once
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

QUANTS = [None, "fp8", "compressed-tensors"]


@pytest.fixture(scope="module", autouse=True)
def worker(tmp_path_factory):
    layers.start(layers.make_config(), tmp_path_factory.mktemp("vllm") / "store")


@pytest.fixture
def config():
    return layers.make_config()


def method_of(runner):
    method = runner.routed_experts.quant_method
    assert isinstance(method, FusedMoEMethodBase)
    return method.method_name


@pytest.mark.parametrize("quant", [*QUANTS, Fp8Config(ignored_layers=["model.layers.99.experts"])])
def test_vllm_picks_the_method(config, quant):
    register()  # vLLM may call it again.
    options = {"prefix": quant.ignored_layers[0]} if isinstance(quant, Fp8Config) else {}
    assert method_of(layers.build(config, quant, **options)) == "MoejitMethod"


@pytest.mark.parametrize(
    ("module", "name"), [("gpt_oss", "GptOssRoutedExperts"), ("transformers.moe", "TransformersRoutedExperts")]
)
def test_so_do_the_layers_that_only_load_differently(config, module, name):
    kind = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
    assert method_of(layers.build(config, routed_experts_cls=kind)) == "MoejitMethod"


def test_it_is_off_unless_asked_for():
    program = "import sys, moejit.vllm_plugin as plugin; plugin.register(); assert 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "MOEJIT_VLLM": ""}, check=True)


def test_another_release_is_an_error(monkeypatch):
    monkeypatch.setattr("moejit.vllm_plugin.VLLM_RELEASE", "0.3")
    with pytest.raises(RuntimeError, match=r"vLLM is 0\.36.* is for 0\.3;"):
        register()


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("MOEJIT_VLLM", "enable")
    with pytest.raises(ValueError, match="MOEJIT_VLLM is 'enable'; use 0 or 1"):
        register()


@pytest.mark.parametrize(
    ("quant", "options", "reason"),
    [
        (None, {"routed_experts_cls": type("Unknown", (RoutedExperts,), {})}, "its own Unknown"),
        (None, {"activation": "gelu"}, "no activation gelu"),
        (None, {"swiglu_limit": 5.0, "swiglu_beta": 1.0}, "beta 1.0"),
        (None, {"activation": "situ", "activation_situ_beta": 2.0}, "no activation situ"),
        (None, {"params_dtype": torch.float32}, "dtype is torch.float32"),
        pytest.param(None, {"n_shared_experts": 1, "fuse_shared_experts": True}, "are fused", marks=pytest.mark.gpu),
        (Fp8Config(), {}, "neither unquantised nor FP8 in blocks"),
        (Fp8Config(weight_block_size=[64, 64]), {}, "neither unquantised nor FP8 in blocks"),
        ("fp8", {"intermediate_size": 192}, "width of 192 cuts FP8 blocks"),
        ("fp8", {"activation": "swigluoai"}, "rows alternate"),
        ("compressed-tensors", {"has_bias": True}, "they have biases"),
    ],
)
def test_vllm_keeps_what_would_not_be_honoured(config, caplog, quant, options, reason):
    assert_left_to_vllm(config, caplog, reason, quant, **options)


def test_vllm_keeps_layers_under_lora_or_a_chosen_backend(config, caplog):
    config.lora_config = LoRAConfig()
    assert_left_to_vllm(config, caplog, "LoRA is on")
    config.lora_config = None
    config.kernel_config.moe_backend = "triton"
    assert_left_to_vllm(config, caplog, "backend was set to triton")


@pytest.mark.parametrize(
    ("model", "balanced", "reason"),
    [
        ({"vision_n_layers": 2}, False, "route by token id"),
        ({}, True, "load is balanced"),
        ({"model_type": "ergo"}, False, "ergo models"),
    ],
)
def test_vllm_keeps_models_and_options_that_need_its_own_kernel(config, model, balanced, reason):
    layer = layers.build(config).routed_experts
    parallel = layer.moe_config.moe_parallel_config
    parallel.dp_size = 2
    check_deployment(layer, config)
    parallel.enable_eplb = balanced
    config.model_config = SimpleNamespace(hf_config=SimpleNamespace(**model))
    with pytest.raises(LeftToVllm, match=reason):
        check_deployment(layer, config)


def assert_left_to_vllm(config, caplog, reason, quant=None, **options):
    logger = logging.getLogger("vllm.moejit")
    _print_warning_once.cache_clear()
    logger.addHandler(caplog.handler)
    with skip_checkpoint_backend_selection():  # Without a GPU, vLLM has no kernel for most of these.
        name = method_of(layers.build(config, quant, **options))
    logger.removeHandler(caplog.handler)
    own = "CompressedTensorsW8A8Fp8MoEMethod" if quant == "compressed-tensors" else "Fp8MoEMethod"
    assert name == ("UnquantizedFusedMoEMethod" if quant is None else own)
    assert reason in caplog.text


def test_weights_on_the_cpu_are_an_error(config):
    layer = layers.build(config).routed_experts.cpu()
    with pytest.raises(RuntimeError, match="needs a CUDA device.*unset MOEJIT_VLLM"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", QUANTS)
def test_the_layer_matches_the_reference(config, quant):
    shared = torch.nn.Linear(layers.H, layers.H, device=layers.DEVICE, dtype=torch.bfloat16).requires_grad_(False)
    runner = layers.build(config, quant, shared_experts=shared)
    addresses = [weight.data_ptr() for weight in runner.routed_experts.parameters()]
    for seed in (0, 1):  # Loading again is how vLLM updates weights.
        matrices = layers.load(runner, quant, seed)
        for tokens in (1, 64):
            x, logits = layers.inputs(tokens)
            expected = layers.reference(matrices, x, logits) + shared(x)
            layers.assert_close(layers.run(config, runner, x, logits), expected, quant)
    assert addresses == [weight.data_ptr() for weight in runner.routed_experts.parameters()]


def gated(formula):
    return lambda gate_up: formula(*gate_up.chunk(2, -1))


def oai(gate, up, limit=7.0, alpha=1.702):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


ACTIVATIONS = [
    ({"activation": "silu", "swiglu_limit": 2.0}, gated(lambda g, u: silu(g.clamp(max=2)) * u.clamp(-2, 2))),
    ({"activation": "gelu_tanh"}, gated(lambda g, u: gelu(g, approximate="tanh") * u)),
    ({"activation": "swigluoai", "has_bias": True}, lambda rows: oai(rows[..., ::2], rows[..., 1::2])),
    (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
        gated(lambda g, u: oai(g, u, 3.0, 1.5)),
    ),
    ({"activation": "swiglustep"}, gated(lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7))),
    (
        {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
        gated(lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()),
    ),
    ({"activation": "relu2_no_mul"}, lambda rows: relu(rows) ** 2),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "formula"), ACTIVATIONS, ids=[case[0]["activation"] for case in ACTIVATIONS])
def test_activations(config, options, formula):
    runner = layers.build(config, **options)
    matrices = layers.load(runner)
    x, logits = layers.inputs(33)
    layers.assert_close(layers.run(config, runner, x, logits), layers.reference(matrices, x, logits, formula))


@pytest.mark.gpu
def test_the_router_weight_on_the_input(config):
    runner = layers.build(config, top_k=1, renormalize=False, apply_router_weight_on_input=True)
    matrices = layers.load(runner)
    x, logits = layers.inputs(33)
    expected = layers.reference(matrices, x, logits, top_k=1, renormalize=False, on_input=True)
    layers.assert_close(layers.run(config, runner, x, logits), expected)


@pytest.mark.gpu
def test_batch_invariance(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = layers.build(config, "fp8")
    layers.load(runner, "fp8")
    x, logits = layers.inputs(64)
    assert torch.equal(layers.run(config, runner, x, logits)[:1], layers.run(config, runner, x[:1], logits[:1]))


@pytest.mark.gpu
def test_a_graph_needs_no_warm_up_and_skips_padding(config):
    runner = layers.build(config)
    matrices = layers.load(runner)
    x, logits = layers.inputs(64)
    weights, ids = logits.softmax(1).topk(2)
    ids = ids.int()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = runner.routed_experts.forward_modular(x, weights, ids)
    ids[60:] = -1
    graph.replay()
    layers.assert_close(output[:60], layers.reference(matrices, x, logits, renormalize=False)[:60])
    assert not output[60:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["tp", "dp"])
def test_two_ranks_with_and_without_expert_parallelism(tmp_path, kind):
    """Two processes share the GPU, and vLLM's runner joins their parts over gloo."""
    command = [sys.executable, layers.__file__, kind, str(tmp_path / "store")]
    environment = {"MOEJIT_CACHE_DIR": str(tmp_path / "cache"), **os.environ, "MOEJIT_TUNE": "0"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
