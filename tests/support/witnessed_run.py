"""A tiny run on real sandboxes that leaves evidence outside its own store.

Each agent tells a witness every reply that it got. An agent that ends well scores between 1 and 2, and no two score the
same. The trainer lists the rewards that it trains on.
"""

import json
import random
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import longrein
from longrein.engines.config import BuiltinEngine

AGENT = """
import http.client, json, os, socket, sys, time
messages = [{"role": "user", "content": sys.argv[1]}]
for turn in range(2):
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    body = json.dumps({"model": "policy", "messages": messages})
    connection.request("POST", "/v1/chat/completions", body, {"x-api-key": os.environ["OPENAI_API_KEY"]})
    reply = json.load(connection.getresponse())
    messages += [reply["choices"][0]["message"], {"role": "user", "content": "More."}]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as witness:
        witness.sendto(json.dumps([reply["id"], messages[-2]["content"]]).encode(), sys.argv[2])
    time.sleep(float(sys.argv[3]))
print("ended well")
"""
_ENGINE = """
import os, signal, socket, time, psutil
from longrein.engines.builtin.process import main
from longrein.engines.builtin.scheduler import Scheduler

def cut(*_):
    for connection in psutil.Process().net_connections():
        if connection.status == psutil.CONN_ESTABLISHED:
            with socket.socket(fileno=os.dup(connection.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)

class SlowScheduler(Scheduler):
    def step(self):
        time.sleep(0.03)
        super().step()

signal.signal(signal.SIGUSR1, cut)
main(SlowScheduler)
"""


class CuttableEngine(BuiltinEngine):
    """SIGUSR1 cuts its connections. It is slowed a little, so that replies are often under way."""

    def executable(self):
        return [sys.executable, "-c", _ENGINE]


class _Verifier:
    async def score(self, attempt):
        return longrein.Score((1 + random.SystemRandom().random()) * ("ended well" in attempt.harness.stdout))


class Tasks(longrein.TaskSuite):
    witness: Path

    def load(self):
        spec = longrein.SandboxSpec(mounts=(self.witness,))
        return [longrein.Task(f"task-{n}", f"task {n}", verifier=_Verifier(), sandbox=spec) for n in range(50)]


class Listed(longrein.Advantage):
    ledger: Path

    def __call__(self, rewards):
        with self.ledger.open("a") as file:
            file.write("".join(f"{reward!r}\n" for reward in rewards.tolist()))
        return rewards - rewards.mean()


def write_config(folder, model, run_dir, tool_seconds=0.1):
    (folder / "agent.py").write_text(AGENT)
    (folder / "run.toml").write_text(f"""
run_dir = "{run_dir}"
model = "{model}"
steps = 1_000_000
tasks = {{kind = "{__file__}:Tasks", witness = "{folder}/witness"}}
harness.command = ["{{python}}", "-S", "{{files}}/agent.py", "{{prompt}}", "{folder}/witness/sock", "{tool_seconds}"]
harness.files = ["agent.py"]
sandbox.kind = "bubblewrap"
engine = {{kind = "{__file__}:CuttableEngine", env.CUDA_VISIBLE_DEVICES = ""}}
rollout = {{groups_per_step = 2, group_size = 2, concurrency = 6, prepare_ahead = 2, max_tokens = 8}}

[trainer]
env.CUDA_VISIBLE_DEVICES = ""
advantage = {{kind = "{__file__}:Listed", ledger = "{folder}/ledger"}}
learning_rate = 1e-4
checkpoint_every = 2
keep_checkpoints = 3
snapshot_every = 10
""")
    return folder / "run.toml"


@contextmanager
def witness(folder):
    """Gives the replies that agents have got, by their ids."""
    (folder / "witness").mkdir(0o755)
    replies = {}
    ending = threading.Event()

    def listen():
        while not ending.is_set():
            with suppress(TimeoutError):
                replies.update([json.loads(server.recv(2**16))])

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(path := folder / "witness/sock"))
        path.chmod(0o666)
        server.settimeout(0.2)
        (thread := threading.Thread(target=listen)).start()
        try:
            yield replies
        finally:
            time.sleep(0.3)
            ending.set()
            thread.join()
