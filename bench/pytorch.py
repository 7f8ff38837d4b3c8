"""Times the layer from Python beside the C ABI, and every drop-in, at Qwen3.5-35B's sizes. It needs a GPU.

    python bench/pytorch.py [--only layer | drop-ins]

A host time is that of an eager call while the GPU is not waited for. A GPU time is that of a call in a CUDA graph, where
each call has its own routing. Both are medians, in microseconds.
"""

import argparse
import ctypes
import statistics
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import _moejit
import moejit
import torch
from torch import Tensor

EXPERTS, TOP_K, HIDDEN, WIDTH = 256, 8, 2048, 512
BLOCK, GROUP, UINT4B8 = 16, 128, 0x4000000100400
CALLS_IN_A_GRAPH = 10
Call = Callable[[], object]
ops = torch.ops.moejit


def host_us(call: Call, rounds: int, calls: int = 100) -> float:
    """The rounds are short enough that the driver's queue never fills."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def gpu_us(*rivals: Sequence[Call], rounds: int = 9) -> list[float]:
    """The rivals take turns, so that they meet the same clocks."""
    graphs = [torch.cuda.CUDAGraph() for _ in rivals]
    for graph, calls in zip(graphs, rivals):
        calls[0]()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
    times: list[list[float]] = [[] for _ in rivals]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(rounds):
        for graph, calls, series in zip(graphs, rivals, times):
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            series.append(start.elapsed_time(end) * 1e3 / len(calls))
    return [statistics.median(series) for series in times]


def floats(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale)


def integers(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, device="cuda", dtype=dtype)


class CTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("dtype_device_rank", ctypes.c_int32 * 3), ("axes", ctypes.c_int64 * 4 * 2))

    @classmethod
    def of(cls, tensor: Tensor) -> "CTensor":
        dtype = {torch.bfloat16: 0, torch.float32: 2}[tensor.dtype]
        return cls(tensor.data_ptr(), (dtype, 0, tensor.dim()), (tuple(tensor.shape), tensor.stride()))


class CArgs(ctypes.Structure):
    """moejit_args as the first release had it, which every later one takes."""

    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("first_tensors", CTensor * 7),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("other_tensors", CTensor * 23),
    )


class CPlan:
    """The layer straight through the C ABI."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(next((_moejit.ROOT / "lib").glob("libmoejit.so.*"))))
        self.library.moejit_last_error.restype = ctypes.c_char_p
        # The first release's moejit_spec: the sizes, and then its defaults
        defaults = (0, 0, 0, 1, 1.0, 1, 1, 1e-12, 0.01, 0, 0, 7.0, 1.702, 128)
        layout = struct.Struct("I8if2i2f2i2f44xi24x")
        spec = layout.pack(layout.size, EXPERTS, TOP_K, HIDDEN, WIDTH, *defaults)
        self.plan = ctypes.c_void_p()
        self.check(self.library.moejit_plan_create(spec, None, ctypes.byref(self.plan)))

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self.library.moejit_last_error().decode())

    def bind(self, x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, output: Tensor, workspace: Tensor) -> Call:
        tensors = (*map(CTensor.of, (x, logits)), CTensor(), CTensor(), *map(CTensor.of, (gate_up, down, output)))
        args = ctypes.byref(CArgs(ctypes.sizeof(CArgs), tensors, workspace.data_ptr(), workspace.nbytes))

        def run() -> None:
            stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0))
            self.check(self.library.moejit_plan_run(self.plan, args, stream))

        return run

    def workspace(self, tokens: int) -> Tensor:
        size = ctypes.c_size_t()
        self.check(self.library.moejit_plan_workspace_bytes(self.plan, tokens, ctypes.byref(size)))
        return torch.empty(size.value, dtype=torch.uint8, device="cuda")


def time_layer(gate_up: Tensor, down: Tensor) -> None:
    layer: Callable[..., Tensor] = moejit.MoeLayer(gate_up, down, top_k=TOP_K)
    plan = CPlan()
    print(f"{'tokens':>6} {'host: MoeLayer':>15} {'fused_experts':>14} {'C ABI':>8} {'GPU: MoeLayer':>14} {'C ABI':>8}")
    for tokens in (1, 16, 256, 4096):
        x, output, workspace = floats(tokens, HIDDEN), floats(tokens, HIDDEN), plan.workspace(tokens)
        routings = floats(CALLS_IN_A_GRAPH, tokens, EXPERTS, dtype=torch.float32).unbind()
        ours = [partial(layer, x, logits) for logits in routings]
        direct = [plan.bind(x, logits, gate_up, down, output, workspace) for logits in routings]
        direct[0]()
        assert torch.equal(layer(x, routings[0]), output)
        function = partial(moejit.fused_experts, x, gate_up, down, *routings[0].softmax(-1).topk(TOP_K))
        hosts = [host_us(call, rounds=21 if tokens <= 16 else 9) for call in (ours[0], function, direct[0])]
        print("{:6} {:15.1f} {:14.1f} {:8.1f} {:14.1f} {:8.1f}".format(tokens, *hosts, *gpu_us(ours, direct)))


