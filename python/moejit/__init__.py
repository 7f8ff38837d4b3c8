"""A Mixture-of-Experts layer that is compiled, tuned and cached for one model and one GPU.

Importing this package registers `torch.ops.moejit`. It does not start CUDA.
"""

from moejit import _tracing, enginex, fbgemm, ixformer, vllm_ops  # noqa: F401
from moejit._arguments import LayerArguments
from moejit._importer import Importer, Projection
from moejit._layer import MoeLayer, fused_experts
from moejit._library import configure

__all__ = [
    "Importer",
    "LayerArguments",
    "MoeLayer",
    "Projection",
    "configure",
    "enginex",
    "fbgemm",
    "fused_experts",
    "ixformer",
    "vllm_ops",
]
