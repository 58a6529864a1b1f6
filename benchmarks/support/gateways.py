"""Longrein's gateway and its two peers, each in a process of its own."""

import asyncio
import itertools
import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from uv import find_uv_bin

from longrein.runtime.http import listen
from longrein.sandboxes.bundles import RUNTIME
from tests.support.commands import LONGREIN, in_background
from tests.support.materials import cached

# The peers get the same event loop and HTTP parser as we use.
PEERS = ("rllm-model-gateway==0.1.0", "verifiers==0.4.0", "uvloop", "httptools")
_ENV = {"LONGREIN_ADMIN_KEY": "admin", "ENGINE_KEY": "none", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}


def peers_python():
    def build(folder):
        asyncio.run(RUNTIME.build())  # verifiers needs Python 3.12.
        subprocess.run(
            [find_uv_bin(), "venv", "-q", "--allow-existing", "-p", RUNTIME.folder / "bin/python", folder], check=True
        )
        subprocess.run([find_uv_bin(), "pip", "install", "-q", "--compile-bytecode", "-p", folder, *PEERS], check=True)

    return cached("peers", PEERS, build) / "bin/python"


class Gateway(ExitStack):
    def __init__(self, folder, session):
        super().__init__()
        self.folder = folder
        self.session = session
        folder.mkdir()

    async def launch(self, program, *arguments, ready):
        self.running = self.enter_context(in_background(*arguments, program=program, log=self.folder / "log", env=_ENV))
        return await asyncio.to_thread(self.running.wait_for, ready)

    def cpu_seconds(self):
        """Of all its threads, from the kernel's clock for that process."""
        return time.clock_gettime(~self.running.process.pid << 3 | 2)

    def resident_bytes(self):
        return psutil.Process(self.running.process.pid).memory_info().rss

    def peak_bytes(self):
        status = Path(f"/proc/{self.running.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


class Longrein(Gateway):
    async def start(self, engine, model, *flags):
        arguments = ["--model", model, "--sglang", engine, "--port", 0, "--run-dir", self.folder / "run", *flags]
        self.url = (await self.launch(LONGREIN, "serve", *arguments, ready=r"(http://\S+)/v1"))[1]
        return self

    async def open(self):
        async with self.session.post(f"{self.url}/episodes", headers={"authorization": "Bearer admin"}) as reply:
            episode = await reply.json()
        self.opened = episode["id"]
        return episode["base_url"], episode["api_key"]

    async def finish(self):
        url = f"{self.url}/episodes/{self.opened}/finish"
        admin = {"authorization": "Bearer admin"}
        async with self.session.post(url, json={"reward": 1}, headers=admin) as reply:
            reply.raise_for_status()

    def stored_bytes(self):
        return sum(path.stat().st_size for path in (self.folder / "run/trajectories").iterdir())


class Rllm(Gateway):
    async def start(self, python, engine):
        with listen("127.0.0.1", 0) as probe:
            port = probe.getsockname()[1]
        flags = ["--host", "127.0.0.1", "--port", port, "--worker", f"{engine}/v1", "--store", "sqlite"]
        await self.launch(
            python, "-m", "rllm_model_gateway", *flags, "--db-path", self.folder / "db", ready="running on"
        )
        self.urls = (f"http://127.0.0.1:{port}/sessions/s{i}/v1" for i in itertools.count())
        return self

    async def open(self):
        return next(self.urls), "none"


class Verifiers(Gateway):
    async def start(self, python, engine, model, episodes):
        script = Path(__file__).with_name("verifiers_server.py")
        self.url, self.keys = json.loads(
            (await self.launch(python, script, engine, model, episodes, ready="ready (.*)"))[1]
        )
        return self

    async def open(self):
        return f"{self.url}/v1", self.keys.pop()
