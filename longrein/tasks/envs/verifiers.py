"""Environments written for the `verifiers` package, unchanged. `verifiers_worker.py` runs them."""

import asyncio
import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
import uuid
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationInfo, field_validator
from uv import find_uv_bin

from longrein.config.base import MayHoldKeys, NamesFile, folder_of, resolve_path
from longrein.data.rows import Row
from longrein.runtime.temporary import temporary_folder
from longrein.tasks.envs.rollout import Completion, EnvRollout
from longrein.tasks.suite import TaskSuite
from longrein.tasks.task import Score, Task
from longrein.types.errors import Fault, LongreinError

_WORKER_SCRIPT = Path(__file__).with_name("verifiers_worker.py")
_LONGEST_LINE = 2**30
_MOST_REFUSALS = 100
"""The times that an environment may call again once the model has no turns left."""


class VerifiersTasks(TaskSuite):
    """Tasks of an environment that was written for the `verifiers` package.

    It runs unchanged, in a process of its own.
    """

    env: NamesFile[str]
    """The name of an installed environment, or the path of its module or package."""
    args: MayHoldKeys[dict[str, Any]] = {}
    """The arguments of its `load_environment`. For a taskset, the `[env]` table of verifiers."""
    split: Literal["train", "eval"] | None = None
    """The one to take of the two datasets that a `load_environment` has."""
    python: str | None = None
    """The Python in which `verifiers` and the environment are installed. By default, Longrein's."""

    @field_validator("env")
    @classmethod
    def _path_or_name(cls, name: str, info: ValidationInfo) -> str:
        return str(resolve_path(name, info)) if name.endswith(".py") or name.startswith((".", "/", "~")) else name

    @field_validator("python")
    @classmethod
    def _anchor(cls, path: str | None, info: ValidationInfo) -> str | None:
        """Make the path absolute. Its links are not followed, as that would lead out of a virtual environment."""
        return path and str((folder_of(path, info) / Path(path).expanduser()).absolute())

    def load(self) -> list[Task]:
        """Start the environment's process, and make a task of each of its rows."""
        settings = self.model_dump_json(include={"env", "args", "split", "limit", "python"})
        worker = _running_worker(settings)
        name = Path(self.env.partition("@")[0]).stem
        prefix = f"{name}-{self.split}" if self.split else name
        tasks = []
        for index, row in enumerate(worker.rows):
            env = functools.partial(VerifiersRollout, settings, index, worker.digest_of(index))
            tasks.append(Task(id=f"{prefix}:{index}", prompt=_identity(row), metadata=row, env=env, source_name=name))
        return tasks

    def input_files(self) -> list[Path]:
        """Return the environment's module or package, if it is named by a path."""
        return [Path(self.env)] if Path(self.env).is_absolute() else []


class VerifiersRollout(EnvRollout):
    """One rollout in the worker process. The environment leads: each of its model calls is the next request."""

    def __init__(self, settings: str, index: int, digest: str) -> None:
        self._worker = _running_worker(settings)
        if index >= len(self._worker.rows) or self._worker.digest_of(index) != digest:
            raise Fault(
                "The environment had other tasks or other code when it was loaded again. Give its dataset a fixed "
                "seed, and install the same version on every machine."
            )
        self._index = index
        self._writer: asyncio.StreamWriter | None = None
        self._score = Score()

    async def start(self) -> None:
        """Connect to the worker, and wait for the first model call."""
        self._reader, self._writer = await asyncio.open_unix_connection(self._worker.socket, limit=_LONGEST_LINE)
        await self._exchange({"task": self._index})

    async def take_reply(self, completion: Completion) -> None:
        """Answer the waiting call, and wait for the next one or for the reward."""
        await self._exchange(completion)

    async def cut_short(self) -> None:
        """Refuse every further call, until the environment ends and gives its reward."""
        for _ in range(_MOST_REFUSALS):
            await self._exchange(None)
            if self.request is None:
                return
        raise RuntimeError("It goes on calling a model that has no turns or context left.")

    def score(self) -> Score:
        """Return the score, which is 0 until the rollout has ended."""
        return self._score

    async def close(self) -> None:
        """Hang up, which cancels the rollout if it still runs."""
        if self._writer is not None:
            self._writer.close()

    async def _exchange(self, message: Any) -> None:
        assert self._writer is not None
        self._writer.write(json.dumps(message).encode() + b"\n")
        line = b""
        with suppress(ConnectionError):
            line = await self._reader.readline()
        if not line:
            raise Fault(f"The process of the verifiers environment has ended. {self._worker.last_output()}")
        answer = json.loads(line)
        if "error" in answer:
            error_class = ValueError if answer["of_input"] else RuntimeError
            raise error_class(answer["error"])
        self.request = answer.get("request")
        if self.request is None:
            self._score = Score(answer["reward"], metrics=answer["metrics"])


class _VerifiersProcess:
    """A running `verifiers_worker.py`. It ends when this process does, as that closes its standard input."""

    def __init__(self, settings: str) -> None:
        table = json.loads(settings)
        python = table["python"] or sys.executable
        stack = ExitStack()
        folder = stack.enter_context(temporary_folder())
        weakref.finalize(self, stack.close)
        self._log = folder / "log"
        self.socket = folder / "socket"
        # verifiers starts its programs with uv, and would install one if it found none.
        path = os.pathsep.join([str(Path(python).parent), str(Path(find_uv_bin()).parent), os.environ.get("PATH", "")])
        try:
            with self._log.open("wb") as log:
                self.process = subprocess.Popen(
                    [python, "-P", _WORKER_SCRIPT, self.socket],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=os.environ | {"PATH": path, "VF_RUN_ID": uuid.uuid4().hex},
                    start_new_session=True,
                )
        except OSError as error:
            raise LongreinError(f"Cannot run {python}: {error.strerror}. Correct `python` beside `env`.") from error
        assert self.process.stdin is not None and self.process.stdout is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(settings.encode() + b"\n")
            self.process.stdin.flush()
        report = json.loads(self.process.stdout.readline() or "{}")
        if "rows" not in report:
            raise LongreinError(
                f"Cannot load the environment {table['env']}. {report.get('error') or self.last_output()}"
            )
        self.rows: list[Row] = report["rows"]
        self._code_digest: str = report["code"]

    def digest_of(self, index: int) -> str:
        """Hash a task and the code that scores it, so that a run notices when either has changed."""
        return hashlib.sha256(json.dumps([self._code_digest, self.rows[index]]).encode()).hexdigest()

    def last_output(self) -> str:
        return f"The end of its output:\n{self._log.read_bytes()[-1500:].decode(errors='replace')}"


_workers: dict[str, _VerifiersProcess] = {}
_starting = threading.Lock()


def _running_worker(settings: str) -> _VerifiersProcess:
    """Return the worker that all episodes of an environment share, and start it if it does not run."""
    with _starting:
        if settings not in _workers or _workers[settings].process.poll() is not None:
            _workers[settings] = _VerifiersProcess(settings)
        return _workers[settings]


def _identity(row: Row) -> str:
    """Return the text that tells two tasks apart. It is the whole row, as in Wordle every prompt is the same."""
    return json.dumps(row, sort_keys=True, ensure_ascii=False)
