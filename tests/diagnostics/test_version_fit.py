"""The comparison of two versions, on noise with heavy tails and a size that differs from token to token."""

from collections import Counter

import numpy as np
import pytest

from longrein.diagnostics.version_fit import Comparison


def verdicts(held, tokens, drift, repeats=1):
    """Over 300 audits. `drift` is how far the other version's logprobs are, in units of the noise."""
    generator = np.random.default_rng(0)
    found = Counter()
    for _ in range(300):
        scale = 0.03 * generator.lognormal(size=tokens)
        logprobs = {"recorded": -generator.exponential(size=tokens)}
        logprobs["other"] = logprobs["recorded"] + drift * scale * generator.standard_t(5, tokens)
        stored = logprobs[held] + scale * generator.standard_t(5, tokens)
        found[Comparison.of(*(np.tile(each, repeats) for each in (stored, *logprobs.values()))).verdict] += 1
    return found


@pytest.mark.parametrize("drift", [0, 0.1, 0.5, 3])
@pytest.mark.parametrize(("tokens", "repeats"), [(3, 1), (25, 1), (25, 16), (1000, 1)])
def test_noise_is_never_taken_for_another_version(tokens, repeats, drift):
    assert not verdicts("recorded", tokens, drift, repeats)["other"]


@pytest.mark.parametrize("held", ["recorded", "other"])
def test_a_drift_as_small_as_the_noise_is_told_from_it(held):
    assert verdicts(held, 2000, 1) == {held: 300}
