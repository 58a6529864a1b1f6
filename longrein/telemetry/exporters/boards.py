"""The lines of `metrics.jsonl` in TensorBoard and in Weights & Biases."""

import secrets
from pathlib import Path
from typing import Any

from longrein.telemetry.metrics import Metrics
from longrein.types.errors import LongreinError


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def write(self, lines: list[Metrics]) -> None:
        from tensorboardX import SummaryWriter

        # After a resume, the steps that were rolled back are hidden.
        self._writer = self._writer or SummaryWriter(str(self._folder), purge_step=int(lines[0]["step"]))
        for line in lines:
            for key in line.keys() - {"step"}:
                self._writer.add_scalar(key, line[key], line["step"])
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class WeightsAndBiases:
    def __init__(self, project: str, name: str, folder: Path) -> None:
        import wandb

        try:
            wandb.login(verify=False)  # Here, where it can ask for a key and a missing one can stop the run.
        except wandb.Error as error:
            raise LongreinError(
                f"telemetry.wandb needs a key. Run `wandb login`, or set WANDB_API_KEY. {error}"
            ) from error
        entity, _, project = project.rpartition("/")
        folder.mkdir(exist_ok=True)
        if not (kept := folder / "id").exists():  # So that a resume goes on in the same charts.
            kept.write_text(secrets.token_hex(8))
        self._options: dict[str, Any] = {"entity": entity or None, "project": project, "name": name}
        self._options |= {"id": kept.read_text(), "dir": folder.parent, "resume": "allow", "reinit": "create_new"}
        self._run: wandb.Run | None = None

    def write(self, lines: list[Metrics]) -> None:
        import wandb

        if self._run is None:
            self._run = wandb.init(**self._options, settings=wandb.Settings(console="off", quiet=True))
            self._run.define_metric("*", step_metric="step")  # Its own step may not go back, as ours does at a resume.
        for line in lines:
            self._run.log(dict(line))

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
