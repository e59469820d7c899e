"""`tilewright bench --device vulkan`. Our kernels are timed by the device's timestamps."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import tilewright as tw
from tilewright import _native
from tilewright.bench.attention import Shape, is_right, random_inputs
from tilewright.bench.case import OURS, Array, is_close, random
from tilewright.bench.ggml_vulkan import GgmlVulkan
from tilewright.bench.measure import Result, summarise

Call = Callable[[], object]


@dataclass(frozen=True)
class VulkanWorkload:
    ours: Callable[[], tw.DeviceTensor]
    ggml: Callable[[GgmlVulkan], tuple[Call, Callable[[], Array]]]
    """It gives a call that waits for the op, and one that reads the result."""
    is_right: Callable[[Array], bool]
    bytes: int


@dataclass(frozen=True)
class VulkanCase:
    family: str
    name: str
    dtype: str
    prepare: Callable[[str], VulkanWorkload]
    against_general_path: bool = False


def _copy(shape: tuple[int, int], dtype: str, transposes: bool, device: str) -> VulkanWorkload:
    host = random(np.random.default_rng(0), shape, dtype)
    expected = (host.T if transposes else host).astype(np.float16)
    source, out = tw.to(host, device), tw.empty(expected.shape, "float16", device)
    return VulkanWorkload(
        partial(tw.copy, source.permute(1, 0) if transposes else source, out),
        lambda ggml: ggml.copy(host, transposes, expected),
        is_close(expected),
        host.nbytes + expected.nbytes,
    )


def _attention(shape: Shape, device: str) -> VulkanWorkload:
    inputs = random_inputs(shape, "float16")
    return VulkanWorkload(
        partial(tw.attention, *(tw.to(x, device) for x in (inputs.q, inputs.k, inputs.v))),
        lambda ggml: ggml.attention(inputs.q, inputs.k, inputs.v),
        partial(is_right, inputs),
        2 * (inputs.q.nbytes + inputs.k.nbytes),
    )


def cases() -> Iterator[VulkanCase]:
    for shape in ((3072, 512), (3072, 4096)):
        prepare = partial(_copy, shape, "float32", False)
        name = f"from fp32 {list(shape)}"
        yield VulkanCase("copy", f"{name}, beside our general path", "float16", prepare, True)
        yield VulkanCase("copy", name, "float16", prepare)
    yield VulkanCase(
        "copy", "transpose [4096, 4096]", "float16", partial(_copy, (4096, 4096), "float16", True)
    )
    for heads in (
        Shape(1, 32, 32, keys=1023),
        Shape(1, 32, 8, keys=8192),
        Shape(rows=512, keys=512),
    ):
        family = "decode" if heads.rows == 1 else "prefill"
        yield VulkanCase(family, str(heads), "float16", partial(_attention, heads))


def _device_seconds(call: Call, device: str) -> float:
    before = _native.busy_seconds(device)
    call()
    return _native.busy_seconds(device) - before


def _wall_seconds(call: Call) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def measure(case: VulkanCase, rounds: int, device: str) -> Result:
    workload = case.prepare(device)
    if not workload.is_right(tw.to(workload.ours(), "cpu")):
        raise RuntimeError(f"tilewright's result is wrong for {case.name}")
    timers = {OURS: partial(_device_seconds, workload.ours, device)}
    wrong = []
    if case.against_general_path:

        def general() -> None:
            with tw.force_kernel("copy.strided.vulkan"):
                workload.ours()

        timers["ours, general"] = partial(_device_seconds, general, device)
    elif folder := os.environ.get("TILEWRIGHT_GGML_VULKAN"):
        call, read = workload.ggml(GgmlVulkan.load(folder, int(device.partition(":")[2] or 0)))
        call()
        if workload.is_right(read()):
            timers["ggml"] = partial(_wall_seconds, call)
        else:
            wrong.append("ggml")

    source, target = (tw.empty(64 << 20, "uint8", device) for _ in range(2))
    timers["ceiling"] = partial(_device_seconds, partial(tw.copy, source, target), device)
    for timer in timers.values():
        timer()  # Compiles the shaders.
    turns = [
        {name: median(timer() for _ in range(3)) for name, timer in timers.items()}
        for _ in range(rounds)
    ]
    times = {name: [turn[name] for turn in turns] for name in timers}
    if not all(times[OURS]):
        raise NotImplementedError(f"{device} has no timestamps")
    ceilings = [2 * source.shape[0] / seconds for seconds in times.pop("ceiling")]
    return summarise(case, times, "copy", ceilings, workload.bytes, False, wrong)
