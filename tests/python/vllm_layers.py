"""Builds real vLLM MoE layers from random checkpoints. Run as a program, it is one rank of a parallel check."""

import itertools
import os
import sys

import torch

os.environ.update(MOEJIT_VLLM="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
# vLLM's CPU platform needs none of its compiled kernels and lets ranks share a GPU. The tensors are still on the GPU.
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise vLLM insists on a driver for Triton.

from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.plugins import load_general_plugins

E, H, WIDTH = 8, 256, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALES = {"fp8": "weight_scale_inv", "compressed-tensors": "weight_scale"}
_numbers = itertools.count()


def make_config(**parallel):
    config = VllmConfig(parallel_config=ParallelConfig(**parallel))
    config.scheduler_config.max_num_batched_tokens = 64
    return config


def start(config, store, rank=0):
    """What a vLLM worker does before it builds a model."""
    load_general_plugins()
    parallel = config.parallel_config
    ranks = parallel.world_size_across_dp
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    with set_current_vllm_config(config):
        init_distributed_environment(parallel.world_size, rank % parallel.world_size, f"file://{store}", 0, "gloo")
        initialize_model_parallel(parallel.tensor_parallel_size, backend="gloo")


def quant_config(name):
    if name == "compressed-tensors":
        fp8 = {"num_bits": 8, "type": "float"}
        group = {
            "targets": ["Linear"],
            "weights": {**fp8, "strategy": "block", "block_structure": [128, 128]},
            "input_activations": {**fp8, "strategy": "group", "group_size": 128, "dynamic": True},
        }
        return CompressedTensorsConfig.from_config({"format": "float-quantized", "config_groups": {"all": group}})
    return Fp8Config(weight_block_size=[128, 128]) if name == "fp8" else name


def build(config, quant=None, **options):
    options = {"top_k": 2, "intermediate_size": WIDTH, "params_dtype": torch.bfloat16, **options}
    if options.get("activation", "").endswith("_no_mul"):
        options["ckpt_names"] = ("gate_proj", "down_proj", None)
    options.setdefault("prefix", f"model.layers.{next(_numbers)}.experts")
    with set_current_vllm_config(config), torch.device(DEVICE):
        return FusedMoEFactory(E, hidden_size=H, quant_config=quant_config(quant), **options)


def load(runner, quant=None, seed=0):
    """Gives vLLM's loader a whole checkpoint, and returns its matrices and biases, unsharded and in fp32."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    moe = runner.moe_config
    shapes = {"gate_proj": (WIDTH, H), "up_proj": (WIDTH, H), "down_proj": (H, WIDTH)}
    if not moe.is_act_and_mul:
        del shapes["up_proj"]
    checkpoint, matrices = {}, {}
    for name, (n, k) in shapes.items():
        weight = torch.randn(E, n, k, generator=generator, device=DEVICE)
        bias = torch.randn(E, n, generator=generator, device=DEVICE).bfloat16() * moe.has_bias
        if quant is None:
            stored = {"weight": (weight * k**-0.5).bfloat16()}
            exact = stored["weight"].float()
        else:
            scales = (torch.rand(E, n // 128, k // 128, generator=generator, device=DEVICE) + 0.5) * k**-0.5
            stored = {"weight": weight.to(torch.float8_e4m3fn), SCALES[quant]: scales}
            exact = stored["weight"].float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        if moe.has_bias:
            stored["bias"] = bias
        checkpoint |= {f"{e}.{name}.{key}": tensor[e] for key, tensor in stored.items() for e in range(E)}
        matrices[name] = exact, bias.float()
    assert list(runner.load_weights(checkpoint.items()))
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    return matrices


def inputs(tokens, seed=1):
    """An input that is large enough to meet the activations' limits, and router logits."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    x, logits = (torch.randn(tokens, n, generator=generator, device=DEVICE) for n in (H, E))
    return (4 * x).bfloat16(), logits


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def reference(matrices, x, logits, activation=swiglu, top_k=2, renormalize=True, on_input=False):
    weights, ids = logits.softmax(1).topk(top_k)
    weights = (weights / weights.sum(1, keepdim=True) if renormalize else weights)[..., None]

    def project(name, rows):
        matrix, bias = matrices[name]
        return torch.einsum("tjnk,tjk->tjn", matrix[ids], rows) + bias[ids]

    rows = x.float()[:, None].expand(-1, top_k, -1) * (weights if on_input else 1)
    middle = activation(torch.cat([project(name, rows) for name in matrices if name != "down_proj"], -1))
    return (project("down_proj", middle) * (1 if on_input else weights)).sum(1)


def run(config, runner, x, logits, **context):
    with set_forward_context(None, config, num_tokens=len(x), **context):
        return runner(x, logits)


def assert_close(actual, expected, quant=None):
    """The bounds of docs/guarantees.md for any row."""
    error = ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    print(f"largest row error {error:.4f}")
    assert error <= (0.006 if quant is None else 0.10)


def all_gatherv(self, tensors, dim, sizes):
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, tensors, self.cpu_group)
    return [torch.cat(column, dim) for column in zip(*parts, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]


def check_rank(kind, store, rank):
    sizes = {"tensor_parallel_size": 2} if kind == "tp" else {"data_parallel_size": 2, "data_parallel_rank": rank}
    configs = [
        make_config(**sizes, enable_expert_parallel=on, distributed_executor_backend="mp") for on in (True, False)
    ]
    # Data parallelism needs two collectives that vLLM has only over NCCL, where ranks cannot share a GPU.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    start(configs[0], store, rank)
    counts = torch.tensor([40, 40] if kind == "tp" else [40, 3], dtype=torch.int32, device="cpu")
    x, logits = inputs(int(counts[rank]), seed=1 if kind == "tp" else rank)
    for config, quant in itertools.product(configs, (None, "fp8")):
        runner = build(config, quant, has_bias=quant is None)
        layer = runner.routed_experts
        assert layer.quant_method.method_name == "MoejitMethod"
        split = config.parallel_config.enable_expert_parallel
        assert layer.w2_weight.shape == ((E // 2, H, WIDTH) if split else (E, H, WIDTH // 2))
        matrices = load(runner, quant)
        actual = run(config, runner, x, logits, num_tokens_across_dp=counts)
        assert_close(actual, reference(matrices, x, logits), quant)


if __name__ == "__main__":
    check_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]))
