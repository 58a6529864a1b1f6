"""Where everything is in a run's folder, and the record that says what the folder holds."""

import os
import secrets
import socket
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from longrein.runtime.files import atomically, read_record, read_text, remove, write_record
from longrein.runtime.moved_paths import Move
from longrein.types.errors import LongreinError, suggest
from longrein.types.turns import DEFAULT_POLICY

FORMAT = 1
ADMIN_KEY_VARIABLE = "LONGREIN_ADMIN_KEY"
Command = Literal["train", "eval", "serve", "sft", "reward", "replay", "tinker"]
SERVERS = ("serve", "tinker")
"""The commands that take no steps of their own."""
Server = Literal["gateway", "control"]


class RunRecord(msgspec.Struct, frozen=True):
    """`run.json`. One folder's episodes all come from the same model, template and history mode."""

    command: Command
    model: str
    chat_template: str
    """A hash of its source. The template itself is in `tokenizer/`."""
    history: Literal["sent", "sampled"]
    engine_dtypes: tuple[str, ...] = ()
    kv_kept: bool = False
    """Whether engines have ever kept their caches through an update."""
    logprobs_truncated: bool = False
    """Whether an engine has given logprobs from after top-p and top-k, as vLLM does."""
    format: int = FORMAT
    run_dir: str | None = None
    """Where the run was when `model` was written. For earlier releases, only the config says."""


class SecretDigests(msgspec.Struct, frozen=True):
    """`secrets.json`. For each setting, a salted digest of what `config.toml` leaves out of it."""

    salt: str = ""
    digests: dict[str, str] = {}
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path, policy: str | None = None) -> None:
        """With `policy`, as one of a config's `[policies]` sees it: what belongs to a model is that policy's own."""
        self.path, self.policy = path, policy
        own = path / "policies" / policy if policy else path
        self.config = path / "config.toml"
        self.secrets = path / "secrets.json"
        self.inputs = path / "inputs.json"
        self.metrics = path / "metrics.jsonl"
        self.timeline = path / "timeline.jsonl"
        self.trajectories = path / "trajectories"
        self.weights = path / "weights"
        self.checkpoints = path / "checkpoints"
        self.tokenizer = own / "tokenizer"
        self.model = own / "model"
        self.adapter = own / "adapter"
        self.logs = path / "logs" / (policy or "")
        self.profiles = path / "profiles" / (policy or "")
        self.evals = path / "evals"
        self.scratch = path / ".scratch" / (policy or "")
        self.record_file = own / ("policy.json" if policy else "run.json")

    @classmethod
    def existing(cls, path: Path) -> Self:
        run = cls(path)
        if not run.started:
            inside = sorted(record.parent for record in [*path.glob("*/run.json"), *run.evals.glob("*/run.json")])
            hint = f"Did you mean {inside[-1]}?" if inside else "Give the run_dir of a run."
            raise LongreinError(f"{path} is not a run folder: it has no run.json. {hint}")
        run.record()
        return run

    @property
    def name(self) -> str:
        """An evaluation's is that of the run it lies in, and its number."""
        path = self.path.resolve()
        return f"{path.parents[1].name}-eval-{path.name}" if path.parent.name == "evals" else path.name

    @property
    def run_dir(self) -> Path:
        """What a config calls it: the folder itself, or for an evaluation the run that it lies in."""
        path = self.path.resolve()
        return path.parents[1] if path.parent.name == "evals" and path.name.isdecimal() else path

    @property
    def policy_id(self) -> str:
        """What its turns and versions record."""
        return self.policy or DEFAULT_POLICY

    @property
    def has_policies(self) -> bool:
        return any(own.policy for own in self.policies().values())

    def of(self, policy: str | None) -> "RunFolder":
        return RunFolder(self.path, policy)

    def policies(self) -> dict[str, "RunFolder"]:
        """Those of its `[policies]`, or else the run itself, by their ids."""
        names = sorted(record.parent.name for record in self.path.glob("policies/*/policy.json"))
        return {name: self.of(name) for name in names} or {DEFAULT_POLICY: self}

    def choose(self, policy: str | None, setting: str) -> "RunFolder":
        """The one that a user names with `setting`, who need name none where there is only one."""
        policies = self.policies()
        if policy is None and len(policies) > 1:
            raise LongreinError(f"{self.path} has the policies {', '.join(policies)}. Name one with {setting}.")
        if policy is not None and policy not in policies:
            raise LongreinError(f"{self.path} has no policy {policy!r}. {suggest(policy, list(policies))}")
        return policies[policy or min(policies)]

    @property
    def started(self) -> bool:
        return self.record_file.exists()

    def record(self) -> RunRecord:
        """If the project was moved or copied, with the model in its new place."""
        record = self._stored_record()
        return replace(record, model=self.move().applied(record.model))

    def move(self) -> Move:
        """From where the run was last used to where it is."""
        old = self._stored_record().run_dir or self._stored_settings().get("run_dir")
        return Move(Path(old or self.run_dir), self.run_dir)

    def _stored_record(self) -> RunRecord:
        try:
            return read_record(self.record_file, RunRecord, FORMAT)
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(f"Cannot read {self.record_file}: {error}. Restore it from a copy.") from error

    def write_record(self, record: RunRecord) -> None:
        write_record(self.record_file, replace(record, run_dir=str(self.run_dir)))

    def settings(self) -> dict[str, Any]:
        """The stored config, with its paths as they are after any move of the project. A server has none."""
        if "run_dir" not in (table := self._stored_settings()):
            return table
        return {**Move(Path(table["run_dir"]), self.run_dir).applied(table), "run_dir": str(self.run_dir)}

    def _stored_settings(self) -> dict[str, Any]:
        try:
            return tomllib.loads(read_text(self.config, "run's config")) if self.config.exists() else {}
        except tomllib.TOMLDecodeError as error:
            raise LongreinError(f"Cannot read {self.config}: {error}") from error

    def secret_digests(self) -> SecretDigests:
        try:
            return read_record(self.secrets, SecretDigests, FORMAT) if self.secrets.exists() else SecretDigests()
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(f"Cannot read {self.secrets}: {error}. Delete it to go on without it.") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for one command, with an empty `scratch`."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout as error:
            raise LongreinError(f"Another command is using {self.path}. Stop it, or use another folder.") from error
        except OSError as error:
            raise LongreinError(f"Cannot write to the run folder {self.path}: {error.strerror}.") from error
        try:
            remove(self.scratch)
            self.scratch.mkdir()
            yield
        finally:
            remove(self.scratch)
            if not self.started:  # The command was refused, and the folder is not ours.
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def announce(self, url: str, server: Server = "gateway") -> None:
        """Lets programs on this machine find it, for as long as the folder is locked."""
        with atomically(self.scratch / f"{server}.url") as draft:
            draft.write_text(url)

    def gateway_url(self) -> str | None:
        return self.announced("gateway")

    def announced(self, server: Server) -> str | None:
        try:
            url = (self.scratch / f"{server}.url").read_text()
            address = urlsplit(url)
            socket.create_connection((address.hostname, address.port or 80), 5).close()  # `kill -9` leaves the file.
        except OSError:
            return None
        return url

    def admin_key(self) -> str:
        if key := os.environ.get(ADMIN_KEY_VARIABLE):
            return key
        path = self.path / "admin.key"
        if not path.exists():
            with atomically(path, private=True) as draft:
                draft.write_text(f"lr-admin-{secrets.token_urlsafe(24)}\n")
        return path.read_text().strip()
