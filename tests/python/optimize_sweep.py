"""Compares `optimize` with the stock model, over the types of `tiny_models`.

`python tests/python/optimize_sweep.py [type ...]` prints each type's outcome and the counts.
"""

import contextlib
import functools
import sys
from unittest import mock

import model_sweep
import tiny_models
import torch

import tilewright as tw


def _at_real_tokens(scenario, real):
    """A stack that skips its padding gives zeros there, so only the other places count."""

    @functools.wraps(scenario)
    def run(model):
        result = scenario(model)
        is_by_token = result.shape[:2] == real.shape
        return result[real.bool()] if is_by_token else result

    return run


_REAL = tiny_models._real()
SCENARIOS = (
    tiny_models.unpadded,
    _at_real_tokens(tiny_models.right_padded, _REAL),
    _at_real_tokens(tiny_models.left_padded, _REAL.flip(1)),
    *tiny_models.SCENARIOS[3:],
)


class Optimize:
    def prepare(self, kind, config):
        return tw.torch.optimize(tiny_models.build(kind, config))

    @contextlib.contextmanager
    def count_chances(self):
        """Whether the stock model called a linear layer."""
        calls, forward = [], torch.nn.Linear.forward

        def counted(*arguments):
            calls.append(1)
            return forward(*arguments)

        with mock.patch.object(torch.nn.Linear, "forward", counted):
            yield lambda: min(len(calls), 1)

    @contextlib.contextmanager
    def count_kernels(self):
        with mock.patch.object(tw, "linear", wraps=tw.linear) as spy:
            yield lambda: spy.call_count


def compare(kind, **settings):
    return model_sweep.compare(kind, Optimize(), SCENARIOS, **settings)


def main(kinds):
    return model_sweep.main(kinds, Optimize(), SCENARIOS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
