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

from longrein.runtime.checksums import seal, verify
from longrein.runtime.files import atomically, read_record, remove, write_record
from longrein.types.errors import LongreinError, RequestError

FORMAT = 1
Kind = Literal["weights", "sampler_weights"]
_NAME = re.compile(r"\w[\w.:=+@-]{0,199}", re.ASCII)
_PATH = re.compile(rf"tinker://({_NAME.pattern}/(?:weights|sampler_weights)/{_NAME.pattern})", re.ASCII)
_SAVED_BY = {"weights": "save_state", "sampler_weights": "save_weights_for_sampler"}


class AdapterSpec(msgspec.Struct, frozen=True):
    """Of an adapter."""

    rank: int
    train_attn: bool
    train_mlp: bool
    train_unembed: bool


class ModelRecord(msgspec.Struct, frozen=True):
    """`model.json`, of what Tinker calls a training run."""

    id: str
    shape: AdapterSpec
    base: str
    """The base model's fingerprint."""
    created: datetime
    user_metadata: dict[str, Any] | None = None
    format: int = FORMAT


class Checkpoint(msgspec.Struct, frozen=True):
    """`checkpoint.json`."""

    model: str
    kind: Kind
    name: str
    time: datetime
    expires: datetime | None = None
    user_metadata: dict[str, str] | None = None
    format: int = FORMAT
    checksums: dict[str, str] = {}
    """Of every other file in its folder. Earlier releases wrote none."""

    @property
    def path(self) -> str:
        return f"tinker://{self.model}/{self.kind}/{self.name}"


R = TypeVar("R", ModelRecord, Checkpoint)


def now() -> datetime:
    return datetime.now(UTC)


def expiry(seconds: int | None) -> datetime | None:
    if seconds is not None and not 0 < seconds < 2**32:
        raise RequestError("ttl_seconds must be positive and under a century, or None to keep the checkpoint.")
    return None if seconds is None else now() + timedelta(seconds=seconds)


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, path: str) -> Path:
        if not (match := _PATH.fullmatch(path)):
            raise RequestError(
                f"{path[:300]!r} is not a checkpoint's path. A name has up to 200 letters, digits and _.:=+@- and "
                "starts with a letter or digit, as in tinker://MODEL_ID/sampler_weights/step-5."
            )
        return self._root / match[1]

    def find(self, path: str, kind: Kind | None = None) -> Checkpoint:
        checkpoint = _read(self.folder(path) / "checkpoint.json", Checkpoint, f"checkpoint {path}")
        if kind not in (None, checkpoint.kind):
            raise RequestError(f"{path} is from {_SAVED_BY[checkpoint.kind]}. This needs one from {_SAVED_BY[kind]}.")
        return checkpoint

    async def verified(self, path: str, kind: Kind) -> Checkpoint:
        """Find a checkpoint, and check each of its files against its checksum."""
        checkpoint = self.find(path, kind)
        fix = "Use another checkpoint, or restore this one from a copy."
        await asyncio.to_thread(verify, self.folder(path), checkpoint.checksums, fix)
        return checkpoint

    def listed(self, model: str | None = None) -> list[Checkpoint]:
        """Newest first."""
        files = self._root.glob(f"{self.model(model).id if model else '*'}/*/[!.]*/checkpoint.json")
        return sorted((_read(file, Checkpoint, str(file)) for file in files), key=lambda each: each.time, reverse=True)

    @asynccontextmanager
    async def saving(self, checkpoint: Checkpoint, overwrite: bool = False) -> AsyncIterator[Path]:
        """Gives a folder to fill."""
        if (folder := self.folder(checkpoint.path)).exists() and not overwrite:
            other = ", or pass overwrite=True" if checkpoint.kind == "weights" else ""
            raise RequestError(f"{checkpoint.path} exists already. Choose another name{other}.")
        with atomically(folder) as draft:
            draft.mkdir(parents=True)
            yield draft
            checksums = await asyncio.to_thread(seal, draft)
            write_record(draft / "checkpoint.json", msgspec.structs.replace(checkpoint, checksums=checksums))

    def set_ttl(self, path: str, seconds: int | None) -> None:
        write_record(
            self.folder(path) / "checkpoint.json", msgspec.structs.replace(self.find(path), expires=expiry(seconds))
        )

    def delete(self, path: str) -> None:
        folder = self.folder(self.find(path).path)
        # Renamed first, so that no half of it is ever listed.
        remove(folder.rename(folder.with_name(f".{secrets.token_hex(8)}.partial")))

    def add_model(self, record: ModelRecord) -> None:
        write_record(self._root / record.id / "model.json", record)

    def model(self, model: str) -> ModelRecord:
        if not _NAME.fullmatch(model):
            raise RequestError(f"{model[:300]!r} is not a training run's id.")
        return _read(self._root / model / "model.json", ModelRecord, f"training run {model}")

    def models(self) -> list[ModelRecord]:
        """Newest first."""
        records = [self.model(file.parent.name) for file in self._root.glob("*/model.json")]
        return sorted(records, key=lambda each: each.created, reverse=True)


def _read(path: Path, shape: type[R], what: str) -> R:
    try:
        return read_record(path, shape, FORMAT)
    except FileNotFoundError:
        raise RequestError(f"This server has no {what}.", status=404) from None
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {path}: {error}. Move its folder away.") from error
