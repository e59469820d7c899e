"""Times the contenders of a case in turns, with the hardware's ceiling as one of them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from tilewright import _native
from tilewright.bench.case import (
    OURS,
    Array,
    Case,
    Ceiling,
    Contender,
    Workload,
    as_array,
    empty,
    is_installed,
)

_TURN_SECONDS = 0.03
_HOPELESS = 3  # A peer this many times slower than the fastest runs only one round.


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


@cache
def cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip("K\n")) * 1024 for size in sizes), default=32 << 20)


@cache
def _probe_memory() -> tuple[Array, Array]:
    source, destination = empty((2, min(8 * cache_bytes(), 1 << 30)), "uint8")
    source[:] = destination[:] = 1
    return source, destination


def _probe(ceiling: Ceiling) -> tuple[Callable[[], object], float]:
    """A call that loads the hardware, and the operations or bytes in it."""
    if ceiling in ("FMA", "bf16 FMA"):
        rounds, is_bf16 = 1_000_000, ceiling != "FMA"
        work = _native.probe_multiply_add(rounds, is_bf16)
        return lambda: _native.probe_multiply_add(rounds, is_bf16), work
    source, destination = _probe_memory()
    if ceiling == "read":
        return lambda: _native.probe_memory(source, None), source.nbytes
    return lambda: _native.probe_memory(source, destination), 2 * source.nbytes


def _wait_for_pools_to_sleep() -> None:
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start < 0.001:
            return


def take_turn(call: Callable[[], object], seconds: float = _TURN_SECONDS) -> float:
    """The median time of one call. A short call first runs untimed, to warm everything up."""
    _wait_for_pools_to_sleep()
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > 10 * seconds:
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


def measure(case: Case, rounds: int, briefly: bool = False) -> Result:
    """`briefly` takes short turns, and leaves out torch.compile, which builds for seconds."""
    workload = case.prepare()
    turn = _TURN_SECONDS / (4 if briefly else 1)
    wanted = [peer for peer in workload.peers if not (briefly and peer == "torch.compile")]
    made = {peer: workload.peers[peer]() for peer in wanted if is_installed(peer)}
    contenders = {OURS: workload.ours} | {peer: made for peer, made in made.items() if made}
    wrong = [name for name, contender in contenders.items() if not _passes(workload, contender)]
    if OURS in wrong:
        raise RuntimeError(f"tilewright's result is wrong for {case}")

    calls = {name: contender.call for name, contender in contenders.items() if name not in wrong}
    peers = [name for name in calls if name != OURS]
    probe, probe_work = _probe(workload.ceiling)
    times: dict[str, list[float]] = {name: [] for name in calls}
    ceilings: list[float] = []
    for _ in range(rounds):
        ceilings.append(
            ceilings[0] if briefly and ceilings else probe_work / take_turn(probe, turn)
        )
        for name, call in calls.items():
            with contenders[name].around():
                times[name].append(take_turn(call, turn))
        best = min((min(times[peer]) for peer in peers), default=0)
        calls = {n: c for n, c in calls.items() if n == OURS or min(times[n]) < _HOPELESS * best}

    is_compute = workload.ceiling in ("FMA", "bf16 FMA")
    work = workload.flops if is_compute else workload.bytes
    fits = not is_compute and workload.bytes <= cache_bytes()
    return summarise(case, times, workload.ceiling, ceilings, work, fits, wrong)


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
    ratios = [a / b for a, b in zip(times[fastest], times[OURS], strict=False)] if fastest else []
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
        unit="GFLOP/s" if "FMA" in ceiling else "GB/s",
        ceiling=ceiling,
        ceiling_rate=median(ceilings) / 1e9,
        share_of_ceiling=median(work / t / c for t, c in zip(times[OURS], ceilings, strict=True)),
        fits_in_cache=fits_in_cache,
        wrong_peers=list(wrong_peers),
    )
