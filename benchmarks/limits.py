"""What large requests cost the gateway, past its limits and below them."""

import asyncio
import http.client
import json
import random
import signal
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.support.report import Report
from longrein.models.files import ModelFiles
from longrein.runtime.http import listen, serving, url_of
from longrein.testing.scripted_engine import ScriptedEngine
from tests.support.commands import in_background
from tests.support.gateway import assistant, user
from tests.support.materials import Family

CONTEXT = 262_144
ROUNDS = 5
# Start-up leaves free memory on the heap, in which a small request would seem to cost nothing. SIGUSR1 gives it back.
WITH_TRIMMING = """
import ctypes, gc, signal
from longrein.cli.main import main
signal.signal(signal.SIGUSR1, lambda *_: (gc.collect(), ctypes.CDLL(None).malloc_trim(0), print("trimmed", flush=True)))
main()
"""


class Gateway:
    """`longrein serve` in a process of its own."""

    def __init__(self, running):
        self._running = running
        self._process = psutil.Process(running.process.pid)
        self._port = int(running.wait_for(r"http://127.0.0.1:(\d+)/v1")[1])

    def send(self, body, headers=()):
        """Returns the status, and the CPU seconds that the gateway took."""
        before = self._cpu_seconds()
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=300)
        connection.request("POST", "/v1/chat/completions", body.encode(), dict(headers))
        response = connection.getresponse()
        response.read()
        connection.close()
        return response.status, self._cpu_seconds() - before

    def resident_mb(self):
        """Also starts a new count of the peak."""
        self._process.send_signal(signal.SIGUSR1)
        self._running.wait_for("trimmed")
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")
        return self._process.memory_info().rss / 1e6

    def peak_mb(self):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def _cpu_seconds(self):
        """From the scheduler, which counts nanoseconds where `cpu_times` counts hundredths of a second."""
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


@contextmanager
def new_gateway(model, engine_url):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["--model", model, "--sglang", engine_url, "--port", 0, "--run-dir", Path(scratch, "run")]
        command = ["-c", WITH_TRIMMING, "serve", *arguments]
        with in_background(*command, program=sys.executable, log=Path(scratch, "log")) as running:
            gateway = Gateway(running)
            assert gateway.send(chat("Héllo " * 10_000))[0] == 200
            yield gateway


def chat(text, **fields):
    return json.dumps({"messages": [user(text)], **fields}, ensure_ascii=False)


def words(characters, letters="etaoinshrdlé"):
    """New words each time, so that no cache helps. With é, they take the tokenizer's slow path."""
    return "".join(random.choices(letters + "   ", k=characters))


def with_schema(values):
    schema = {"type": "object", "properties": {"choice": {"enum": "VALUES"}}}
    tool = {"type": "function", "function": {"name": "run", "description": words(20), "parameters": schema}}
    return chat("Hi", tools=[tool]).replace('"VALUES"', "[" + "[]," * values + "[]]")


def conversation(exchanges):
    messages = [message for _ in range(exchanges) for message in (user(words(10)), assistant(words(10)))]
    return json.dumps({"messages": [*messages, user("So")]})


PAST_THE_LIMITS = {
    "a 5 MB prompt": lambda: (chat(words(5_000_000)), {}),
    "a 2.4 MB prompt": lambda: (chat(words(2_400_000)), {}),
    "a 60 MB prompt with an emoji": lambda: (chat("🐎" + "a " * 30_000_000), {}),
    "the same with half of one": lambda: (chat("🐎HALF" + "a " * 30_000_000).replace("HALF", r"\ud83d"), {}),
    "a 45 MB body of empty lists": lambda: (with_schema(15_000_000), {}),
    "a 32 MiB header": lambda: (chat("Hi"), {"x-large": "a" * 32 * 2**20}),
}
BELOW_THE_LIMITS = {
    "ASCII text": lambda scale: chat(words(50_000 * scale, "etaoinshrdl")),
    "other text": lambda scale: chat(words(50_000 * scale)),
    "one word": lambda scale: chat(words(60_000 * scale).replace(" ", "")),
    "messages": lambda scale: conversation(1000 * scale),
    "a wide schema": lambda scale: with_schema(20_000 * scale),
}


def cost(model, engine_url, make_body, scale):
    """The median CPU seconds of a request, and the megabytes that the first adds at its peak."""
    with new_gateway(model, engine_url) as gateway:
        resident = gateway.resident_mb()
        answers = [gateway.send(make_body(scale))]
        added = gateway.peak_mb() - resident
        answers += [gateway.send(make_body(scale)) for _ in range(ROUNDS - 1)]
    statuses, seconds = zip(*answers, strict=True)
    assert set(statuses) == {200}, statuses
    return statistics.median(seconds), added


def measure(report, model, engine_url):
    with new_gateway(model, engine_url) as gateway:
        for name, make_request in PAST_THE_LIMITS.items():
            status, seconds = gateway.send(*make_request())
            assert 400 <= status < 500, (name, status)
            report.at_most(f"{name}: CPU seconds to a {status}", seconds, 2)
        assert gateway.send(chat("Hi"))[0] == 200
        report.at_most("the gateway's peak through all of those, in MB", gateway.peak_mb(), 950)
    for name, make_body in BELOW_THE_LIMITS.items():
        small_seconds, small_mb = cost(model, engine_url, make_body, 1)
        large_seconds, large_mb = cost(model, engine_url, make_body, 10)
        report.note(f"{name}: {small_seconds:.3f} to {large_seconds:.3f} s, {small_mb:.1f} to {large_mb:.1f} MB added")
        report.at_most(f"ten times {name}: time", large_seconds / small_seconds, 12)
        report.at_most(f"ten times {name}: memory", large_mb / small_mb, 12)


async def main(report, folder):
    model = Family.named("qwen3").write(folder, "qwen")
    ending = sorted(ModelFiles(model).eos_ids)[:1]
    engine = ScriptedEngine(lambda _: ending, str, context_length=CONTEXT)
    with listen("127.0.0.1", 0) as listener:
        async with serving(engine.create_app(), listener):
            await asyncio.to_thread(measure, report, model, url_of(listener))


if __name__ == "__main__":
    random.seed(0)
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(report, Path(scratch)))
    report.finish()