def drop_in_calls(
    tokens: int, gate_up: Tensor, down: Tensor, quantised: dict[str, Tensor]
) -> Iterator[tuple[str, Call]]:
    """Each is run before the next is made, since later ones read what earlier ones write. GEMMs are the first of two."""
    slots, width = tokens * TOP_K, 2 * WIDTH
    x, output, logits = floats(tokens, HIDDEN), floats(tokens, HIDDEN), floats(tokens, EXPERTS, dtype=torch.float32)
    weights, ids, numbers = logits[:, :TOP_K].clone(), integers(tokens, TOP_K), integers(tokens, TOP_K)
    rows, both, bias = floats(tokens, TOP_K, HIDDEN), floats(slots, width), torch.zeros_like(logits[0])
    capacity = slots + EXPERTS * (BLOCK - 1)
    blocks = (integers(capacity), integers(-(-capacity // BLOCK)), integers(1))
    src_dst, dst_src, sizes, absent = integers(slots), integers(slots), integers(EXPERTS), integers(EXPERTS, 0)
    wna16 = (quantised["int4"].view(EXPERTS, width, -1), quantised["int4 scales"].view(EXPERTS, width, -1), None, None)
    marlin = quantised["int4"].view(torch.int32).view(EXPERTS, HIDDEN // 16, -1)
    scales, shape = quantised["int4 scales"].view(EXPERTS, -1, width), (UINT4B8, tokens, width, HIDDEN)
    int8 = (quantised["gate_up"], quantised["down"], ids, weights, None, quantised["first"], quantised["second"])
    old_marlin = (x, marlin, blocks[0], weights, ids, scales, *[absent] * 4, *shape, True, EXPERTS, TOP_K, BLOCK)
    new_marlin = (x, both, marlin, None, scales, *[None] * 5, absent, *blocks, weights, BLOCK, TOP_K, False, *shape)
    table: list[tuple[Any, ...]] = [
        ("topk_sigmoid", weights, ids, numbers, logits, True, bias),
        ("grouped_topk", logits, 8, 4, TOP_K, True, 2.5, bias, 1),
        ("enginex_topk_softmax", weights, ids, numbers, logits),
        ("topk_softmax", weights, ids, numbers, logits),
        ("enginex_align_block_size", ids, EXPERTS, BLOCK, *blocks),
        ("sgl_moe_align_block_size", ids, EXPERTS, BLOCK, *blocks),
        ("moe_align_block_size", ids, EXPERTS, BLOCK, *blocks),
        ("moe_sum", rows, output),
        ("moe_wna16_gemm", x, both, *wna16, *blocks, TOP_K, BLOCK, 128, 128, 4),
        ("marlin_gemm_moe", *old_marlin, True, False),
        ("moe_wna16_marlin_gemm", *new_marlin, True, False, True, False),
        ("moe_compute_token_index", ids, src_dst, dst_src, sizes, None, None, None, 0, EXPERTS, EXPERTS),
        ("moe_expand_input", rows.flatten(0, 1), x, dst_src, src_dst, slots, TOP_K),
        ("moe_w16a16_group_gemm", both, rows.flatten(0, 1), gate_up, sizes),
        ("moe_output_reduce_sum", output, rows, weights),
        ("enginex_fused_experts", x, gate_up.mT, down.mT, weights, ids, False, False, None, None, None, None),
        ("fused_moe", x, gate_up, down, ids, weights, None, None, None, None, 32, False, 0),
        ("fused_moe int8", x, *int8, None, 32, False, 2),
    ]
    for name, *arguments in table:
        yield name, partial(getattr(ops, name.split()[0]), *arguments)


def time_drop_ins(gate_up: Tensor, down: Tensor) -> None:
    quantised = {
        "int4": integers(gate_up.numel() // 2, dtype=torch.uint8),
        "int4 scales": floats(gate_up.numel() // GROUP, scale=0.01),
        "gate_up": integers(*gate_up.shape, dtype=torch.int8),
        "down": integers(*down.shape, dtype=torch.int8),
        "first": torch.full(gate_up.shape[:2], 3e-4, device="cuda"),
        "second": torch.full(down.shape[:2], 3e-4, device="cuda"),
    }
    print(f"{'op':26} {'host, 1 token':>14} {'GPU, 1 token':>13} {'GPU, 4096':>10}")
    small, large = (
        [drop_in_calls(tokens, gate_up, down, quantised) for _ in range(CALLS_IN_A_GRAPH)] for tokens in (1, 4096)
    )
    for few, many in zip(zip(*small), zip(*large)):
        rivals = [[call for _, call in calls] for calls in (few, many)]
        times = gpu_us(*rivals, rounds=3)
        print("{:26} {:14.1f} {:13.1f} {:10.1f}".format(few[0][0], host_us(rivals[0][0], rounds=7), *times))


def main() -> None:
    parts = {"layer": time_layer, "drop-ins": time_drop_ins}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    gate_up = floats(EXPERTS, 2 * WIDTH, HIDDEN, scale=HIDDEN**-0.5)
    down = floats(EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5)
    with torch.no_grad():
        for name, part in parts.items():
            if only in (None, name):
                part(gate_up, down)


if __name__ == "__main__":
    main()
