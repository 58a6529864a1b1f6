"""The default: Docker where a daemon answers, and bubblewrap elsewhere."""

from collections.abc import Collection

from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.providers.bubblewrap import BubblewrapSandboxes
from longrein.sandboxes.providers.docker import DockerSandboxes
from longrein.sandboxes.providers.docker_daemon import daemon_problem
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError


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
