"""How often the 95% interval holds the true pass rate, summed exactly over every result that a set can have."""

import itertools
import math

import numpy as np
import pytest

from longrein.rollout.intervals import lower_bound, upper_bound

CHANCES = np.linspace(0.001, 0.999, 201)


def binomial(samples, chance):
    return np.array([math.comb(samples, k) * chance**k * (1 - chance) ** (samples - k) for k in range(samples + 1)])


def intervals_of(tasks, shares):
    """For each result: how many tasks have each number of passes, in how many ways, and the interval's ends."""
    results = list(itertools.combinations_with_replacement(range(len(shares)), tasks))
    counts = np.array([np.bincount(result, minlength=len(shares)) for result in results])
    ways = np.array([math.factorial(tasks) / math.prod(map(math.factorial, row)) for row in counts])
    low = np.array([lower_bound(shares[list(result)]) for result in results])
    high = np.array([upper_bound(shares[list(result)]) for result in results])
    return counts, ways, low, high


@pytest.mark.parametrize(
    ("tasks", "samples", "k"),
    [(1, 1, 1), (3, 1, 1), (10, 1, 1), (30, 1, 1), (100, 1, 1), (1, 16, 1), (2, 8, 1), (3, 4, 1), (3, 4, 2), (10, 2, 1)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in [(10, 4, 1), (10, 4, 2), (5, 8, 4), (30, 2, 1)]],
)
def test_it_covers_even_and_uneven_tasks(tasks, samples, k):
    shares = np.array([1 - math.comb(samples - passed, k) / math.comb(samples, k) for passed in range(samples + 1)])
    counts, ways, low, high = intervals_of(tasks, shares)
    even = [binomial(samples, chance) for chance in CHANCES]
    two_kinds = [
        share * binomial(samples, hard) + (1 - share) * binomial(samples, easy)
        for hard, easy in [(0, 1), (0, 0.5), (0.5, 1), (0.05, 0.9), (0, 0.1)]
        for share in CHANCES
    ]
    any_shape = np.random.default_rng(0).dirichlet([0.3] * (samples + 1), 500)
    for chance_of_passes in [*even, *two_kinds, *any_shape]:
        truth = chance_of_passes @ shares
        chance_of_result = ways * np.prod(chance_of_passes**counts, axis=1)
        assert chance_of_result.sum() == pytest.approx(1)
        assert chance_of_result[(low <= truth) & (truth <= high)].sum() >= 0.95


def test_with_one_sample_it_is_clopper_and_pearsons():
    shares = [1] * 81 + [0] * 182
    # Newcombe (1998), table II, method 5.
    assert (lower_bound(shares), upper_bound(shares)) == pytest.approx((0.2527, 0.3676), abs=0.003)


def test_more_samples_of_each_task_narrow_it():
    rng = np.random.default_rng(0)
    single, several = (rng.binomial(samples, 0.5, 100) / samples for samples in (1, 16))
    assert upper_bound(several) - lower_bound(several) < 0.4 * (upper_bound(single) - lower_bound(single))
