"""Where everything is in a run's folder, and the record that says what the folder holds."""

import os
import secrets
import socket
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from longrein.runtime.files import atomically, read_record, read_text, remove, write_record
from longrein.runtime.moved_paths import Move
from longrein.runtime.scratch import keeps_own_scratch, scratch_disk
from longrein.runtime.temporary import temporary_folder
from longrein.types.errors import LongreinError, suggest
from longrein.types.turns import DEFAULT_POLICY, PolicyId

FORMAT = 1
ADMIN_KEY_VARIABLE = "LONGREIN_ADMIN_KEY"
RunCommand = Literal["train", "eval", "serve", "sft", "reward", "replay", "tinker"]
SERVERS = ("serve", "tinker")
"""The commands that take no steps of their own."""
AnnouncedServer = Literal["gateway", "control"]


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `run.json`, and of each named policy's `policy.json`.

    The episodes of one policy all come from the same model, template and history mode.
    """

    command: RunCommand
    model: str
    """The model's hub name or folder. The `run.json` of a run with `[policies]` has the policies' names here."""
    chat_template: str
    """A hash of the template's source. The template itself is in `tokenizer/`."""
    history: Literal["sent", "sampled"]
    engine_dtypes: tuple[str, ...] = ()
    kv_kept: bool = False
    """True if engines have ever kept their caches through an update."""
    logprobs_truncated: bool = False
    """True if an engine has given logprobs from after top-p and top-k, as vLLM does."""
    format: int = FORMAT
    run_dir: str | None = None
    """The run's place when `model` was written. For earlier releases, only the config says."""


class SecretDigests(msgspec.Struct, frozen=True):
    """The contents of `secrets.json`: for each setting, a salted digest of what `config.toml` leaves out of it."""

    salt: str = ""
    digests: dict[str, str] = {}
    format: int = FORMAT


