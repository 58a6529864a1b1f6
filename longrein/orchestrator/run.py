"""A run that is open: its folder is locked and checked, and it can be watched and steered."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from longrein.orchestrator.checkpoints import Checkpoints
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.inputs.record import warn_of_changes
from longrein.orchestrator.manifest import PendingWrite, RunManifest, init_or_resume
from longrein.orchestrator.monitoring.metrics_logger import MetricsLogger
from longrein.orchestrator.monitoring.monitor import Exporters, monitoring
from longrein.orchestrator.resume import ResumePoint, find_resume_point
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import MetricsFile


class Run:
    """One command's use of a run folder. Every command that has a folder opens it through `Run.open`.

    Opening takes the lock, fills in a new folder or checks that an old one holds the same run, finds the checkpoint to
    resume from, and starts the control server and the exporters. The command then starts its engines and trainers,
    which may still refuse it, and calls `commit`. Before that call, no file of an earlier run is changed.
    """

    def __init__(
        self,
        *,
        folder: RunFolder,
        manifest: RunManifest,
        handle: RunHandle,
        exporters: Exporters,
        resume_point: ResumePoint,
        pending_writes: list[PendingWrite],
    ) -> None:
        self.folder = folder
        self.state = handle.state
        self.control = handle.control
        self.metrics = MetricsLogger(MetricsFile(folder.metrics), handle, exporters)
        self.resume_point = resume_point
        self._steps = manifest.steps
        self._exporters = exporters
        self._pending_writes = pending_writes

    @classmethod
    @asynccontextmanager
    async def open(
        cls, folder: RunFolder, manifest: RunManifest, handle: RunHandle | None = None
    ) -> AsyncIterator[Self]:
        """Open a run for the length of the block. A server, or a run with no step left, is committed at once."""
        handle = handle or RunHandle()
        with folder.locked():
            pending_writes = init_or_resume(folder, manifest)
            resume_point = ResumePoint()
            if manifest.steps is not None:
                resume_point = await find_resume_point(folder, manifest.steps, handle.state)
                if manifest.inputs is not None:
                    warn_of_changes(folder, manifest.inputs)
            async with monitoring(folder, manifest.config, handle) as exporters:
                run = cls(
                    folder=folder,
                    manifest=manifest,
                    handle=handle,
                    exporters=exporters,
                    resume_point=resume_point,
                    pending_writes=pending_writes,
                )
                if manifest.config is None or not resume_point.has_work:
                    await run.commit()
                yield run

    async def commit(self) -> None:
        """Store the command's settings, and roll back what an earlier one wrote after the resume point."""
        while self._pending_writes:
            write = self._pending_writes.pop(0)
            write()
        if self._steps is not None:
            MetricsFile(self.folder.metrics).roll_back(self.resume_point.checkpoint.step)
            await Checkpoints(self.folder).discard_drafts()

    async def go_back_to_last_checkpoint(self) -> None:
        """Make the newest checkpoint the resume point, as after the loss of a trainer. `commit` must follow."""
        assert self._steps is not None
        self.resume_point = await find_resume_point(self.folder, self._steps, self.state)

    def episode_ended(self, episode_id: str) -> None:
        """Count an episode that has ended, and pass it to the exporters of traces."""
        self.state.episodes_ended += 1
        for export in self._exporters.episodes:
            export(episode_id)
