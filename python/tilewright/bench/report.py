"""Results as a table, a file or a chart."""

import csv
import json
from dataclasses import asdict
from itertools import groupby
from math import inf
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.markup import escape
from rich.table import Table

from tilewright.bench.case import OURS
from tilewright.bench.measure import Result

_COLUMNS = (
    "case",
    "dtype",
    "time",
    "rate",
    "of ceiling",
    "fastest peer",
    "speed-up",
    "spread",
    "note",
)
_SHORT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


def _cells(result: Result) -> list[str]:
    share = f"{result.share_of_ceiling:.0%} {result.ceiling}"
    cells = [
        result.case,
        _SHORT_DTYPES.get(result.dtype, result.dtype),
        _duration(result.seconds[OURS]),
        f"{result.rate:.3g} {result.unit}",
        share + (", cached" if result.fits_in_cache else ""),
    ]
    note = f"apart: {result.apart}" if result.apart else result.note
    if result.times_our_float32:
        note = f"{result.times_our_float32:.2f} times our fp32 {note}".strip()
    if result.fastest_peer is None:
        return [*cells, "none", "", "", note]
    spread = f"{result.speedup_low:.2f}-{result.speedup_high:.2f}"
    return [*cells, result.fastest_peer, f"{result.speedup:.2f}", spread, note]


def by_family(results: list[Result]) -> list[tuple[str, list[Result]]]:
    """A family's groups come one by one. In each, the cases that stand apart come last."""
    return [
        (", ".join(filter(None, key)), sorted(some, key=lambda r: r.apart is not None))
        for key, some in groupby(results, lambda r: (r.family, r.group))
    ]


def worst_first(results: list[Result]) -> list[Result]:
    """Within each family."""
    return [
        result
        for _, some in by_family(results)
        for result in sorted(some, key=lambda r: r.speedup or inf)
    ]


def _title(family: str, results: list[Result]) -> str:
    """The mean holds kernels against kernels. The worst case may be any."""
    speedups = [result.speedup for result in results if result.speedup]
    if not speedups:
        return family
    counted = [result.speedup for result in results if result.speedup and not result.apart]
    apart = len(speedups) - len(counted)
    parts = [
        counted and f"{geometric_mean(counted):.2f} times the fastest peer in the geometric mean",
        f"{min(speedups):.2f} at worst",
        apart and f"{apart} of {len(speedups)} cases apart",
    ]
    return f"{family}: {', '.join(str(part) for part in parts if part)}"


def table(family: str, results: list[Result]) -> Table:
    shown = Table(
        title=_title(family, results), box=box.SIMPLE_HEAD, padding=0, title_justify="left"
    )
    for column in _COLUMNS:
        shown.add_column(column, justify="left" if column == "case" else "right", overflow="fold")
    for result in results:
        is_lost = result.speedup is not None and result.speedup < 1
        shown.add_row(*map(escape, _cells(result)), style="red" if is_lost else None)
    return shown


def write_json(path: Path, machine: str, results: list[Result]) -> None:
    content = {"machine": machine, "results": [asdict(result) for result in results]}
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_csv(path: Path, machine: str, results: list[Result]) -> None:
    rows = []
    for result in results:
        row = asdict(result) | {"wrong_peers": " ".join(result.wrong_peers), "machine": machine}
        del row["seconds"]
        rows.append({f"{name} seconds": time for name, time in result.seconds.items()} | row)
    columns = ["family", "case", "dtype", *(column for row in rows for column in row)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(columns)))
        writer.writeheader()
        writer.writerows(rows)


def write_markdown(path: Path, machine: str, results: list[Result]) -> None:
    lines = [machine]
    for family, some in by_family(results):
        rows = [list(_COLUMNS), ["---"] * len(_COLUMNS), *map(_cells, some)]
        lines += ["", f"### {_title(family, some)}", ""]
        lines += [f"| {' | '.join(row)} |" for row in rows]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_chart(path: Path, machine: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    families = by_family(results)
    figure = Figure(
        figsize=(9, 0.6 + 0.9 * len(families) + 0.17 * len(results)), layout="constrained"
    )
    figure.suptitle(machine, fontsize=8)
    panels = figure.subplots(
        len(families), squeeze=False, height_ratios=[len(some) + 1 for _, some in families]
    )
    for axes, (family, some) in zip(panels[:, 0], families, strict=True):
        speedups = [result.speedup or 0 for result in some]
        colours = [
            "#c0392b" if speedup < 1 else "#b0b0b0" if result.apart else "#2a7ab0"
            for speedup, result in zip(speedups, some, strict=True)
        ]
        axes.bar_label(
            axes.barh(range(len(some)), speedups, color=colours), fmt=" %.2f", fontsize=7
        )
        axes.set_yticks(range(len(some)), [" ".join(_cells(r)[:2]) for r in some], fontsize=7)
        axes.set_ylim(len(some) - 0.4, -0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(_title(family, some), fontsize=9, loc="left")
    figure.savefig(path, dpi=110)
