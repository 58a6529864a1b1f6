"""Batches of examples from data files, for fine-tuning and for reward models."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from longrein.orchestrator.policy_runtime import StepResult, Versions
from longrein.rollout.task_order import SamplerState
from longrein.runtime.run_folder import RunFolder
from longrein.tasks.samplers import draw
from longrein.telemetry.metrics import Metrics
from longrein.trainer.protocol import Example


@dataclass(frozen=True, kw_only=True)
class WeightedExamples:
    """The examples of one `[[data]]` table."""

    examples: list[Example]
    weight: float


class SftSource:
    """The source of `longrein sft` and `longrein reward`. It mixes datasets by weight, and goes through each whole."""

    def __init__(self, datasets: Mapping[str, WeightedExamples], batch_size: int, draw_state: dict[str, Any]) -> None:
        """Each dataset's name is its table as JSON, which does not change when other datasets come and go."""
        self._datasets = datasets
        self._batch_size = batch_size
        self._draw_state = draw_state

    @property
    def sampler_state(self) -> SamplerState:
        """The place in the order of examples."""
        return SamplerState(sampler=copy.deepcopy(self._draw_state))

    async def next_batch(self) -> list[Example]:
        """Draw the examples of one step."""
        sizes = {name: (len(dataset.examples), dataset.weight) for name, dataset in self._datasets.items()}
        batch = []
        for _ in range(self._batch_size):
            name, row = draw(sizes, self._draw_state)
            batch.append(self._datasets[name].examples[row])
        return batch

    async def versions_published(self, versions: Versions) -> None:
        """Do nothing, as the data does not depend on the weights."""

    async def batch_ended(self, result: StepResult) -> Metrics:
        """Return no figures, as the trainer reports them all."""
        return {}


def after_a_move(draw_state: dict[str, Any], names: Collection[str], run: RunFolder) -> dict[str, Any]:
    """Carry the place in each dataset over to its present name, which changes with its path if the project moves."""
    new_names = _moved_datasets(draw_state.get("weights", ()), names, run)
    moved_state = {}
    for key, value in draw_state.items():
        if isinstance(value, dict):
            value = {new_names.get(name, name): count for name, count in value.items()}
        moved_state[key] = value
    return moved_state


def _moved_datasets(old_names: Collection[str], names: Collection[str], run: RunFolder) -> dict[str, str]:
    """Map the old name of each dataset that has moved with the project to its new one."""
    stored_paths = [table["source"] for table in run.settings().get("data", ())]
    move = run.move()
    unmatched = {name: json.loads(name) for name in old_names if name not in names}
    new_names = {}
    for name in names:
        table = json.loads(name)
        path = table["source"]
        if name in old_names or not any(move.is_same(stored_path, path) for stored_path in stored_paths):
            continue
        # Of datasets whose files have one name, it is the one whose folders have the same names too.
        likeness = {}
        for old_name, old_table in unmatched.items():
            if old_table | {"source": path} == table:
                likeness[old_name] = _shared_ending(old_table["source"], path)
        if any(likeness.values()):
            best_match = max(likeness, key=likeness.__getitem__)
            new_names[best_match] = name
            del unmatched[best_match]
    return new_names


def _shared_ending(path: str, other_path: str) -> int:
    """Count the names in which two paths agree, from their ends."""
    count = 0
    for name, other_name in zip(reversed(path.split("/")), reversed(other_path.split("/")), strict=False):
        if name != other_name:
            break
        count += 1
    return count
