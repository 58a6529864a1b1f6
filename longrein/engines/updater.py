"""Taking one engine to the version that its sidecar has staged: by patches in place, or else by a reload."""

import time
from collections.abc import Sequence
from pathlib import Path

from longrein.engines.clients.base import EngineClient, EngineLost
from longrein.engines.clients.patchers import Patcher
from longrein.engines.proof import WeightProof
from longrein.engines.sidecar_copy import SidecarCopy
from longrein.telemetry.logs import log
from longrein.types.errors import Fault


class EngineUpdater:
    """The one place where an engine is paused, given whole weights, made to prove that it took them, and resumed.

    The engine is patched if it holds a recent ancestor of the copy, and reloads the copy otherwise. Its first patch is
    on trial: a reload after it must change none of the engine's checksums, of any tensor on any rank. An engine that
    fails the trial, or fails in any patch, reloads within the same pause and at every later update. If an update
    raises, the engine stays paused, so no token is sampled from a mixture of versions.
    """

    def __init__(
        self,
        engine: EngineClient,
        copy: SidecarCopy,
        patcher: Patcher | None,
        *,
        spans_nodes: bool,
        has_draft: bool = False,
    ) -> None:
        self._engine = engine
        self._copy = copy
        self._has_draft = has_draft
        self._patcher = patcher
        """None for an engine that always reloads."""
        self._proof = WeightProof(engine, spans_nodes=spans_nodes)
        self._held_checksum: str | None = None
        """That of the weights which the last update left in the engine, or None unless it succeeded."""
        self._held_version: int | None = None
        self._connected = False
        self._patches_since_connecting = 0
        self._passed_trial = False

    async def update(self, version: int, *, keep_kv: bool) -> float:
        """Have the engine take the copy as this version. Returns the seconds for which it was paused."""
        checkpoint = self._copy.checkpoint
        assert checkpoint is not None
        patches = await self._plan_patches(version)
        self._held_checksum = None
        expected = await self._proof.prepare(checkpoint, version)

        started = time.monotonic()
        await self._engine.pause(keep_kv=keep_kv)
        if patches is None:
            self._connected = False
            await self._reload(version, keep_kv=keep_kv)
        else:
            await self._patch(patches, version, keep_kv=keep_kv)
        if self._has_draft:
            await self._engine.update_draft(self._copy.folder)
        if expected is not None:
            await self._proof.check(checkpoint, version, expected, keep_kv=keep_kv)
        await self._engine.resume()
        pause_seconds = time.monotonic() - started

        self._held_checksum = self._copy.checksum
        self._held_version = version
        self._copy.drop_patches()
        return pause_seconds

    def stop_patching(self, reason: str) -> None:
        """Have the engine reload from now on, and say why."""
        log.warning(
            f"The engine at {self._engine.url} cannot be patched in place, so it reloads all its weights at each "
            f'update. {reason} To choose that, set engine.update = "reload".'
        )
        self._patcher = None
        self._copy.for_patching = False

    async def _plan_patches(self, version: int) -> list[Path] | None:
        """Find the patches that the engine lacks, and get it ready for them. Returns None if it must reload."""
        if self._patcher is None or self._held_checksum is None:
            return None
        patches = self._copy.patches_since(self._held_checksum)
        if patches is None:
            log.info(f"The engine at {self._engine.url} reloads version {version}, as too much has changed to patch.")
            return None
        if not patches and not self._passed_trial:  # With nothing changed, a trial would show nothing.
            return None
        if await self._engine.weight_version() != str(self._held_version):
            log.info(f"The engine at {self._engine.url} reloads version {version}, as it was given other weights.")
            return None
        if not self._connected:
            try:
                await self._patcher.connect()
            except EngineLost:
                raise
            except Fault as fault:
                self.stop_patching(str(fault))
                return None
            self._connected = True
            self._patches_since_connecting = 0
        return patches

    async def _patch(self, patches: Sequence[Path], version: int, *, keep_kv: bool) -> None:
        assert self._patcher is not None
        self._patches_since_connecting += 1
        try:
            await self._patcher.apply(patches, version, keep_kv=keep_kv)
            if self._passed_trial:
                return
            patched = await self._engine.checksums(None, with_draft=True)
        except EngineLost:
            raise
        except Fault as fault:
            await self._reload(version, keep_kv=keep_kv)  # If it is the engine that is lost, this raises.
            self.stop_patching(str(fault))
            return
        await self._reload(version, keep_kv=keep_kv)
        reloaded = await self._engine.checksums(None, with_draft=True)
        for after_patch, after_reload in zip(patched, reloaded, strict=True):
            differing = {name for name, _ in after_patch.items() ^ after_reload.items()}
            if differing:
                self.stop_patching(f"A patch and a reload leave different values in its {min(differing)}.")
                return
        self._passed_trial = self._patches_since_connecting > 1 or not self._patcher.reads_folder_first

    async def _reload(self, version: int, *, keep_kv: bool) -> None:
        await self._engine.load_weights(self._copy.folder, version, keep_kv=keep_kv)
