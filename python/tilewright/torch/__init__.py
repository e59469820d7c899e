"""Tilewright under PyTorch.

`optimize(model)` changes a model for speed, and `enable()` makes an unmodified one use our kernels.

Importing this module also registers the direct API as `torch.ops.tilewright.*`.
"""

from tilewright.torch import _recorder as _recorder
from tilewright.torch._drop_in import disable, enable, enabled
from tilewright.torch._optimize.install import optimize
from tilewright.torch._optimize.report import report
from tilewright.torch._ring import ring_attention, ring_gather, ring_shard

__all__ = [
    "disable",
    "enable",
    "enabled",
    "optimize",
    "report",
    "ring_attention",
    "ring_gather",
    "ring_shard",
]
