"""The lines of `metrics.jsonl` as TensorBoard's event files."""

from pathlib import Path
from typing import Any

from longrein.telemetry.metrics import Metrics


class TensorBoard:
    """A writer of each metric as a scalar. It blocks, so it belongs behind an `ExportQueue`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def write(self, lines: list[Metrics]) -> None:
        """Write the lines, and flush them to disk."""
        from tensorboardX import SummaryWriter

        if self._writer is None:
            # After a resume, this hides the steps that were rolled back.
            self._writer = SummaryWriter(str(self._folder), purge_step=int(lines[0]["step"]))
        for line in lines:
            for key, value in line.items():
                if key != "step":
                    self._writer.add_scalar(key, value, line["step"])
        self._writer.flush()

    def close(self) -> None:
        """Close the event file, if one was opened."""
        if self._writer is not None:
            self._writer.close()