class RunFolder:
    """The files that belong to a run as a whole. `policy()` gives those that belong to one model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.config = path / "config.toml"
        self.secrets = path / "secrets.json"
        self.inputs = path / "inputs.json"
        self.metrics = path / "metrics.jsonl"
        self.timeline = path / "timeline.jsonl"
        self.trajectories = path / "trajectories"
        self.weights = path / "weights"
        self.checkpoints = path / "checkpoints"
        self.named_policies = path / "policies"
        self.logs = path / "logs"
        self.evals = path / "evals"
        self.scratch = path / ".scratch"
        self.local_scratch = self.scratch / "local"
        """The part of `scratch` for large copies. It is a link to another disk if the run's is not a local one."""

    @classmethod
    def existing(cls, path: Path) -> Self:
        """Open a folder that a user has named, and refuse one that holds no readable run."""
        run = cls(path)
        if not run.started:
            inner_runs = sorted(record.parent for record in [*path.glob("*/run.json"), *run.evals.glob("*/run.json")])
            hint = f"Did you mean {inner_runs[-1]}?" if inner_runs else "Give the run_dir of a run."
            raise LongreinError(f"{path} is not a run folder: it has no run.json. {hint}")
        run.record()
        return run

    @property
    def name(self) -> str:
        """The run's name in dashboards. An evaluation has that of the run it lies in, and its number."""
        path = self.path.resolve()
        if path.parent.name == "evals":
            return f"{path.parents[1].name}-eval-{path.name}"
        return path.name

    @property
    def run_dir(self) -> Path:
        """The config's `run_dir`: the folder itself, or for an evaluation the run that it lies in."""
        path = self.path.resolve()
        if path.parent.name == "evals" and path.name.isdecimal():
            return path.parents[1]
        return path

    @property
    def started(self) -> bool:
        """True once a command has taken the folder."""
        return self.record_file.exists()

    @property
    def names_policies(self) -> bool:
        """True if the run's config has a `[policies]` table, even one with a single entry."""
        return bool(self._policy_names())

    def policy(self, policy_id: PolicyId = DEFAULT_POLICY) -> "PolicyFolder":
        """Return one policy's part of the folder."""
        return PolicyFolder(run=self, id=policy_id, named=self.names_policies)

    def policies(self) -> dict[PolicyId, "PolicyFolder"]:
        """Return every policy's part of the folder."""
        return {policy_id: self.policy(policy_id) for policy_id in self._policy_names() or [DEFAULT_POLICY]}

    def choose_policy(self, policy_id: PolicyId | None, setting: str) -> "PolicyFolder":
        """Return the policy that a user has named with `setting`, which they may leave out if there is only one."""
        policies = self.policies()
        if policy_id is None:
            if len(policies) > 1:
                raise LongreinError(f"{self.path} has the policies {', '.join(policies)}. Name one with {setting}.")
            [only_policy] = policies.values()
            return only_policy
        if policy_id not in policies:
            raise LongreinError(f"{self.path} has no policy {policy_id!r}. {suggest(policy_id, list(policies))}")
        return policies[policy_id]

    def _policy_names(self) -> list[str]:
        return sorted(record.parent.name for record in self.named_policies.glob("*/policy.json"))

    def record(self) -> RunRecord:
        """Read `run.json`. If the project was moved or copied, the model is named by its new place."""
        return _read_moved_record(self, self.record_file)

    def write_record(self, record: RunRecord) -> None:
        """Write `run.json`."""
        write_record(self.record_file, replace(record, run_dir=str(self.run_dir)))

    def move(self) -> Move:
        """Return the move from where the run was last used to where it is now."""
        return _move_since(self, _read_stored_record(self.record_file))

    def settings(self) -> dict[str, Any]:
        """Read the stored config, with its paths as they are after any move of the project. A server has none."""
        table = _read_stored_settings(self)
        if "run_dir" not in table:
            return table
        move = Move(Path(table["run_dir"]), self.run_dir)
        return {**move.applied(table), "run_dir": str(self.run_dir)}

    def checkpoint_steps(self) -> list[int]:
        """List the steps that have a whole checkpoint, oldest first."""
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def secret_digests(self) -> SecretDigests:
        """Read `secrets.json`, which a run whose config had no keys lacks."""
        if not self.secrets.exists():
            return SecretDigests()
        try:
            return read_record(self.secrets, SecretDigests, FORMAT)
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(f"Cannot read {self.secrets}: {error}. Delete it to go on without it.") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one command, with an empty `scratch`."""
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
            with ExitStack() as stack:
                if not keeps_own_scratch(self.path):
                    self.local_scratch.symlink_to(stack.enter_context(temporary_folder(scratch_disk())))
                yield
        finally:
            remove(self.scratch)
            if not self.started:  # The command was refused, and the folder is not ours.
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def announce(self, url: str, server: AnnouncedServer = "gateway") -> None:
        """Let programs on this machine find a server of the run, for as long as the folder is locked."""
        with atomically(self.scratch / f"{server}.url") as draft:
            draft.write_text(url)

    def announced(self, server: AnnouncedServer) -> str | None:
        """Return the URL of a server of the run, or None if none listens there now."""
        try:
            url = (self.scratch / f"{server}.url").read_text()
            address = urlsplit(url)
            socket.create_connection((address.hostname, address.port or 80), 5).close()  # `kill -9` leaves the file.
        except OSError:
            return None
        return url

    def gateway_url(self) -> str | None:
        """Return the URL of the run's gateway, or None if the run is not live."""
        return self.announced("gateway")

    def admin_key(self) -> str:
        """Return the key for the admin routes: the environment's, or else the folder's, which is made on first use."""
        if key := os.environ.get(ADMIN_KEY_VARIABLE):
            return key
        path = self.path / "admin.key"
        if not path.exists():
            with atomically(path, private=True) as draft:
                draft.write_text(f"lr-admin-{secrets.token_urlsafe(24)}\n")
        return path.read_text().strip()


