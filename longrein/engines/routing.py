"""Which engine takes a call: the one that has its prefix cached, unless that one has more than its share."""

from collections.abc import Mapping

import xxhash

_JOINING, _STAYING = 1.0, 1.3
"""The most load, against the mean, at which an engine takes an episode's first call, and a later one."""
_SLACK = 2
"""Calls beyond that, so that a fleet which is nearly idle does not scatter a group."""


def choose(loads: Mapping[str, int], task: str, home: str | None) -> str:
    """`loads` has the calls under way on each engine, and `home` is the one that the episode used last.

    A task ranks the engines by a hash, so every gateway sends its rollouts to the same ones with no word between
    them, and an engine that comes or goes moves only its own tasks (arXiv:1608.01350).
    """
    mean = sum(loads.values()) / len(loads)
    if home is not None and home in loads and loads[home] < _STAYING * mean + _SLACK:
        return home
    roomy = (engine for engine, load in loads.items() if load < _JOINING * mean + _SLACK)
    return min(roomy, key=lambda engine: xxhash.xxh3_64_intdigest(f"{task} {engine}".encode()))
