"""What clients have saved. `tinker://MODEL/KIND/NAME` is the folder `MODEL/KIND/NAME` among the run's weights."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from longrein.runtime.checksums import seal, verify
from longrein.runtime.files import atomically, read_record, remove, write_record
from longrein.types.errors import LongreinError, RequestError

FORMAT = 1
CheckpointKind = Literal["weights", "sampler_weights"]
"""Tinker's two kinds: an adapter with its optimizer to train on from, and an adapter alone to sample from."""

_CHECKPOINT_FILE = "checkpoint.json"
_MODEL_FILE = "model.json"
_NAME = re.compile(r"\w[\w.:=+@-]{0,199}", re.ASCII)
_PATH = re.compile(rf"tinker://({_NAME.pattern}/(?:weights|sampler_weights)/{_NAME.pattern})", re.ASCII)
_SAVED_BY = {"weights": "save_state", "sampler_weights": "save_weights_for_sampler"}


class AdapterSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The rank of a LoRA adapter, and the parts of the model that it adapts."""

    rank: int
    train_attn: bool
    train_mlp: bool
    train_unembed: bool


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The stored description of a client's model, which Tinker calls a training run."""

    id: str
    spec: AdapterSpec = msgspec.field(name="shape")
    base_fingerprint: str = msgspec.field(name="base")
    created: datetime
    user_metadata: dict[str, Any] | None = None
    format: int = FORMAT


class TinkerCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """The stored description of one save."""

    model_id: str = msgspec.field(name="model")
    kind: CheckpointKind
    name: str
    time: datetime
    expires: datetime | None = None
    user_metadata: dict[str, str] | None = None
    format: int = FORMAT
    checksums: dict[str, str] = {}
    """The checksum of every other file in its folder. Earlier releases wrote none."""

    @property
    def path(self) -> str:
        """The `tinker://` path by which clients name it."""
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"


_RecordT = TypeVar("_RecordT", ModelRecord, TinkerCheckpoint)


def now() -> datetime:
    """Return the present time in UTC."""
    return datetime.now(UTC)


def expiry(ttl_seconds: int | None) -> datetime | None:
    """Return when a checkpoint with this time to live expires, or None if it never does."""
    if ttl_seconds is None:
        return None
    if not 0 < ttl_seconds < 2**32:
        raise RequestError("ttl_seconds must be positive and under a century, or None to keep the checkpoint.")
    return now() + timedelta(seconds=ttl_seconds)


class TinkerCheckpoints:
    """The models and checkpoints on disk. Nothing is cached, so they outlive the server."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, path: str) -> Path:
        """Return the folder for a `tinker://` path, whether or not it exists. No path leads outside the root."""
        match = _PATH.fullmatch(path)
        if match is None:
            raise RequestError(
                f"{path[:300]!r} is not a checkpoint's path. A name has up to 200 letters, digits and _.:=+@- and "
                "starts with a letter or digit, as in tinker://MODEL_ID/sampler_weights/step-5."
            )
        return self._root / match[1]

    def find(self, path: str, kind: CheckpointKind | None = None) -> TinkerCheckpoint:
        """Read a checkpoint's record. Refuse one that is missing, or is not of the `kind` that is needed."""
        checkpoint = _read(self.folder(path) / _CHECKPOINT_FILE, TinkerCheckpoint, f"checkpoint {path}")
        if kind is not None and kind != checkpoint.kind:
            raise RequestError(f"{path} is from {_SAVED_BY[checkpoint.kind]}. This needs one from {_SAVED_BY[kind]}.")
        return checkpoint

    async def verified(self, path: str, kind: CheckpointKind) -> TinkerCheckpoint:
        """Find a checkpoint, and check each of its files against its checksum."""
        checkpoint = self.find(path, kind)
        fix = "Use another checkpoint, or restore this one from a copy."
        await asyncio.to_thread(verify, self.folder(path), checkpoint.checksums, fix)
        return checkpoint

    def listed(self, model_id: str | None = None) -> list[TinkerCheckpoint]:
        """Return the checkpoints of one model or of all, newest first."""
        model_folders = self.model(model_id).id if model_id else "*"
        files = self._root.glob(f"{model_folders}/*/[!.]*/{_CHECKPOINT_FILE}")  # A draft's name starts with a dot.
        checkpoints = [_read(file, TinkerCheckpoint, str(file)) for file in files]
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.time, reverse=True)

    @asynccontextmanager
    async def saving(self, checkpoint: TinkerCheckpoint, *, overwrite: bool = False) -> AsyncIterator[Path]:
        """Yield an empty folder to fill, which becomes the checkpoint if the block succeeds."""
        folder = self.folder(checkpoint.path)
        if folder.exists() and not overwrite:
            alternative = ", or pass overwrite=True" if checkpoint.kind == "weights" else ""
            raise RequestError(f"{checkpoint.path} exists already. Choose another name{alternative}.")
        with atomically(folder) as draft:
            draft.mkdir(parents=True)
            yield draft
            checksums = await asyncio.to_thread(seal, draft)
            write_record(draft / _CHECKPOINT_FILE, replace(checkpoint, checksums=checksums))

    def set_ttl(self, path: str, ttl_seconds: int | None) -> None:
        """Make a checkpoint expire so many seconds from now, or never."""
        checkpoint = replace(self.find(path), expires=expiry(ttl_seconds))
        write_record(self.folder(path) / _CHECKPOINT_FILE, checkpoint)

    def delete(self, path: str) -> None:
        """Delete a checkpoint. It is renamed first, so that half of one is never listed."""
        folder = self.folder(self.find(path).path)
        hidden = folder.rename(folder.with_name(f".{secrets.token_hex(8)}.partial"))
        remove(hidden)

    def add_model(self, record: ModelRecord) -> None:
        """Store a new model's record."""
        write_record(self._root / record.id / _MODEL_FILE, record)

    def model(self, model_id: str) -> ModelRecord:
        """Read a model's record."""
        if not _NAME.fullmatch(model_id):
            raise RequestError(f"{model_id[:300]!r} is not a training run's id.")
        return _read(self._root / model_id / _MODEL_FILE, ModelRecord, f"training run {model_id}")

    def models(self) -> list[ModelRecord]:
        """Return every model's record, newest first."""
        records = [self.model(file.parent.name) for file in self._root.glob(f"*/{_MODEL_FILE}")]
        return sorted(records, key=lambda record: record.created, reverse=True)


def _read(path: Path, record_type: type[_RecordT], what: str) -> _RecordT:
    try:
        return read_record(path, record_type, FORMAT)
    except FileNotFoundError:
        raise RequestError(f"This server has no {what}.", status=404) from None
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {path}: {error}. Move its folder away.") from error
