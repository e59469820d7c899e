"""The contenders' pools of threads, which spin for a while after each call."""

import threading
import time
import warnings
from pathlib import Path

import tilewright as tw
from tilewright.bench.case import is_installed

_LONGEST_WAIT_SECONDS = 2


def use_threads(count: int, on_cpu: bool) -> None:
    """ggml and ONNX Runtime get Tilewright's count as each case is made."""
    tw.set_num_threads(count)
    if is_installed("PyTorch"):
        import torch

        torch.set_num_threads(count)
    if on_cpu:
        from threadpoolctl import threadpool_limits

        threadpool_limits(count, user_api="blas")


def _is_running(thread: Path) -> bool:
    try:
        return (thread / "stat").read_text().rpartition(") ")[2].startswith("R")
    except OSError:  # It has ended.
        return False


def wait_for_pools_to_sleep() -> None:
    """A pool that still spun would take cores from the next contender."""
    this = str(threading.get_native_id())
    others = [thread for thread in Path("/proc/self/task").glob("*") if thread.name != this]
    deadline = time.perf_counter() + _LONGEST_WAIT_SECONDS
    while any(map(_is_running, others)):
        if time.perf_counter() > deadline:
            warnings.warn("a thread never sleeps, and slows the contenders", stacklevel=1)
            return
        time.sleep(0.001)
