"""The times at which a trainer's steps end, taken in the same way in Longrein's process and in a peer's."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from longrein import Callback

LAPS_FILE = "laps.jsonl"


@dataclass(frozen=True, kw_only=True)
class Elapsed:
    """Seconds on the clock, and seconds of CPU. Those are the whole machine's, so that every sandbox counts."""

    seconds: float
    cpu_seconds: float

    @classmethod
    def since_boot(cls):
        cpu = psutil.cpu_times()
        return cls(seconds=time.monotonic(), cpu_seconds=cpu.user + cpu.nice + cpu.system)

    def __sub__(self, other):
        return Elapsed(seconds=self.seconds - other.seconds, cpu_seconds=self.cpu_seconds - other.cpu_seconds)

    def __str__(self):
        return f"{self.seconds:.0f} s, with {self.cpu_seconds:.0f} s of CPU"


class Stopwatch:
    """Writes a line into a run's folder for each lap. The first lap is the start-up, and each other is a step."""

    def __init__(self, folder):
        self._path = Path(folder, LAPS_FILE)
        self._left_out = Elapsed(seconds=0, cpu_seconds=0)

    def lap(self):
        with self._path.open("a") as file:
            print(json.dumps(vars(Elapsed.since_boot() - self._left_out)), file=file)

    @contextmanager
    def paused(self):
        shown = Elapsed.since_boot() - self._left_out
        yield
        self._left_out = Elapsed.since_boot() - shown


class Laps(Callback):
    """Runs the stopwatch in `longrein train`."""

    def on_start(self, training):
        Stopwatch(training.run_dir).lap()

    def on_step(self, training):
        Stopwatch(training.run_dir).lap()
