"""Reading files that people wrote, and writing files that are whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from longrein.types.errors import LongreinError

T = TypeVar("T")
_CHECKSUM = "record_checksum"


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 file, with or without a byte order mark. Every line ending becomes LF.

    `what` names the file's purpose in an error, such as "config file".
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LongreinError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise LongreinError(f"{path}, line {line}: this is not UTF-8. Save the {what} as UTF-8.") from error
    if "\0" in text[:2]:  # UTF-16 with no byte order mark can be valid UTF-8, with a NUL beside each letter.
        raise LongreinError(f"{path}, line 1: this is not UTF-8. Save the {what} as UTF-8.")
    return text


@contextmanager
def atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a path to build a file or folder at, which takes `path`'s place if the block succeeds.

    With `private`, it is a file that only its owner can read.
    """
    draft = path.with_name(f".{path.name}.partial")
    replaced = path.with_name(f".{path.name}.replaced.partial")
    remove(draft)
    try:
        if private:
            draft.touch(0o600)
        yield draft
        if draft.is_dir():
            remove(replaced)
            with suppress(FileNotFoundError):
                path.rename(replaced)  # Deleting it can take long, and is left until the new one is in its place.
        else:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
        remove(replaced)
    finally:
        remove(draft)


def cache_folder() -> Path:
    """Return the folder in which bundles and converted models are kept between runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longrein"
    return Path(os.environ.get("LONGREIN_CACHE") or default).resolve()


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Remove what `atomically` left anywhere under a folder when its process was killed."""
    for draft in list(folder.rglob(".*.partial")):
        remove(draft)


def write_record(path: Path, record: object, *, private: bool = False) -> None:
    """Write a JSON object, with a checksum of its own fields."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = msgspec.json.decode(msgspec.json.encode(record))
    encoded = msgspec.json.encode({_CHECKSUM: _checksum(fields), **fields})
    with atomically(path, private=private) as draft:
        draft.write_bytes(msgspec.json.format(encoded) + b"\n")


def read_record(path: Path, shape: type[T], known_format: int | None, *, earlier_formats: Sequence[int] = ()) -> T:
    """Read what `write_record` wrote, as an instance of `shape`.

    The format is checked first, as a later one may have other fields. The caller words the other errors, which are
    `OSError` and `msgspec.DecodeError`.
    """
    fields = msgspec.json.decode(path.read_bytes().decode(errors="replace"), type=dict)
    if fields.get("format") not in earlier_formats:
        check_format(fields.get("format"), known_format, path)
    checksum = fields.pop(_CHECKSUM, None)  # Earlier releases wrote none.
    if checksum is not None and checksum != _checksum(fields):
        raise msgspec.DecodeError(f"it does not match its {_CHECKSUM}")
    return msgspec.convert(fields, shape)


def _checksum(fields: dict[str, object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def check_format(stored: object, known: object, path: Path | str) -> None:
    """Refuse a stored file whose format version is not the one that this release reads."""
    if stored != known:
        raise LongreinError(
            f"{path} has format {stored}, and this Longrein reads format {known}. "
            "Open it with the release that wrote it, or a later one."
        )
