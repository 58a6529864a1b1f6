"""What a tiny random model can be trained on with no sandbox."""

import random
import re
from dataclasses import replace

import aiohttp

from longrein import Step
from longrein.config.plugins import find


async def ask_once(task, base_url):
    request = {"messages": [{"role": "user", "content": task.prompt}], "max_tokens": 32}
    async with aiohttp.ClientSession() as session, session.post(f"{base_url}/chat/completions", json=request) as reply:
        reply.raise_for_status()
        await reply.read()  # A slow reply sends its headers first, and leaving then would abandon the call.


async def ask_twice(task, base_url):
    request = {"messages": [{"role": "user", "content": task.prompt}], "max_tokens": 16}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for _ in range(2):
            reply = await (await session.post(f"{base_url}/chat/completions", json=request)).json()
            request["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "the answer"}]


class Shout:
    """A reply succeeds if it opens with a capital or a digit, as a tenth of a random model's do."""

    def __init__(self, seed):
        self.words = " ".join([str(seed), *random.Random(seed).choices(["list", "the", "files", "tool", "name"], k=2)])

    def reset(self):
        return self.words

    def step(self, text):
        return Step(reward=float(bool(re.match("[A-Z0-9]", text))), done=True)


def __getattr__(name):
    """`negated_KIND` is that loss, with every advantage turned round."""
    if not name.startswith("negated_"):
        raise AttributeError(name)
    loss = find("longrein.losses", name.removeprefix("negated_"))

    def turned(method):
        return lambda self, logprobs, targets: method(self, logprobs, replace(targets, advantages=-targets.advantages))

    methods = {key: turned(getattr(loss, key)) for key in ["__call__", "survey"][: 1 + loss().surveys]}
    return type(name, (loss,), methods | {"__module__": __name__})


def write_config(folder, model):
    (folder / "toy.toml").write_text(f"""
run_dir = "{folder}/run"
model = "{model}"
steps = 20
tasks = {{kind = "env", env = "{__file__}:Shout", seeds = 200, part = [0, 0.8]}}
eval.tasks = {{kind = "env", env = "{__file__}:Shout", seeds = 200, part = [0.8, 1]}}
rollout = {{groups_per_step = 4, group_size = 8, max_tokens = 3}}
trainer.learning_rate = 3e-3
""")
    return folder / "toy.toml"
