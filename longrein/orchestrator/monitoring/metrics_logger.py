"""Writing a step's metrics to `metrics.jsonl`, and passing them to whoever watches the run."""

from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.monitoring.monitor import Exporters
from longrein.telemetry.metrics import Metrics, MetricsFile


class MetricsLogger:
    """The one way in which a run's metrics leave it. Nothing that the loop decides is read back from here."""

    def __init__(self, file: MetricsFile, handle: RunHandle, exporters: Exporters) -> None:
        self._file = file
        self._handle = handle
        self._exporters = exporters

    def history(self) -> list[Metrics]:
        """Read the lines that were written so far, those from before a resume too."""
        return self._file.read()

    def log(self, step: int, metrics: Metrics) -> Metrics:
        """Write a step's line, with the machine's own figures added, and return that line."""
        line = self._file.append(step, metrics | self._exporters.machine_metrics())
        state = self._handle.state
        state.latest = state.latest | line  # A new dict, since a display reads it from another thread.
        for export in self._exporters.lines:
            export(line)
        if state.steps:  # An evaluation has no steps to show, and ends with a report of its own.
            self._handle.on_line(line)
        return line
