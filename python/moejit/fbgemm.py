"""A drop-in for `torch.ops.fbgemm.fused_moe`. docs/drop-ins.md has its arguments."""

from moejit._library import ops

fused_moe = ops.fused_moe
