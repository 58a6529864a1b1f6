"""The built-in engine's process, as `BuiltinEngine.launch` starts it."""

import os
import sys
from pathlib import Path

import uvloop

from longrein.engines.builtin.scheduler import Scheduler
from longrein.engines.builtin.server import EngineServer
from longrein.engines.config import KEY_VARIABLE
from longrein.runtime.http import listen, serving


async def main(model: str, host: str, port: str, seed: str, cache_tokens: str) -> None:
    listener = listen(host, int(port))
    scheduler = Scheduler(Path(model), int(cache_tokens), int(seed))
    server = EngineServer(scheduler, os.environ.get(KEY_VARIABLE, ""))
    async with serving(server.create_app(), listener):
        await server.run()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
