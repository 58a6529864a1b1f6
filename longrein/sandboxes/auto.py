"""The default: Docker where a daemon answers, and bubblewrap elsewhere."""

from collections.abc import Collection

from longrein.core.errors import LongreinError
from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.bubblewrap import BubblewrapSandboxes
from longrein.sandboxes.daemon import daemon_problem
from longrein.sandboxes.docker import DockerSandboxes
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import log


class AutoSandboxes(DockerSandboxes):
    async def prepare(self, specs: Collection[SandboxSpec]) -> Sandboxes:
        if (problem := await daemon_problem()) is None:
            log.info("Sandboxes run on Docker.")
            return await super().prepare(specs)
        chosen = self.model_dump(exclude={"kind"}, exclude_defaults=True)
        if for_docker := chosen.keys() - BubblewrapSandboxes.model_fields.keys():
            raise LongreinError(f"sandbox.{min(for_docker)} needs Docker. {problem}")
        log.info(f"Sandboxes run on bubblewrap. {problem}")
        return await BubblewrapSandboxes(kind="bubblewrap", **chosen).prepare(specs)
