"""A run's `metrics.jsonl`: one flat object for each step."""

import json
import math
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Literal

import xxhash

from longrein.runtime.files import atomically
from longrein.runtime.run_folder import PolicyFolder
from longrein.types.errors import LongreinError
from longrein.types.turns import PolicyId

Metrics = dict[str, int | float]
_SUMMED = (
    "train/updates",
    "train/skipped_updates",
    "train/sampled_tokens",
    "train/computed_tokens",
    "train/tree_tokens",
    "weights/delta_bytes",
    "weights/resyncs",
    "engine/restarts",
    "engine/serving",
)
_LARGEST = (
    "train/episodes",
    "train/staleness_max",
    "train/logprob_gap_max",
    "time/train",
    "time/publish",
    "weights/pause_seconds",
)


def policy_key(policy_id: PolicyId, key: str) -> str:
    """Return what a line calls a figure of one of the `[policies]`."""
    return f"policy/{policy_id}/{key}"


def metric_key(policy: PolicyFolder, key: str) -> str:
    """Return what a line calls a figure of any policy. In a run without `[policies]`, that is the key itself."""
    return policy_key(policy.id, key) if policy.named else key


def source_key(source: str, key: str) -> str:
    """What a line calls a figure of one source of tasks, or of one held-out set."""
    return f"source/{source.replace('/', '.')}/{key}"


def split_key(key: str) -> tuple[dict[str, str], str]:
    """Whose figure it is, such as `{"policy": "clerk"}` or `{"source": "gsm8k"}`, and the ordinary key."""
    match key.split("/", 2):
        case ["policy" | "source" as kind, name, ordinary]:
            return {kind: name}, ordinary
    return {}, key


def by_owner(line: Metrics, kind: Literal["policy", "source"]) -> dict[str, Metrics]:
    """The figures of each policy or of each source, under their ordinary keys."""
    figures: dict[str, Metrics] = {}
    for key, value in line.items():
        owner, ordinary = split_key(key)
        if kind in owner:
            figures.setdefault(owner[kind], {})[ordinary] = value
    return figures


def combined(by_policy: Mapping[PolicyFolder, Metrics]) -> Metrics:
    """Each policy's figures, and the run's totals."""
    line = {metric_key(policy, key): value for policy, metrics in by_policy.items() for key, value in metrics.items()}
    for total, keys in ((sum, _SUMMED), (max, _LARGEST)):
        for key in keys:
            if values := [metrics[key] for metrics in by_policy.values() if key in metrics]:
                line[key] = total(values)
    return line


def evaluations(lines: Iterable[Metrics]) -> list[Metrics]:
    """Return the lines of the steps that had an evaluation."""
    return [line for line in lines if "eval/reward" in line or "eval/loss" in line]


def comparable(lines: Iterable[Metrics], like: Metrics | None = None) -> list[Metrics]:
    """The evaluations that had the same tasks, code and settings as `like`, which by default is the last one."""
    evaluated = evaluations(lines)
    if not evaluated:
        return []
    fingerprint = (like or evaluated[-1]).get("eval/fingerprint")
    return [line for line in evaluated if line.get("eval/fingerprint") == fingerprint]


def best_step(lines: Iterable[Metrics], among: Container[int] | None = None, like: Metrics | None = None) -> int | None:
    """Of the comparable evaluations, the first with the highest held-out reward, or the lowest held-out loss."""
    scores = {
        int(line["step"]): line["eval/reward"] if "eval/reward" in line else -line["eval/loss"]
        for line in comparable(lines, like)
        if among is None or line["step"] in among
    }
    return max(scores, key=scores.__getitem__, default=None)


class MetricsFile:
    """The lines stay plain JSON. A file beside them has each one's step and checksum, written just after it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksums = path.with_suffix(".checksums")

    def append(self, step: int, metrics: Metrics) -> Metrics:
        """Add a step's line with its checksum, and return the line."""
        line = {"step": step, **dict(sorted(metrics.items()))}
        text = json.dumps(line).encode()
        _append_line(self.path, text)
        _append_line(self._checksums, _entry(line, text))
        return line

    def read(self) -> list[Metrics]:
        """Raises if a line that was written is damaged or gone. Those of earlier releases have no checksum."""
        expected = _whole_lines(self._checksums)
        lines = []
        present = set()
        for number, text in enumerate(_whole_lines(self.path), 1):
            try:
                line = json.loads(text)
                present.add(_entry(line, text))
            except (ValueError, TypeError, KeyError) as error:
                raise LongreinError(
                    f"Line {number} of {self.path} is damaged. Restore the file from a copy. To go on without that "
                    f"line, delete it and {self._checksums.name}."
                ) from error
            lines.append(line)
        lost = [entry for entry in expected if entry not in present]
        if lost and lost[0] in _whole_lines(self._checksums):  # Or a resume has just rolled it back.
            step = lost[0].partition(b" ")[0].decode(errors="replace")
            raise LongreinError(
                f"{self.path} is damaged or cut short: the line of step {step} does not match its checksum, or is "
                f"gone. Restore the file from a copy. To go on with it as it is, delete {self._checksums.name}."
            )
        return lines

    def latest(self, up_to_step: float = math.inf) -> Metrics:
        """The last value of each key."""
        return {key: value for line in self.read() if line["step"] <= up_to_step for key, value in line.items()}

    def roll_back(self, step: int) -> None:
        """Moves the lines after `step` to a file of their own, since a resumed run takes those steps again."""
        kept = []
        for line in self.read():
            text = json.dumps(line).encode()
            if line["step"] <= step:
                kept.append((line, text))
            else:
                _append_line(self.path.with_suffix(".rolled-back.jsonl"), text)
        with atomically(self._checksums) as draft:
            draft.write_bytes(b"".join(_entry(line, text) + b"\n" for line, text in kept))
        with atomically(self.path) as draft:
            draft.write_bytes(b"".join(text + b"\n" for _, text in kept))


def _entry(line: Metrics, text: bytes) -> bytes:
    return f"{line['step']:d} {xxhash.xxh3_64_hexdigest(text)}".encode()


def _whole_lines(path: Path) -> list[bytes]:
    """Without the half of a last line that a crash can leave."""
    data = path.read_bytes() if path.exists() else b""
    return [line.strip() for line in data.split(b"\n")[:-1]]


def _append_line(path: Path, text: bytes) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # A crash has left half a line, which would spoil this one.
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        file.write(text + b"\n")
        file.flush()
        os.fsync(file.fileno())  # If the machine goes down, no checksum may outlast its line.
