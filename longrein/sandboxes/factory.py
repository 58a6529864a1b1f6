"""Opening sandboxes: what is done around a provider's `start`, whichever provider it is."""

import asyncio
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from longrein.sandboxes import supervisor
from longrein.sandboxes.base import MIB, SandboxConfig, SandboxHandle, SandboxLaunch, SandboxProvider
from longrein.sandboxes.bundles import RUNTIME, Bundle
from longrein.sandboxes.channel import SandboxChannel
from longrein.sandboxes.host_mounts import HostMounts
from longrein.sandboxes.sandbox import Sandbox, as_fault
from longrein.sandboxes.services import HostServices, offer_services
from longrein.sandboxes.spec import SandboxSpec
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault, LongreinError


class SandboxFactory:
    """The source of a run's sandboxes. It has the provider start each one, and connects a `Sandbox` to it."""

    def __init__(self, *, provider: SandboxProvider, supervisor_folder: Path, private: Collection[Path]) -> None:
        self.config = provider.config
        """The provider's config. Where the table says `auto`, it is that of the provider that was chosen."""
        self._provider = provider
        self._supervisor_folder = supervisor_folder
        self._host_mounts = HostMounts(provider.host_folders, private)
        self._starting = asyncio.Semaphore(self.config.starts)
        self._ahead_queue = asyncio.Lock()

    @classmethod
    async def create(
        cls, config: SandboxConfig, specs: Collection[SandboxSpec] = (), private: Collection[Path] = ()
    ) -> "SandboxFactory":
        """Build the provider, and get what the tasks' sandboxes need. Raises `LongreinError` if they cannot run.

        The `private` files of the host stay out of every sandbox, even if they lie in a folder that it mounts.
        """
        if sys.platform != "linux":
            raise LongreinError("Sandboxes need Linux. `longrein serve` runs anywhere.")
        provider = await asyncio.to_thread(config.build)
        await provider.check(specs)
        _check_networks(config, specs)
        await RUNTIME.build()
        supervisor_folder = await asyncio.to_thread(supervisor.install)
        await provider.prepare(specs)
        return cls(provider=provider, supervisor_folder=supervisor_folder, private=private)

    @asynccontextmanager
    async def open(
        self,
        spec: SandboxSpec | None = None,
        *,
        bundles: Collection[Bundle] = (),
        services: HostServices | None = None,
        ahead: bool = False,
    ) -> AsyncIterator[Sandbox]:
        """Start a sandbox that lasts as long as the block.

        It can reach the `services` and nothing else, until `Sandbox.enter_phase` gives it a network. One that is
        prepared `ahead` of its episode lets the others start first, since an episode already waits for those.
        """
        spec = self.config.with_defaults(spec or SandboxSpec())
        async with AsyncExitStack() as stack:
            host_mounts = stack.enter_context(self._host_mounts.for_task(spec.mounts))
            launch = self._launch(spec, bundles, host_mounts)
            await stack.enter_async_context(self._provider.holding_image(spec))
            try:
                async with self._turn_to_start(ahead=ahead), asyncio.timeout(self._provider.start_seconds):
                    handle = await stack.enter_async_context(self._provider.start(launch))
                    channel = SandboxChannel(handle)
                    await stack.enter_async_context(channel.running())
                    greeting = await _wait_for_greeting(channel, handle)
            except TimeoutError as error:
                raise Fault(f"The sandbox did not start within {self._provider.start_seconds:g} s.") from error
            env = _command_env(greeting["env"], spec, bundles)
            sandbox = Sandbox(handle=handle, channel=channel, spec=spec, env=env, bundles=bundles)
            with as_fault("The sandbox could not start"):
                await offer_services(sandbox, services or {})
            yield sandbox

    @asynccontextmanager
    async def _turn_to_start(self, *, ahead: bool) -> AsyncIterator[None]:
        """Hold one of the `starts` slots. Starts `ahead` ask one at a time, so any other is behind one at most."""
        if ahead:
            async with self._ahead_queue:
                await self._starting.acquire()
        else:
            await self._starting.acquire()
        try:
            yield
        finally:
            self._starting.release()

    def _launch(self, spec: SandboxSpec, bundles: Collection[Bundle], host_mounts: dict[str, Path]) -> SandboxLaunch:
        assert spec.memory_mb is not None and spec.disk_mb is not None
        folders = {bundle.mount: bundle.folder for bundle in (RUNTIME, *bundles)}
        folders[supervisor.MOUNT] = self._supervisor_folder
        return SandboxLaunch(
            spec=spec,
            workdir=spec.workdir or self.config.workdir,
            memory_bytes=spec.memory_mb * MIB,
            disk_bytes=spec.disk_mb * MIB,
            processes=self.config.processes,
            bundles=folders,
            host_mounts=host_mounts,
        )


def _check_networks(config: SandboxConfig, specs: Collection[SandboxSpec]) -> None:
    """Refuse tasks that ask for a network while the config does not say whether they may have one."""
    agents_asking = sum(bool(spec.agent_network) for spec in specs)
    if agents_asking and config.agent_network is None:
        raise LongreinError(
            f"{agents_asking} of the tasks' sandboxes ask for a network. "
            "Set sandbox.agent_network to true to give their agents one, or to false to run them without."
        )
    verifiers_asking = sum(bool(spec.verifier_network) for spec in specs)
    if verifiers_asking and config.verifier_network is None:
        raise LongreinError(
            f"{verifiers_asking} of the tasks' sandboxes ask for a network. "
            "Set sandbox.verifier_network to true to give their verifiers one. Without one, a verifier that downloads "
            "its tools scores every answer 0, so set it to false only if `longrein tasks check` then passes."
        )


async def _wait_for_greeting(channel: SandboxChannel, handle: SandboxHandle) -> dict[str, Any]:
    greeting = await channel.greeting.reply
    if greeting is None:
        raise Fault(f"The sandbox could not start: {channel.garbled or await handle.exit_output()}")
    if "error" in greeting:
        raise Fault(f"The sandbox could not start: {greeting['error']}")
    if not greeting["watches_kills"]:
        warn_once(
            "This kernel cannot report who kills a process in a sandbox, which takes Linux 5.5 with seccomp. "
            "So an agent that is killed from outside is scored."
        )
    return greeting


def _command_env(image_env: Mapping[str, str], spec: SandboxSpec, bundles: Collection[Bundle]) -> dict[str, str]:
    """Give the variables that every command gets. The bundles come last in PATH, so the image's own programs win."""
    path = [spec.env.get("PATH"), image_env.get("PATH", "/usr/bin:/bin")]
    path += [bundle.bin for bundle in (RUNTIME, *bundles)]
    unique = dict.fromkeys(folders for folders in path if folders)
    return {**image_env, **spec.env, "PATH": ":".join(unique)}
