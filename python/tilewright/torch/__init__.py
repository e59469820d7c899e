"""Tilewright under PyTorch. `enable()` makes an unmodified model use its kernels.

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
