"""A Mixture-of-Experts layer that is compiled, tuned and cached for one model and one GPU.

Importing this package registers `torch.ops.moejit`. It does not start CUDA.
"""

from moejit._arguments import LayerArguments
from moejit._layer import MoeLayer, fused_experts
from moejit._library import configure

__all__ = ["LayerArguments", "MoeLayer", "configure", "fused_experts"]
