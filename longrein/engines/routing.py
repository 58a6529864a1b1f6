"""Which engine takes a call: the one that has its prefix cached, unless that one has more than its share."""

from collections.abc import Mapping

import xxhash

_MOST_LOAD_TO_JOIN = 1.0
"""The most load, as a multiple of the mean, at which an engine takes an episode's first call."""
_MOST_LOAD_TO_STAY = 1.3
"""The most load, as a multiple of the mean, at which an engine takes a later call of one of its episodes."""
_SLACK_CALLS = 2
"""Calls allowed beyond those limits, so that engines which are nearly idle do not scatter a group."""


def choose(loads: Mapping[str, int], task: str, last_engine: str | None) -> str:
    """Choose an engine, given the calls under way on each and the one that the episode used last.

    A task ranks the engines by a hash, so every gateway sends its rollouts to the same ones with no word between
    them, and an engine that comes or goes moves only its own tasks (arXiv:1608.01350).
    """
    mean = sum(loads.values()) / len(loads)
    limit_to_stay = _MOST_LOAD_TO_STAY * mean + _SLACK_CALLS
    if last_engine is not None and last_engine in loads and loads[last_engine] < limit_to_stay:
        return last_engine
    with_room = [engine for engine, load in loads.items() if load < _MOST_LOAD_TO_JOIN * mean + _SLACK_CALLS]
    return min(with_room, key=lambda engine: xxhash.xxh3_64_intdigest(f"{task} {engine}".encode()))
