"""What runs inside a contender's process: capturing, checking and timing its graphs."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from . import data
from .suite import Layer, Row

# One way to run a layer: from what the contender's `load` made, the input and the logits, to the output.
Variant = Callable[[Any, Tensor, Tensor], Tensor]

ERROR_BOUND = 0.02
FP8_ERROR_BOUND = 0.08
SHORT_GRAPH_US = 2000
HEAD_START_CYCLES = 300_000
# At its power limit an H100 takes 0.3 s to settle on a clock, and then drops it by up to a quarter once a second.
SETTLING_US = 300_000
POWER_CYCLE_US = 1_000_000


class Reference:
    """The fp32 arithmetic has a process too, so that no contender's fault can reach it."""

    def __init__(self) -> None:
        self.layer: Layer | None = None

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"

    def expect(self, row: Row) -> tuple[numpy.ndarray, float]:
        if row.layer != self.layer:
            self.weights, self.layer = data.make_weights(row.layer), row.layer
        calls, distinct = data.make_calls(row)
        return data.reference(row.layer, self.weights, calls).cpu().numpy(), distinct


class Graph:
    def __init__(self, variant: Variant, copies: list[Any], calls: list[data.Call], pool: tuple[int, int]) -> None:
        self.variant = variant  # It may own scratch memory, of which the graph holds only the address
        self.graph = torch.cuda.CUDAGraph()
        self.last_us = 0.0
        # torch.cuda.graph() would wait for the GPU and empty the allocator's cache for every variant.
        self.graph.capture_begin(pool)
        try:
            self.outputs = [variant(copies[index % len(copies)], *call) for index, call in enumerate(calls)]
        finally:
            self.graph.capture_end()

    def time(self, warm_ups: int, replays: int = 1) -> float:
        """Microseconds for a call. Work is queued first, so that the host's launch is not in the time."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HEAD_START_CYCLES)
        for _ in range(warm_ups):
            self.graph.replay()
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        self.last_us = start.elapsed_time(end) * 1000 / replays
        return self.last_us / len(self.outputs)

    def error(self, expected: Tensor) -> float:
        """The largest relative L2 error of a checked token; infinite if any token's output is not finite."""
        errors = (data.checked_tokens(self.outputs) - expected).norm(dim=1) / expected.norm(dim=1)
        finite = torch.stack([output.sum(dtype=torch.float32) for output in self.outputs]).sum().isfinite()
        return torch.where(finite, errors.max(), torch.inf).item()


class Contender:
    def __init__(self, name: str) -> None:
        self.name = name
        self.adapter = importlib.import_module(f"{__package__}.contenders.{name}")
        installed = importlib.metadata.distributions(name=self.adapter.PACKAGE)
        self.version = next((each.version for each in installed), "")  # Empty for a package that is only on the path
        self.layer: Layer | None = None
        self.copies: list[Any] = []
        self.graphs: dict[str, Graph] = {}
        self.calls: list[data.Call] = []
        self.failures: list[str] = []
        torch.set_grad_enabled(False)
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured

    def describe(self) -> str:
        return f"{self.adapter.PACKAGE} {self.version}".strip()

    def prepare(self, row: Row, compile_only: bool) -> bool:
        """Captures a graph of each variant, or only calls each once. False where the contender has none."""
        self.graphs, self.calls, self.failures = {}, [], []
        if row.layer != self.layer:
            self.layer, self.copies = None, []
        torch.cuda.empty_cache()
        variants = self.adapter.variants(row) if row.layer.weights in self.adapter.FORMATS else {}
        if not variants:
            return False
        if row.layer != self.layer:
            count = 1 if compile_only else row.layer.cold_copies
            self.copies = [self.adapter.load(row.layer, data.make_weights(row.layer)) for _ in range(count)]
            self.layer = row.layer
        self.calls, _ = data.make_calls(row)
        working = {}
        for config, variant in variants.items():
            with self._rejecting(row, config):
                variant(self.copies[0], *self.calls[0])  # Compiles and loads
                working[config] = variant
        torch.cuda.empty_cache()  # Graphs cannot reuse that memory, and the other contenders need it
        pool = torch.cuda.graph_pool_handle()
        for config in [] if compile_only else working:
            with self._rejecting(row, config):
                self.graphs[config] = Graph(working[config], self.copies, self.calls, pool)
        torch.cuda.synchronize()
        return True

    def choose(self, row: Row, expected: numpy.ndarray) -> dict[str, str]:
        """Times and checks each variant, and keeps the fastest right one. Returns columns of the result."""
        bound = FP8_ERROR_BOUND if row.layer.weights == "fp8_block" else ERROR_BOUND
        wanted = torch.from_numpy(expected).cuda()
        right = []
        # The clock depends on what ran before, so each variant has a trial early and one late.
        warm_ups = int(row.tokens <= 16)
        earlier = {config: graph.time(warm_ups) for config, graph in reversed(self.graphs.items())}
        for config, graph in self.graphs.items():
            time_us = min(earlier[config], graph.time(warm_ups))
            if (error := graph.error(wanted)) <= bound:
                right.append((time_us, config, error))
            else:
                self._reject(row, config, f"wrong: the error is {error:.3g}, over {bound}")
        if not right:
            return {"status": self.failures[0]}
        _, self.chosen, error = min(right)
        trials = "; ".join(f"{config}: {time_us:.1f}" for time_us, config, _ in sorted(right))
        return {"config": self.chosen, "error": f"{error:.4f}", "trials": trials, "status": "ok"}

    def time(self, row: Row) -> float:
        graph = self.graphs[self.chosen]
        if row.is_sustained:
            graph.time(0, round(SETTLING_US / graph.last_us) or 1)
            return graph.time(0, round(POWER_CYCLE_US / graph.last_us) or 1)
        # A short graph would feel the instruction caches that the other contenders' turns emptied.
        return graph.time(warm_ups=int(graph.last_us < SHORT_GRAPH_US))

    @contextmanager
    def _rejecting(self, row: Row, config: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a tile may not fit this GPU, and the others still count
            self._reject(row, config, f"failed: {type(error).__name__}: {error}")

    def _reject(self, row: Row, config: str, reason: str) -> None:
        self.failures.append(reason)
        print(f"{self.name}, {row.layer}, {row.tokens} tokens, {config}: {reason}", file=sys.stderr)
