"""verifiers' interception server with its training client, run in the peers' environment. It prints a URL and keys."""

import asyncio
import json
import sys

import uvloop
from renderers import Qwen3RendererConfig
from verifiers.v1.clients.client import ModelContext
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.session import RolloutSession
from verifiers.v1.task import TaskData
from verifiers.v1.trace import AgentInfo, Trace, TraceTask


async def main(engine, model, episodes):
    client = TrainClientConfig(
        base_url=f"{engine}/v1", api_key_var="ENGINE_KEY", renderer=Qwen3RendererConfig(), renderer_model_name=model
    )
    async with InterceptionServer() as server:
        keys = []
        for _ in range(int(episodes)):
            task = TraceTask(type="benchmark", data=TaskData.model_construct())
            trace = Trace.model_construct(task=task, agent=AgentInfo.model_construct(config=None))
            keys.append(server.register(RolloutSession(ctx=ModelContext("policy", client), trace=trace))[0])
        print("ready", json.dumps([server.base_url, keys]), flush=True)
        await asyncio.Future()


uvloop.run(main(*sys.argv[1:]))
