"""`longrein engine`: one engine on an inference host, with the sidecar that applies a trainer's deltas."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from longrein.engines.clients.base import engine_session
from longrein.engines.config import KEY_VARIABLE, Engine
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import QuantizationFormat
from longrein.runtime.http import is_loopback, listen, url_of
from longrein.runtime.temporary import temporary_folder
from longrein.types.errors import LongreinError
from longrein.weights.quantize import as_served

_KEYS_OF_A_RUN = ("replicas", "nodes", "kv", "colocate", "dedicated_replicas", "weights_url")


async def host_engine(
    config: Engine,
    model: str,
    host: str,
    port: int,
    log: Path,
    on_ready: Callable[[str, str], None],
    *,
    quantization: QuantizationFormat | None = None,
) -> None:
    """Run an engine until cancelled. `on_ready` gets the URL for a run's `engine.url`, and the engine's own."""
    key = os.environ.get(KEY_VARIABLE, "")
    with listen(host, port) as listener:
        if not key and not is_loopback(listener):
            raise LongreinError(f"Other machines can reach {host}. Set {KEY_VARIABLE} here and on the trainer.")
        for name in _KEYS_OF_A_RUN:
            if name in config.model_fields_set:
                raise LongreinError(
                    f"{name} belongs in a run's config. `longrein engine` runs one engine, on this machine."
                )
        config.check()
        files = await asyncio.to_thread(as_served, ModelFiles.find(model, weights=True), quantization)
        with temporary_folder() as parent:
            scratch = parent / "engine"  # The sidecar makes its folder anew, which would lose the parent's lock.
            async with hosting(config, files, listener, key=key, scratch=scratch, log=log), engine_session() as session:
                engine = await SidecarClient(session, url_of(listener), key).engine()
                on_ready(url_of(listener), engine.url)
                await asyncio.Future()
