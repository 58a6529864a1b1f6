"""A tiny run with something of everything to watch: two turns, a user's spans and metric, and one fault."""

import json
import os

AGENT = """
import itertools

import aiohttp
import longrein

graded = itertools.count()


@longrein.span("look up", source="notes")
async def look_up():
    return "nothing found"


async def agent(task, base_url):
    messages = [{"role": "user", "content": task.prompt}]
    async with aiohttp.ClientSession() as session:
        for _ in range(2):
            body = {"model": "policy", "messages": messages, "max_tokens": 8}
            async with session.post(f"{base_url}/chat/completions", json=body) as reply:
                messages.append((await reply.json())["choices"][0]["message"])
            messages.append({"role": "user", "content": await look_up()})


def letters(attempt):
    if next(graded) == 5:
        raise longrein.Fault("The judge is away.")
    with longrein.span("count") as attributes:
        attributes["letters"] = count = sum("a" <= character <= "z" for character in attempt.replies[0])
    return longrein.Score(count / 8, metrics={"letters": count})
"""
NVIDIA_SMI = "#!/bin/sh\necho '0, GPU-0, A100, 75, 20000, 80000'\necho '1, GPU-1, A100, [N/A], 8000, 80000'\n"


def write_config(folder, model):
    (folder / "agent.py").write_text(AGENT)
    for name in ("train", "eval"):
        rows = [
            {"id": f"{name} {i}", "prompt": f"{name} {i}", "verifier": {"function": "agent.py:letters"}}
            for i in range(4)
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "watched.toml").write_text(f"""
run_dir = "{folder}/watched"
model = "{model}"
steps = 1000
tasks.source = "train.jsonl"
eval.tasks.source = "eval.jsonl"
harness.kind = "agent.py:agent"
engine.env.CUDA_VISIBLE_DEVICES = ""
rollout = {{groups_per_step = 2, group_size = 3}}
trainer = {{env.CUDA_VISIBLE_DEVICES = "", learning_rate = 1e-3, checkpoint_every = 1000}}
""")
    return folder / "watched.toml"


def with_gpus(folder):
    """An environment in which `nvidia-smi` is a stand-in that lists two."""
    (program := folder / "bin/nvidia-smi").parent.mkdir()
    program.write_text(NVIDIA_SMI)
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}
