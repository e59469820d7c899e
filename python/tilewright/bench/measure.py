"""Times the contenders of a case in turns, with the hardware's ceiling as one of them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median
from typing import Any

from tilewright import _native
from tilewright.bench.case import (
    OURS,
    SMALLEST_POOLED_RESULT,
    Array,
    Case,
    Ceiling,
    Contender,
    Workload,
    as_array,
    cache_bytes,
    empty,
    is_installed,
)
from tilewright.bench.threads import wait_for_pools_to_sleep

_TURN_SECONDS = 0.03
# A peer this many times slower than the fastest stops after the first round, or after a later one.
_HOPELESS_AT_FIRST, _HOPELESS = 3, 1.5
_SLOW_PATH = 20
_OURS_IN_FLOAT32 = "ours, float32"
_ARITHMETIC_UNITS = {"FMA": "float32", "bf16 FMA": "bfloat16", "int8": "int8"}


@dataclass(frozen=True)
class Result:
    family: str
    case: str
    dtype: str
    seconds: dict[str, float]
    """The median time of one call, for each contender."""
    fastest_peer: str | None
    speedup: float | None
    """The median over the rounds of that peer's time over ours; then the least and the most."""
    speedup_low: float | None
    speedup_high: float | None
    rate: float
    unit: str
    ceiling: Ceiling
    ceiling_rate: float
    share_of_ceiling: float
    fits_in_cache: bool
    wrong_peers: list[str]
    group: str = ""
    times_our_float32: float | None = None
    apart: str | None = None
    """Why the case says little about kernels and is left out of the mean, if it is."""
    note: str = ""


@cache
def _probe_memory() -> tuple[Array, Array]:
    source, destination = empty((2, min(8 * cache_bytes(), 1 << 30)), "uint8")
    source[:] = destination[:] = 1
    return source, destination


def _probe(ceiling: Ceiling) -> tuple[Callable[[], object], float]:
    """A call that loads the hardware, and the operations or bytes in it."""
    if ceiling in _ARITHMETIC_UNITS:
        probe = partial(_native.probe_multiply_add, 1_000_000, _ARITHMETIC_UNITS[ceiling])
        return probe, probe()
    source, destination = _probe_memory()
    if ceiling == "read":
        return lambda: _native.probe_memory(source, None), source.nbytes
    return lambda: _native.probe_memory(source, destination), 2 * source.nbytes


def take_turn(call: Callable[[], object], seconds: float = _TURN_SECONDS) -> float:
    """The median time of one call. A short call first runs untimed, to warm everything up."""
    wait_for_pools_to_sleep()
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > _TURN_SECONDS:
        return first
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def _passes(workload: Workload, contender: Contender) -> bool:
    with contender.around():
        result = as_array(contender.read(contender.call()))
    is_right = workload.is_right(result)
    # Contenders may share an output, and the next must not pass on this one's work.
    if result.flags.writeable:
        result[...] = 0
    return is_right


def checked_contenders(
    workload: Workload, briefly: bool = False
) -> tuple[dict[str, Contender], list[str]]:
    """Those that can run the case and are right, and the names of the wrong ones."""
    # Ours goes first: what it refuses with an error, ggml may refuse by ending the process.
    if not _passes(workload, workload.ours):
        return {}, [OURS]
    factories = dict(workload.peers)
    if workload.ours_in_float32:
        factories[_OURS_IN_FLOAT32] = workload.ours_in_float32
    right, wrong = {OURS: workload.ours}, []
    for name, make in factories.items():
        is_wanted = is_installed(name) and not (briefly and name == "torch.compile")
        if contender := is_wanted and make():
            if _passes(workload, contender):
                right[name] = contender
            else:
                wrong.append(name)
    return right, wrong


def measure(case: Case, rounds: int, briefly: bool = False) -> Result:
    """`briefly` takes short turns, and leaves out torch.compile, which builds for seconds."""
    workload = case.prepare()
    turn = _TURN_SECONDS / (4 if briefly else 1)
    contenders, wrong = checked_contenders(workload, briefly)
    if OURS in wrong or _OURS_IN_FLOAT32 in wrong:
        raise RuntimeError(f"tilewright's result is wrong for {case}")

    peers = [name for name in contenders if name not in (OURS, _OURS_IN_FLOAT32)]
    probe, probe_work = _probe(workload.ceiling)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    ceilings: list[float] = []
    for number in range(rounds):
        ceilings.append(
            ceilings[0] if briefly and ceilings else probe_work / take_turn(probe, turn)
        )
        for name, contender in contenders.items():
            with contender.around():
                times[name].append(take_turn(contender.call, turn) / workload.repeats)
        best = min((min(times[peer]) for peer in peers), default=0)
        limit = best * (_HOPELESS if number else _HOPELESS_AT_FIRST)
        contenders = {
            n: c for n, c in contenders.items() if n not in peers or min(times[n]) < limit
        }

    is_compute = workload.ceiling in _ARITHMETIC_UNITS
    work = workload.flops if is_compute else workload.bytes
    fits = not is_compute and workload.bytes * workload.repeats <= cache_bytes()
    in_float32 = _ratios(times.pop(_OURS_IN_FLOAT32, []), times[OURS])
    result = summarise(case, times, workload.ceiling, ceilings, work, fits, wrong)
    return replace(
        result,
        group=case.group,
        note=workload.note,
        times_our_float32=median(in_float32) if in_float32 else None,
        apart="result pool" if workload.fresh_bytes >= SMALLEST_POOLED_RESULT else result.apart,
    )


def _ratios(theirs: list[float], ours: list[float]) -> list[float]:
    return [a / b for a, b in zip(theirs, ours, strict=False)]


def summarise(
    case: Any,
    times: dict[str, list[float]],
    ceiling: Ceiling,
    ceilings: list[float],
    work: float,
    fits_in_cache: bool,
    wrong_peers: Sequence[str] = (),
) -> Result:
    """`times` and `ceilings` have an entry for each round."""
    seconds = {name: median(turns) for name, turns in times.items()}
    fastest = min(set(times) - {OURS}, key=seconds.__getitem__, default=None)
    ratios = _ratios(times[fastest], times[OURS]) if fastest else []
    return Result(
        family=case.family,
        case=case.name,
        dtype=case.dtype,
        seconds=seconds,
        fastest_peer=fastest,
        speedup=median(ratios) if ratios else None,
        speedup_low=min(ratios, default=None),
        speedup_high=max(ratios, default=None),
        rate=work / seconds[OURS] / 1e9,
        unit={"read": "GB/s", "copy": "GB/s", "int8": "Gop/s"}.get(ceiling, "GFLOP/s"),
        ceiling=ceiling,
        ceiling_rate=median(ceilings) / 1e9,
        share_of_ceiling=median(work / t / c for t, c in zip(times[OURS], ceilings, strict=True)),
        fits_in_cache=fits_in_cache,
        wrong_peers=list(wrong_peers),
        apart="slow peer" if ratios and median(ratios) >= _SLOW_PATH else None,
    )
