"""One table of calls, each with what its contract says that it writes and returns. test_ops.py puts them to use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from contracts import SIXTEEN_BIT

# Small, and shared between cases so that few kernels are compiled
TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 7, 8, 2, 256, 128
SLOTS = TOKENS * TOP_K


@dataclass
class Written:
    """An argument that must hold `expected` after the call."""

    expected: torch.Tensor
    dtype: torch.dtype | None = None

    def blank(self, device):
        return torch.full(self.expected.shape, 77, device=device).to(self.dtype or self.expected.dtype)


@dataclass
class Case:
    op: Callable
    arguments: tuple
    returns: tuple[Written, ...] = ()
    tolerance: float = SIXTEEN_BIT

    def arguments_on(self, device):
        def convert(value):
            if isinstance(value, list):
                return [convert(item) for item in value]
            if isinstance(value, Written):
                return value.blank(device)
            return value.to(device) if isinstance(value, torch.Tensor) else value

        return tuple(convert(value) for value in self.arguments)


BUILDERS = {}


def case(**variants):
    """Registers a builder, once or once for each named dictionary of keywords."""

    def register(builder):
        for name, keywords in (variants or {"": {}}).items():
            BUILDERS[f"{builder.__name__}-{name}".rstrip("-")] = partial(builder, **keywords)
        return builder

    return register


def build(name):
    torch.manual_seed(0)
    return BUILDERS[name]()
