"""`tilewright bench --device cuda`: the same kinds of case, beside PyTorch on the same card.

Each contender is captured in a CUDA graph, so that the time is the kernels' and not Python's.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tilewright.bench.attention import Shape
from tilewright.bench.case import OURS
from tilewright.bench.elementwise import GATES, SUMS
from tilewright.bench.measure import Result, summarise

Call = Callable[[], Any]

_CALLS_IN_A_GRAPH = 10
_CACHE_BYTES = 50 << 20


@dataclass(frozen=True)
class CudaWorkload:
    ours: Call
    peers: dict[str, Call]
    bytes: int = 0
    flops: float = 0


@dataclass(frozen=True)
class CudaCase:
    family: str
    name: str
    dtype: str
    prepare: Callable[[Callable[..., torch.Tensor]], CudaWorkload]
    """It is given a function that makes random tensors of a shape."""


def _attention(shape: Shape, random: Any) -> CudaWorkload:
    q = random(shape.batch, shape.heads, shape.rows, shape.d)
    k, v = (random(shape.batch, shape.kv_heads, shape.keys, shape.d) for _ in "kv")

    def pytorch(backend: Any) -> Any:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=shape.causal, enable_gqa=True)

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    return CudaWorkload(
        partial(tw.attention, q, k, v, causal=shape.causal),
        {f"PyTorch {name}": partial(pytorch, backend) for name, backend in backends.items()},
        bytes=2 * (q.nbytes + k.nbytes),
        flops=shape.flops if shape.rows > 1 else 0,
    )


def _elementwise(ours: Any, theirs: Any, shapes: Any, random: Any) -> CudaWorkload:
    inputs = [random(*shape) for shape in shapes]
    moved = sum(x.nbytes for x in (*inputs, theirs(*inputs)))
    return CudaWorkload(partial(ours, *inputs), {"PyTorch": partial(theirs, *inputs)}, moved)


def _indexing(op: str, n: int, dim: int, random: Any) -> CudaWorkload:
    if op == "gather":
        x = random(512, 32, n // 256)
        index = torch.randint(x.shape[dim], [size // 2 for size in x.shape], device=x.device)
        arguments, moved = [x, dim, index], index.nbytes + 2 * index.numel() * x.itemsize
    else:
        x, src = random(1024, n), random(64, n // 16)
        arguments, moved = [x, dim, src.float().argsort(dim), src], 2 * x.nbytes
    calls = [partial(getattr(module, op), *arguments) for module in (tw, torch)]
    return CudaWorkload(calls[0], {"PyTorch": calls[1]}, moved)


def _scatter_sum(destinations: int, ordered: bool, random: Any) -> CudaWorkload:
    x, src = random(destinations, 64), random(1 << 16, 64)
    index = torch.randint(len(x), src.shape, device=x.device)
    return CudaWorkload(
        partial(tw.scatter, x, 0, index, src, "sum", ordered=ordered),
        {"PyTorch": partial(torch.scatter_add, x, 0, index, src)},
        2 * x.nbytes + index.nbytes + src.nbytes,
    )


def cases() -> Iterator[CudaCase]:
    shapes = [Shape(rows=1 << power, keys=1 << power) for power in range(10, 16)]
    shapes += [Shape(1, 32, 8, 2048, 2048, causal=True), Shape(1, 32, 32, keys=1023)]
    for shape in (*shapes, Shape(1, 32, 8, keys=8192), Shape(16, 32, 8, keys=8192)):
        family = "prefill" if shape.rows > 1 else "decode"
        yield CudaCase(family, str(shape), "float16", partial(_attention, shape))

    gate = tw.fuse(lambda x, g, b: x * tw.sigmoid(g) + b)
    functions: list[tuple[str, Any, Any, Any]] = [
        ("broadcast", tw.add, lambda *terms: reduce(torch.add, terms), SUMS),
        ("fuse", gate, lambda x, g, b: x * g.sigmoid() + b, GATES),
        ("copy", lambda x: tw.cast(x, "bf16"), lambda x: x.bfloat16(), [[(16384, 16384)]]),
        ("copy", lambda x: tw.copy(x.T), lambda x: x.T.contiguous(), [[(8192, 4096)]]),
    ]
    for family, ours, theirs, all_shapes in functions:
        for some in all_shapes:
            for dtype in ("float16", "float32"):
                name = str(list(torch.broadcast_shapes(*some)))
                yield CudaCase(family, name, dtype, partial(_elementwise, ours, theirs, some))
    for n in (1024, 26624, 77824):
        for op, dim in (("gather", 0), ("gather", 2), ("scatter", 0), ("scatter", 1)):
            yield CudaCase(
                "index", f"{op} n={n} dim {dim}", "float32", partial(_indexing, op, n, dim)
            )
    for rows in (256, 1 << 16):
        for order, ordered in (("ordered", True), ("unordered", False)):
            name = f"{order} scatter-sum into {rows} rows"
            yield CudaCase("index", name, "float32", partial(_scatter_sum, rows, ordered))


def _timer(call: Call) -> Callable[[], float]:
    """Captures the call, and returns a function that gives the seconds of one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _CALLS_IN_A_GRAPH

    return lambda: median(replay() for _ in range(5))


def working_contenders(workload: CudaWorkload) -> dict[str, Call]:
    """Ours, and the peers that can run the case. All must agree."""
    contenders = {OURS: workload.ours}
    result = workload.ours()
    for name, call in workload.peers.items():
        try:
            expected = call()
        except RuntimeError:
            continue
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
        contenders[name] = call
    return contenders


def _times_of_peers(names: Iterable[str], seconds: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {seconds[name] * 1e6:.1f} µs" if name in seconds else f"{name} refuses it"
        for name in names
    )


def measure(case: CudaCase, rounds: int, device: str) -> Result:
    with torch.cuda.device(torch.device(device)):
        random = partial(torch.randn, dtype=getattr(torch, case.dtype), device=device)
        workload = case.prepare(random)
        timers = {name: _timer(call) for name, call in working_contenders(workload).items()}
        # The ceilings are what cuBLAS and a plain copy reach.
        side = 8192 if workload.flops else 16384
        x, y = random(side, side), random(side, side)
        probe = partial(torch.mm, x, y) if workload.flops else partial(y.copy_, x)
        probe()
        time_probe = _timer(probe)
        probe_work = 2 * side**3 if workload.flops else 2 * x.nbytes
        ceilings = [probe_work / time_probe() for _ in range(rounds)]
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    result = summarise(
        case,
        {name: [turn[name] for turn in turns] for name in timers},
        "FMA" if workload.flops else "copy",
        ceilings,
        workload.flops or workload.bytes,
        fits_in_cache=not workload.flops and workload.bytes <= _CACHE_BYTES,
    )
    # The table has a column only for the fastest peer.
    return replace(result, note=_times_of_peers(workload.peers, result.seconds), apart=None)
