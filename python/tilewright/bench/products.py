"""What the `matmul` and `quantised-matmul` cases share."""

from dataclasses import dataclass

import numpy as np

from tilewright.bench.case import Array, cache_bytes, empty

MOST_MEMORY_BOUND_ROWS = 4
# Weights repeat after this many rows, which makes them cheap. A prime shows up a wrong offset.
DISTINCT_ROWS = 127

_MOST_ROWS_FROM_MEMORY = 32
_MOST_COPIES = 256


@dataclass(frozen=True)
class Product:
    """[m, k] times the transpose of [n, k], for each of a batch."""

    m: int = 1
    n: int = 1
    k: int = 1
    batch: int = 1
    is_by_columns: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        layout = ", weights [k, n]" if self.is_by_columns else ""
        return f"{batch}{self.m}x{self.k} by {self.k}x{self.n}{layout}"


def copies_beyond_the_cache(rows: int, weight_bytes: int) -> int:
    """How many copies of a weight a call goes through, as a model goes through its layers.

    With few rows, a model waits for its weights to come from memory, and so must the case.
    A weight that is too small for that is no layer's, and stays in the cache.
    """
    caches = 4 if rows <= MOST_MEMORY_BOUND_ROWS else 2
    copies = -(-min(caches * cache_bytes(), 1 << 29) // weight_bytes)
    return copies if rows <= _MOST_ROWS_FROM_MEMORY and copies <= _MOST_COPIES else 1


def repeat_rows(rows: Array, copies: int, *shape: int) -> Array:
    """An array [copies, *shape, a row]. Each copy holds the rows, over and over."""
    result = empty((copies, *shape, rows.shape[1]), rows.dtype.name)
    first = result[0].reshape(-1, rows.shape[1])
    whole = len(first) // len(rows) * len(rows)
    first[:whole].reshape(-1, *rows.shape)[...] = rows
    first[whole:] = rows[: len(first) - whole]
    result[1:] = result[0]
    return result


def spread(count: int) -> Array:
    """A few indices, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, 23).astype(int))


def is_near(result: Array, expected: Array, k: int, is_exact: bool) -> bool:
    """For sums of k terms of variance 1. `is_exact` says that nothing is narrower than float32."""
    error = np.abs(result.astype(float) - expected).max()
    return bool(error <= (1e-4 if is_exact else 0.03) * k**0.5)
