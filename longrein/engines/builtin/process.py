"""The built-in engine's process."""

import os
import sys
from pathlib import Path
from typing import cast

import uvloop

from longrein.engines.builtin.scheduler import Scheduler
from longrein.engines.builtin.server import EngineServer
from longrein.engines.config import KEY_VARIABLE
from longrein.runtime.accelerator import Precision
from longrein.runtime.http import listen, serving


def main(scheduler_class: type[Scheduler] = Scheduler) -> None:
    """Serve until the process is killed. The command line has the arguments that `BuiltinEngine.launch` gives."""
    model, host, port, seed, cache_tokens, precision, draft_tokens = sys.argv[1:]

    async def serve() -> None:
        listener = listen(host, int(port))  # Before the slow loading, so that no one else takes the port.
        scheduler = scheduler_class(
            Path(model),
            cache_tokens=int(cache_tokens),
            seed=int(seed),
            precision=cast(Precision, precision) or None,
            draft_tokens=int(draft_tokens),
        )
        server = EngineServer(scheduler, os.environ.get(KEY_VARIABLE, ""))
        async with serving(server.create_app(), listener):
            await server.run()

    uvloop.run(serve())
