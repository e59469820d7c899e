"""Compares a way of running models with "eager", over the types of `tiny_models`.

`python tests/python/model_sweep.py [type ...]` prints each type's outcome and the counts.
"""

import contextlib
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import tiny_models
import torch
import transformers

import tilewright.transformers

TOLERANCE = 1e-4  # Of the largest value, in float32.


@dataclass
class Outcome:
    """`verdict` is "matches", "matches without our kernels", "refused" or "no tiny model"."""

    verdict: str
    cause: str = ""
    scenarios: list[str] = field(default_factory=list)


class Attention:
    """attn_implementation="tilewright". Another route needs the same three methods."""

    def prepare(self, kind, config):
        return tiny_models.build(kind, config, "tilewright")

    @contextlib.contextmanager
    def count_chances(self):
        """Gives a function that tells how often the eager model could have used our kernels."""
        interface = transformers.AttentionInterface
        find, calls = interface.get_interface, mock.Mock()

        def find_counted(*args):
            function = find(*args)
            return lambda *a, **k: calls() and function(*a, **k)

        with mock.patch.object(interface, "get_interface", find_counted):
            yield lambda: calls.call_count

    @contextlib.contextmanager
    def count_kernels(self):
        """Gives a function that tells how often they ran."""
        module = tilewright.transformers
        with mock.patch.object(module, "attention", wraps=module.attention) as spy:
            yield lambda: spy.call_count


def compare(kind, route=None, scenarios=tiny_models.SCENARIOS, **settings):
    """Raises unless the route gives eager's values, at every position, or refuses clearly."""
    route = route or Attention()
    try:
        config = tiny_models.tiny_config(kind, **settings)
    except Exception as error:
        return Outcome("no tiny model", " ".join(repr(error).split())[:160])
    eager = tiny_models.build(kind, config)
    outcome = Outcome("matches without our kernels")
    try:
        ours = route.prepare(kind, config)
        for scenario in scenarios:
            name = f"{kind}, {scenario.__name__}"
            try:
                with route.count_chances() as chances:
                    expected = scenario(eager)
            except Exception:
                continue  # The model cannot do this as it comes.
            if not expected.isfinite().all():
                continue
            with route.count_kernels() as kernels:
                actual = scenario(ours)
            assert actual.shape == expected.shape, name
            error = (actual - expected).abs().max() / expected.abs().max()
            assert error <= TOLERANCE, f"{name}: off by {error:.2g} of the largest value"
            assert kernels() >= chances(), f"{name}: {kernels()} of {chances()} calls were ours"
            outcome.scenarios.append(scenario.__name__)
            if kernels():
                outcome.verdict = "matches"
    except NotImplementedError as refusal:
        if "attn_implementation='eager'" not in str(refusal):
            raise
        return Outcome("refused", str(refusal))
    assert outcome.scenarios, f"{kind}: nothing was compared"
    return outcome


def main(kinds, route=None, scenarios=tiny_models.SCENARIOS):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdicts, compared = Counter(), Counter()
    for kind in kinds or filter(tiny_models.takes_text, sorted(tiny_models.CLASS_NAMES)):
        try:
            outcome = compare(kind, route, scenarios)
        except Exception as error:
            outcome = Outcome("WRONG", repr(error))
        print(f"{kind}: {outcome.verdict}", outcome.cause or len(outcome.scenarios), flush=True)
        verdicts[outcome.verdict] += 1
        compared.update(outcome.scenarios)
    print(f"transformers {transformers.__version__}", dict(verdicts), dict(compared), sep="\n")
    return 1 if verdicts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
