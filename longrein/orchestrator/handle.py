"""What the caller of a command holds while the command runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from longrein.orchestrator.control import RunControl
from longrein.orchestrator.state import RunState
from longrein.telemetry.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class RunHandle:
    """The means to watch and steer a run. It is made before the run opens, so that a display can start at once."""

    state: RunState = field(default_factory=RunState)
    control: RunControl = field(default_factory=RunControl)
    on_line: Callable[[Metrics], None] = lambda line: None
    """Called in training with each line that is written to `metrics.jsonl`."""
    on_gateway: Callable[[str], None] = lambda url: None
    """Called in an online run with the URL at which agents open their episodes."""
