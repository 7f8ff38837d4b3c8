"""Loads the ops, which are written and registered in C++."""

import operator
import os
import sys

import _moejit
import torch

_moejit.preload_nvrtc()
torch.ops.load_library(str(_moejit.ROOT / "lib" / "libmoejit_torch.so"))
ops = torch.ops.moejit
implementations = torch.library.Library("moejit", "IMPL")


def configure(
    *,
    max_tokens: int | None = None,
    tune: bool | None = None,
    tune_seconds: float | None = None,
    no_compile: bool | None = None,
    portable: bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_path: str | None = None,
    cache_limit: int | None = None,
) -> None:
    """Sets options of docs/api.md for the plans that are made from now on. None leaves an option as it is.

    `max_tokens` is only what a first plan prepares for: a larger call makes a further plan.
    """
    folder = None if cache_dir is None else os.fspath(cache_dir)
    # An op's integers are signed.
    limit = None if cache_limit is None else min(operator.index(cache_limit), sys.maxsize)
    ops.configure(max_tokens, tune, tune_seconds, no_compile, portable, folder, cache_path, limit)
