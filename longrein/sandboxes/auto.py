"""The default: Docker where a daemon answers, and bubblewrap elsewhere."""

from collections.abc import Collection
from typing import NoReturn

from longrein.sandboxes.base import Box, Sandboxes
from longrein.sandboxes.bubblewrap import BubblewrapSandboxes
from longrein.sandboxes.daemon import daemon_problem
from longrein.sandboxes.docker import DockerSandboxes
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import log


class AutoSandboxes(Sandboxes):
    async def prepare(self, specs: Collection[SandboxSpec]) -> Sandboxes:
        shared = self.model_dump(exclude={"kind"})
        if problem := await daemon_problem():
            log.info(f"Sandboxes run on bubblewrap. {problem}")
            return await BubblewrapSandboxes(kind="bubblewrap", **shared).prepare(specs)
        log.info("Sandboxes run on Docker.")
        return await DockerSandboxes(kind="docker", **shared).prepare(specs)

    def start(self, box: Box) -> NoReturn:
        raise TypeError("Use the backend that prepare() returns.")
