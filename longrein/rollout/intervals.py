"""A 95% interval for a mean over tasks, which holds on small sets too."""

from collections.abc import Sequence

import numpy as np

_DRAWS = 20_000
_TAIL = 0.022
"""The share of the draws that is cut off: 2.5% on each side, less three standard errors of that quantile."""


def lower_bound(shares: Sequence[float]) -> float:
    """Return the lower end of the interval, given each task's share of passes, from 0 to 1.

    A small set may have missed the tasks that always fail, so one of those is added. The bound is then a quantile of
    the mean under uniformly random weights (Gaffke's bound; Learned-Miller and Thomas, arXiv:1905.06208). With one
    sample of each task, that is Clopper and Pearson's bound.
    """
    values, counts = np.unique([*shares, 0.0], return_counts=True)
    weights = np.random.default_rng(0).dirichlet(counts, _DRAWS)
    return float(np.quantile(weights @ values, _TAIL))


def upper_bound(shares: Sequence[float]) -> float:
    """Return the upper end of the interval, given each task's share of passes, from 0 to 1."""
    return 1 - lower_bound([1 - share for share in shares])
