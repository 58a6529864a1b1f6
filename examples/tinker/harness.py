"""Trains the quickstart's shell agent, unmodified, from a Tinker loop."""

import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tinker

import longrein

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10
GROUPS = 6
GROUP_SIZE = 5
CHORES = Path(__file__).resolve().parents[1] / "chores"


def run_episode(task: dict, sampler: str) -> tuple[longrein.Episode, bool]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in task["files"].items():
            Path(folder, name).write_text(text)
        # The agent runs what the model writes, so it may change only its own folder.
        box = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--bind", folder, folder, "--unshare-pid"]
        with longrein.Episode(os.environ["TINKER_BASE_URL"], task=task["id"], model=sampler, temperature=1) as episode:
            agent = [sys.executable, CHORES / "agent.py", task["prompt"]]
            env = {"PATH": os.defpath, **episode.env}
            subprocess.run([*box, *agent], cwd=folder, env=env, stdout=subprocess.DEVNULL, check=True)
        solved = subprocess.run([*box, "sh", "-c", task["verifier"]], cwd=folder, capture_output=True).returncode == 0
        episode.finish(solved)
    return episode, solved


tasks = [json.loads(line) for line in (CHORES / "train.jsonl").read_text().splitlines()]
rng = random.Random(0)
with tinker.ServiceClient() as service, ThreadPoolExecutor(GROUPS * GROUP_SIZE) as agents:
    trainer = service.create_lora_training_client(MODEL, rank=16, seed=0).result()
    for step in range(STEPS):
        sampler = trainer.save_weights_for_sampler(f"step-{step}").result().path
        groups = [
            [agents.submit(run_episode, task, sampler) for _ in range(GROUP_SIZE)] for task in rng.sample(tasks, GROUPS)
        ]
        data = []
        means = []
        for group in ([future.result() for future in group] for group in groups):
            means.append(mean := sum(reward for _, reward in group) / GROUP_SIZE)
            data += [datum for episode, reward in group if reward != mean for datum in episode.datums(reward - mean)]
        if data:
            trainer.forward_backward(data, "importance_sampling").result()
            trainer.optim_step(tinker.AdamParams(learning_rate=4e-4)).result()
        print(f"step {step}: reward {sum(means) / GROUPS:.3f}", flush=True)
    print(trainer.save_weights_for_sampler("last").result().path)
