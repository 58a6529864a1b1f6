"""A real gateway in the test's own event loop, in front of a scripted engine."""

import asyncio
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai

from longrein.engines.clients.base import engine_session
from longrein.engines.router import Router
from longrein.gateway.client import GatewayClient
from longrein.gateway.completion import Gateway
from longrein.gateway.hosted_policy import HostedPolicy
from longrein.gateway.policies import NamedPolicies
from longrein.gateway.token_policy import TokenPolicy
from longrein.models.files import ModelFiles
from longrein.orchestrator.gateway_server import one_policy, running_gateway
from longrein.orchestrator.manifest import RunManifest
from longrein.orchestrator.run import Run
from longrein.runtime.http import listen, serving, url_of
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.chat_model import ChatModel
from tests.support.hooked_engine import HookedEngine

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For an SDK's client, which would otherwise take longer to load certificates than a test takes."""


@dataclass
class Rig:
    url: str
    run: RunFolder
    gateway: Gateway
    engine: HookedEngine
    session: aiohttp.ClientSession
    admin: GatewayClient
    replies: list
    """What the model says next: text, which gets an end-of-turn token, or exact ids."""

    @property
    def policy(self):
        return self.gateway.policies.listed[0]

    def encode(self, text):
        return self.policy.model.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self.policy.model.vocabulary.decode(list(ids))

    async def request(self, method, route, body=None, key=None, data=None):
        headers = {"authorization": f"Bearer {self.run.admin_key() if key is None else key}"}
        async with self.session.request(method, self.url + route, json=body, data=data, headers=headers) as reply:
            return reply.status, await (reply.json() if reply.content_type == "application/json" else reply.text())

    async def open(self, **settings):
        status, episode = await self.request("POST", "/episodes", settings)
        assert status == 200, episode
        return episode

    async def read(self, episode):
        status, record = await self.request("GET", f"/episodes/{episode['id']}")
        assert status == 200, record
        return record

    async def turns(self, episode):
        return (await self.read(episode))["turns"]

    def client(self, episode):
        http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
        return openai.AsyncOpenAI(
            base_url=episode["base_url"], api_key=episode["api_key"], max_retries=0, http_client=http
        )

    async def chat(self, episode, messages, **fields):
        body = {"model": "policy", "messages": messages, **fields}
        return await self.request("POST", "/v1/chat/completions", body, episode["api_key"])


@asynccontextmanager
async def gateway_rig(
    model_folder,
    run_dir,
    *,
    history="sent",
    any_key=False,
    policies=None,
    arguments=None,
    adjust_settings=None,
    **engine_settings,
):
    """`policies` names several, each with its model folder or its litellm name. One scripted engine answers for all."""
    files = ModelFiles(model_folder)
    run = RunFolder(run_dir)
    replies = []
    model = ChatModel.load(files, arguments=arguments)

    def script(_):
        reply = replies.pop(0) if replies else "hello"
        return [*rig.encode(reply), *files.eos_ids] if isinstance(reply, str) else reply

    engine = HookedEngine(script, model.vocabulary.decode, **engine_settings)
    async with AsyncExitStack() as stack:
        engine_port, port = (stack.enter_context(listen("127.0.0.1", 0)) for _ in range(2))
        await stack.enter_async_context(serving(engine.create_app(), engine_port))
        session = await stack.enter_async_context(engine_session())
        await stack.enter_async_context(
            Run.open(run, RunManifest.for_server("serve", str(model_folder), files, model, history))
        )
        engines = await Router.attach(session, "", sglang=[url_of(engine_port)])
        named = [
            HostedPolicy(id=name, name=name, litellm_model=source, context_length=2**20)
            if isinstance(source, str)
            else TokenPolicy(
                id=name, name=name, model=ChatModel.load(ModelFiles(source)), context_length=2**20, engines=engines
            )
            for name, source in (policies or {}).items()
        ]
        served = NamedPolicies(named) if named else one_policy(run, model, engines)
        gateway = await stack.enter_async_context(
            running_gateway(run, served, port, any_key=any_key, adjust_settings=adjust_settings)
        )
        admin = await stack.enter_async_context(GatewayClient(url_of(port), run.admin_key()))
        rig = Rig(url_of(port), run, gateway, engine, session, admin, replies)
        yield rig


def assert_trained_is_sampled(sequences, exchanges):
    """Promise 1, against the engine's own log: each exchange is trained once, after the ids that it saw."""
    unclaimed = [{i for i, on in enumerate(sequence["loss_mask"]) if on} for sequence in sequences]
    for exchange in exchanges:
        start = len(exchange.prompt)
        end = len(exchange.prompt) + len(exchange.output)
        holders = [
            places
            for sequence, places in zip(sequences, unclaimed, strict=True)
            if places >= set(range(start, end))
            and sequence["token_ids"][:end] == exchange.prompt + [sampled.token for sampled in exchange.output]
            and sequence["logprobs"][start:end] == [sampled.logprob for sampled in exchange.output]
            and sequence["versions"][start:end] == [int(sampled.version) for sampled in exchange.output]
        ]
        assert holders, "a reply that the engine gave is not trained as it was sampled"
        holders[0] -= set(range(start, end))
    assert not any(unclaimed), "a token is trained that the engine did not sample, or is trained twice"


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
