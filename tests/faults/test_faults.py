"""The real loop under seeded faults. FAULTS, FAULT_SEED and the pattern FAULT_KINDS in the environment choose them."""

import errno
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest

from longrein.telemetry.metrics import MetricsFile
from longrein.trajectories.reader import Trajectories
from tests.support.commands import in_background, longrein, read_lines, survivors
from tests.support.witnessed_run import witness, write_config

FAULTS = int(os.environ.get("FAULTS", 200))
SEED = int(os.environ.get("FAULT_SEED", 0))
SETTINGS = ("engine.replicas=2", "engine.silence_timeout=10", "stall_timeout=90", "rollout.timeout=20")
MARKS = {"engine": "longrein.engines.builtin", "trainer": "longrein.trainer", "sandbox": "inside.supervisor"}


class Subject:
    """A run, and the operator who starts it again."""

    def __init__(self, folder, config, run):
        self.folder, self.config, self.run, self.rng = folder, config, run, random.Random(SEED)
        self._running = ExitStack()
        self._starts = 0

    def start(self):
        self.close()
        self._starts += 1
        env = {"TMPDIR": str(self.folder / "tmp")}
        log = self.folder / f"start-{self._starts}.log"
        self.command = self._running.enter_context(in_background("train", self.config, *SETTINGS, log=log, env=env))

    def close(self):
        self._running.close()

    def process(self, kind):
        if kind == "controller":
            return psutil.Process(self.command.process.pid)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            found = []
            for process in self.command.descendants():
                with suppress(psutil.Error):
                    words = process.cmdline()
                    if words and "bwrap" not in words[0] and MARKS[kind] in " ".join(words[:4]):
                        found.append(process)
            if found:
                return self.rng.choice(sorted(found, key=lambda process: process.pid))
        raise AssertionError(f"There is no {kind}.")

    def signal(self, kind, number):
        while True:
            with suppress(psutil.NoSuchProcess):
                (process := self.process(kind)).send_signal(number)
                return process

    def goes_on(self, steps=4):
        """Whether it takes so many more steps, past all that was sampled before, and has both engines. Or it stops."""

        def taken():
            return len(re.findall(r"^step +\d+/", self.command.log.read_text(), re.MULTILINE))

        wanted = taken() + steps
        deadline = time.monotonic() + 300
        while self.command.process.poll() is None:
            if taken() >= wanted and MetricsFile(self.run / "metrics.jsonl").read()[-1]["engine/serving"] == 2:
                return True
            assert time.monotonic() < deadline, f"It hangs:\n{self.command.log.read_text()[-3000:]}"
            time.sleep(0.3)
        return False

    def last_words(self):
        """Once it has stopped, with nothing left behind."""
        code = self.command.process.wait()
        log = self.command.log.read_text()
        assert not survivors(self.command.descendants(), 20)
        if code == -signal.SIGKILL:
            return "killed"
        if code == 128 + signal.SIGTERM:
            assert "Traceback" not in log and not list(self.run.glob("checkpoints/.*.partial")), log[-3000:]
            return "terminated"
        assert code == 1 and "Traceback" not in log and "Error: " in log, log[-3000:]
        return log[log.index("Error: ") :]


def kill(kind):
    return lambda subject: subject.signal(kind, signal.SIGKILL)


def freeze(kind):
    return lambda subject: subject.signal(kind, signal.SIGSTOP)


def suspend(kind, seconds):
    def fault(subject):
        process = subject.signal(kind, signal.SIGSTOP)
        time.sleep(seconds)
        with suppress(psutil.NoSuchProcess):
            process.resume()

    return fault


def fill_disk(subject):
    with (ballast := subject.run.parent / "ballast").open("wb", 0) as file:
        deadline = time.monotonic() + subject.rng.choice([0.3, 1, 5])
        while time.monotonic() < deadline:
            try:
                file.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
                time.sleep(0.01)
    ballast.unlink()


def corrupt_delta(subject):
    """The newest, which an engine that starts again then needs."""
    with max((subject.run / "weights/policy").glob("[0-9]*.delta")).open("r+b") as file:
        file.seek(subject.rng.randrange(file.seek(0, os.SEEK_END) - 8))
        file.write(subject.rng.randbytes(8))
    subject.signal("engine", signal.SIGKILL)


def damage_checkpoint(subject):
    """One of the newest's files is cut short, or has some bytes zeroed."""
    subject.signal("controller", signal.SIGKILL)
    subject.last_words()
    newest = max((subject.run / "checkpoints").glob("[0-9]*"))
    file = subject.rng.choice(sorted(path for path in newest.rglob("*") if path.is_file()))
    data = file.read_bytes()
    place = subject.rng.randrange(len(data))
    file.write_bytes(subject.rng.choice([data[:place], data[:place] + bytes(8) + data[place + 8 :]]))
    subject.start()


