"""An agent and an engine that cost next to nothing, for the benchmark of scale."""

import asyncio
import json
import random
import sys
import urllib.request

from longrein.engines.config import Engine
from longrein.runtime.http import listen, serving
from longrein.testing.scripted_engine import ScriptedEngine

# A worker holds 3,000 agents here, a thread for each. Those that wait for the GIL would wake 200 times a second.
sys.setswitchinterval(0.5)


async def agent(task, base_url):
    """One call, and four minutes on average: two cores cannot end and replace episodes much faster."""
    request = {"messages": [{"role": "user", "content": task.prompt}]}
    urllib.request.urlopen(f"{base_url}/chat/completions", json.dumps(request).encode()).close()
    await asyncio.sleep(random.Random(task.id).uniform(30, 450))
    return random.random()


class Scripted(Engine):
    def launch(self, model, host, port, key, seed):
        return [sys.executable, __file__, host, str(port)], {}


async def serve(host, port):
    engine = ScriptedEngine(lambda exchange: [70, 71, exchange.params["stop_token_ids"][0]], str)
    app = engine.create_app()
    app.get("/health")(engine.log.clear)
    with listen(host, port) as listener:
        async with serving(app, listener):
            await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
