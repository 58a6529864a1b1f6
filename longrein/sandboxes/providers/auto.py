"""The default provider: Docker where a daemon answers, and bubblewrap elsewhere."""

from typing_extensions import override

from longrein.sandboxes.base import SandboxProvider
from longrein.sandboxes.providers.bubblewrap import BubblewrapConfig
from longrein.sandboxes.providers.docker import DockerConfig
from longrein.sandboxes.providers.docker_daemon import daemon_problem
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError


class AutoSandboxConfig(DockerConfig):
    """Sandboxes on Docker if a daemon answers, and otherwise on bubblewrap.

    The run logs which it chose. It takes Docker's settings, and with no daemon refuses those that need one.
    """

    @override
    def build(self) -> SandboxProvider:
        settings = self.model_dump(exclude={"kind"}, exclude_defaults=True)
        problem = daemon_problem()
        if problem is None:
            log.info("Sandboxes run on Docker.")
            return DockerConfig(kind="docker", **settings).build()
        docker_only = settings.keys() - BubblewrapConfig.model_fields.keys()
        if docker_only:
            raise LongreinError(f"sandbox.{min(docker_only)} needs Docker. {problem}")
        log.info(f"Sandboxes run on bubblewrap. {problem}")
        return BubblewrapConfig(kind="bubblewrap", **settings).build()