# Each with its weight, and the words that the run may stop with. With none it must heal.
KINDS = {
    "kill the controller": (kill("controller"), 3, "killed"),
    "terminate the controller": (lambda subject: subject.signal("controller", signal.SIGTERM), 1, "terminated"),
    "kill the trainer": (kill("trainer"), 3, "The trainer was killed by SIGKILL"),
    "kill an engine": (kill("engine"), 6, None),
    "kill a sandbox": (kill("sandbox"), 10, None),
    "suspend the controller for longer than an agent has": (suspend("controller", 25), 1, None),
    "suspend the trainer": (suspend("trainer", 2), 3, None),
    "suspend an engine": (suspend("engine", 2), 3, None),
    "suspend a sandbox": (suspend("sandbox", 2), 3, None),
    "freeze the trainer": (freeze("trainer"), 0.5, "Nothing has moved.* still (training|saving a checkpoint)"),
    "freeze an engine": (freeze("engine"), 2, None),
    "freeze a sandbox": (freeze("sandbox"), 0.5, r"Nothing has moved.* still waiting for episodes \(\d"),
    "cut an engine's streams": (lambda subject: subject.signal("engine", signal.SIGUSR1), 10, None),
    "fill the disk": (fill_disk, 3, "disk.* is full|No space left"),
    "corrupt a delta": (corrupt_delta, 4, None),
    "damage a checkpoint": (damage_checkpoint, 2, r"Cannot read .*checkpoints/\d+.*Move that checkpoint away"),
}


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.real(area="faults")
@pytest.mark.timeout(3 * 3600)
def test_each_fault_heals_or_is_named_and_none_breaks_a_promise(tiny_model, tmp_path, small_disk):
    (tmp_path / "tmp").mkdir()
    subject = Subject(tmp_path, write_config(tmp_path, tiny_model, run := small_disk / "run"), run)
    kinds = [name for name in KINDS if re.search(os.environ.get("FAULT_KINDS", ""), name)]
    drawn = subject.rng.choices(kinds, [KINDS[name][1] for name in kinds], k=FAULTS)
    endings = Counter()
    with witness(tmp_path) as delivered, ExitStack() as stack:
        stack.callback(subject.close)
        subject.start()
        assert subject.goes_on(8), subject.last_words()
        for number, name in enumerate([*subject.rng.sample(kinds, len(kinds)), *drawn][:FAULTS]):
            time.sleep(subject.rng.random())
            print(time.strftime("%X"), number, name, flush=True)
            fault, _, may_say = KINDS[name]
            fault(subject)
            endings[name, "healed" if (healed := subject.goes_on()) else "stopped"] += 1
            if not healed:
                words = subject.last_words()
                assert may_say and re.search(may_say, words, re.DOTALL), words
                if named := re.search(r"Cannot read (/\S*checkpoints/\d+)", words):
                    subprocess.run(["mv", named[1], tmp_path / f"damaged-{number}"], check=True)
                subject.start()
                assert subject.goes_on(), subject.last_words()
        assert subject.goes_on(30)  # Until the damaged deltas are past keeping, as the audit would name those.
        longrein("stop", run)
        assert subject.command.process.wait(120) == 0 and not survivors(subject.command.descendants(), 20)
    print(*(f"{name}: {count} {how}" for (name, how), count in sorted(endings.items())), sep="\n")

    with Trajectories.in_folder(run / "trajectories") as stored:
        episodes = list(stored.episodes())
        turns = {turn.call: turn for episode in episodes for turn in stored.tree(episode.id).turns}
    for reply, text in delivered.items():
        assert turns[reply.removeprefix("chatcmpl-")].reply.as_chat()["content"] == text
    rewards = [episode.outcome.reward for episode in episodes if episode.status == "finished"]
    trained = Counter(map(float, (tmp_path / "ledger").read_text().split()))
    steps = [line["step"] for line in read_lines(run / "metrics.jsonl")]
    print(
        f"{len(delivered)} delivered turns, {len(rewards)} scored episodes, {len(trained)} trained, {steps[-1]} steps"
    )
    assert min(rewards) >= 1 and trained.keys() <= set(rewards) and max(trained.values()) == 1
    assert len(delivered) >= 2 * len(rewards) > 4 * FAULTS and steps == sorted(set(steps))
    longrein("audit", run)
    assert not list(tmp_path.glob("tmp/longrein*")) and not list(run.rglob("*.partial"))
