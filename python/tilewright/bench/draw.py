"""Seeded random choices for the cases of `bench --sweep`."""

import math
from collections.abc import Sequence
from random import Random

from tilewright.bench.case import FLOATS


class Draw(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, least: float, most: float) -> int:
        """Even on a logarithmic scale. Half of the sizes are round, as those of models are."""
        size = round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))
        step = 1 << max(size.bit_length() - 2, 0) if self.chance(0.5) else 1
        return max(size // step * step, math.ceil(least))

    def shape(
        self, least: float = 1e3, most: float = 1.6e7, least_rank: int = 1
    ) -> tuple[int, ...]:
        """Up to four axes, with about `least` to `most` elements."""
        left = float(self.size(least, most))
        sizes = []
        for axes in range(self.randint(least_rank, 4), 1, -1):
            sizes.append(self.size(2, left ** (1.5 / axes)))
            left /= sizes[-1]
        sizes.append(max(round(left), 2))
        self.shuffle(sizes)
        return tuple(sizes)

    def extreme_shape(self, rank: int, most: float) -> tuple[int, ...]:
        """Each axis but one is as likely as not to have 1 to 8 elements."""
        left = float(self.size(most / 1000, most))
        sizes = []
        for _ in range(rank - 1):
            sizes.append(self.size(1, min(left, 8) if self.chance(0.5) else left))
            left /= sizes[-1]
        sizes.append(max(int(left), 1))
        self.shuffle(sizes)
        return tuple(sizes)

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(self.sample(range(rank), rank))

    def dtype(self) -> str:
        return self.choice(FLOATS)


def spell(sizes: Sequence[int]) -> str:
    return str(list(sizes)).replace(" ", "")
