"""The lines of `metrics.jsonl` in Weights & Biases."""

import secrets
from pathlib import Path

from longrein.telemetry.metrics import Metrics
from longrein.types.errors import LongreinError


class WeightsAndBiases:
    """A sender of lines to one W&B run, which a resume continues. It blocks, so it belongs behind an `ExportQueue`."""

    def __init__(self, project: str, name: str, folder: Path) -> None:
        """Log in. `project` may be "entity/project", and `folder` is the `wandb` folder of the run."""
        import wandb

        try:
            wandb.login(verify=False)  # Here, where it can ask for a key and a missing one can stop the run.
        except wandb.Error as error:
            raise LongreinError(
                f"telemetry.wandb needs a key. Run `wandb login`, or set WANDB_API_KEY. {error}"
            ) from error
        self._entity, _, self._project = project.rpartition("/")
        self._name = name
        self._folder = folder
        folder.mkdir(exist_ok=True)
        id_file = folder / "id"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(8))
        self._run_id = id_file.read_text()
        self._run: wandb.Run | None = None

    def write(self, lines: list[Metrics]) -> None:
        """Send the lines. The first call starts or resumes the W&B run."""
        import wandb

        if self._run is None:
            self._run = wandb.init(
                entity=self._entity or None,
                project=self._project,
                name=self._name,
                id=self._run_id,
                dir=self._folder.parent,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True),
            )
            # W&B's own step may not go back, as Longrein's does at a resume.
            self._run.define_metric("*", step_metric="step")
        for line in lines:
            self._run.log(dict(line))

    def close(self) -> None:
        """Finish the W&B run, if one was started."""
        if self._run is not None:
            self._run.finish()
