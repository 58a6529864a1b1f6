"""The interface of an objective, and how one is found."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from longrein.config.plugins import find
from longrein.telemetry.metrics import Metrics
from longrein.trainer.backends.base import Head, TrainModel
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import StepReport, TrainJob
from longrein.types.errors import LongreinError
from longrein.weights.publisher import ObjectCollectives

ENTRY_POINTS = "longrein.objectives"
DataT = TypeVar("DataT")


class ModelLoader(Protocol):
    """A function that loads a model onto the run's backend. Every rank must make the same calls to it."""

    def __call__(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> TrainModel:
        """Load the model in `folder`. A frozen one has no optimizer, and only scores."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveContext:
    """What a rank gives its objective."""

    job: TrainJob
    config: TrainerConfig
    load_model: ModelLoader
    warn: Callable[[str], None]
    """Shows a warning to the user, once in a run."""
    data_parallel: ObjectCollectives
    """The ranks among which the objective may divide the reading of a step. See `Batch.is_divided`."""


class Objective(ABC, Generic[DataT]):
    """What a training step loads and minimizes.

    An objective loads the models that it needs, and turns each step's data into optimizer updates. The rank does the
    rest: it seeds the step, schedules the learning rate, publishes `policy`, and saves and restores checkpoints.

    Every rank has its own instance, and each gets the same calls with the same data. They must all make the same
    calls on their models, since the backend is what divides the work among them.
    """

    data_type: ClassVar[Any]
    """The type of one step's data, such as `list[Group]`. It must be one that msgspec can decode."""

    policy: TrainModel
    """The model whose weights are published. The constructor sets it."""

    @abstractmethod
    def __init__(self, context: ObjectiveContext) -> None:
        """Load the models, with `context.load_model`."""

    @abstractmethod
    def step(self, data: DataT, lr_scale: float) -> StepReport:
        """Train on one step's data. `lr_scale` is the schedule's multiplier for every configured learning rate."""

    def evaluate(self, data: DataT) -> Metrics:
        """Score held-out data, and change nothing. Objectives that are evaluated by rollouts need not define it."""
        raise LongreinError(f"The objective {type(self).__name__} cannot score held-out data. Remove [eval].")

    def trained_models(self) -> dict[str, TrainModel]:
        """Return each model that a checkpoint must hold, by the name of its folder there."""
        return {"policy": self.policy}

    def state(self) -> dict[str, float]:
        """Return whatever else a checkpoint must hold, such as an adaptive coefficient."""
        return {}

    def restore(self, state: Mapping[str, float]) -> None:
        """Take back what `state` returned. A key is missing if the checkpoint was made without it."""


def find_objective(name: str) -> type[Objective[Any]]:
    """Find an objective by its entry point's name, or as "module:Class" or "file.py:Class"."""
    objective = find(ENTRY_POINTS, name)
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise LongreinError(f"The objective {name!r} must be a subclass of {__name__}.Objective.")
    return objective