@dataclass(frozen=True, kw_only=True)
class PolicyFolder:
    """The files of a run that belong to one policy.

    Every run has policies, keyed by id. A config without `[policies]` has one, whose id is "policy". The two kinds
    differ only in how they are stored: a named policy gets a folder of its own (`subfolder`) and a prefix for its
    metrics (`telemetry.metrics.metric_key`). The id cannot tell them apart, since a user may name a policy "policy".
    """

    run: RunFolder
    id: PolicyId
    named: bool
    """True if it is an entry of the config's `[policies]` table."""

    def subfolder(self, parent: Path) -> Path:
        """Return the policy's part of a folder that all policies share, such as `logs/` or a checkpoint."""
        return parent / self.id if self.named else parent

    @property
    def path(self) -> Path:
        """The folder of its record, its tokenizer and its trained model."""
        return self.run.named_policies / self.id if self.named else self.run.path

    @property
    def record_file(self) -> Path:
        """The file that records the policy's model."""
        return self.path / "policy.json" if self.named else self.run.record_file

    @property
    def tokenizer(self) -> Path:
        """The folder of its tokenizer and chat template."""
        return self.path / "tokenizer"

    @property
    def model(self) -> Path:
        """The folder of its trained model."""
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        """The folder of its trained LoRA adapter."""
        return self.path / "adapter"

    @property
    def logs(self) -> Path:
        """The folder of its processes' logs."""
        return self.subfolder(self.run.logs)

    @property
    def profiles(self) -> Path:
        """The folder of its trainer's profiles."""
        return self.subfolder(self.run.path / "profiles")

    @property
    def scratch(self) -> Path:
        """The folder of its temporary files, such as its engines' and its trainer's copies of the weights."""
        return self.subfolder(self.run.local_scratch)

    @property
    def config_prefix(self) -> str:
        """What the dotted keys of its settings begin with, such as "policies.lead."."""
        return f"policies.{self.id}." if self.named else ""

    @property
    def turn_filter(self) -> PolicyId | None:
        """The id that picks its turns for a report, or None if all the run's turns are its own.

        Without `[policies]`, those include the turns of a hosted model and of Tinker's samplers, which have other ids.
        """
        return self.id if self.named else None

    def settings(self) -> dict[str, Any]:
        """Read the run's stored config, with this policy's own model, engine and trainer at the top level."""
        settings = self.run.settings()
        policy_settings: dict[str, Any] = settings.get("policies", {}).get(self.id, {})
        return settings | policy_settings

    def record(self) -> RunRecord:
        """Read the policy's record. If the project was moved or copied, the model is named by its new place."""
        return _read_moved_record(self.run, self.record_file)

    def write_record(self, record: RunRecord) -> None:
        """Write the policy's record."""
        write_record(self.record_file, replace(record, run_dir=str(self.run.run_dir)))

    def move(self) -> Move:
        """Return the move from where the policy's record was last written to where the run is now."""
        return _move_since(self.run, _read_stored_record(self.record_file))


def _read_stored_record(path: Path) -> RunRecord:
    try:
        return read_record(path, RunRecord, FORMAT)
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def _read_moved_record(run: RunFolder, path: Path) -> RunRecord:
    record = _read_stored_record(path)
    return replace(record, model=_move_since(run, record).applied(record.model))


def _move_since(run: RunFolder, record: RunRecord) -> Move:
    old_run_dir = record.run_dir or _read_stored_settings(run).get("run_dir") or run.run_dir
    return Move(Path(old_run_dir), run.run_dir)


def _read_stored_settings(run: RunFolder) -> dict[str, Any]:
    if not run.config.exists():
        return {}
    try:
        return tomllib.loads(read_text(run.config, "run's config"))
    except tomllib.TOMLDecodeError as error:
        raise LongreinError(f"Cannot read {run.config}: {error}") from error
