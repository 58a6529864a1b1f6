"""Files at an fsspec URL, which is how large ones pass between machines. Each call blocks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from longrein.redaction.key_patterns import HIDDEN, KeyContext, cleaned
from longrein.types.errors import LongreinError

_logins: dict[str, str] = {}
"""The start of each URL with a password that this process has used, up to its host, by its form without one."""


def without_password(url: str) -> str:
    """For a record. `with_password` undoes it."""
    login = "/".join(url.split("/")[:3])
    shown = cleaned(login, KeyContext.PLAIN)
    _logins[shown] = login
    return shown + url.removeprefix(login)


def with_password(url: str) -> str:
    """A recorded URL, with the password that this process has been given for that user and host, if any."""
    login = "/".join(url.split("/")[:3])
    return _logins.get(login, login) + url.removeprefix(login)


def upload(path: Path, url: str) -> None:
    with _opened(url, "write") as (system, place):
        system.makedirs(place.rpartition("/")[0], exist_ok=True)
        system.put_file(str(path), place)


def download(url: str, path: Path) -> None:
    with _opened(url, "read") as (system, place):
        path.parent.mkdir(parents=True, exist_ok=True)
        system.get_file(place, str(path))


def upload_folder(folder: Path, url: str) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        upload(path, f"{url}/{path.relative_to(folder)}")


def download_folder(url: str, folder: Path) -> None:
    with _opened(url, "list") as (system, place):
        system.invalidate_cache()
        if not (names := [name.removeprefix(place).lstrip("/") for name in system.find(place)]):
            raise FileNotFoundError("nothing is there")
    for name in names:
        download(f"{url}/{name}", folder / name)


def delete(url: str) -> None:
    with _opened(url, "delete") as (system, place), suppress(FileNotFoundError):
        system.rm(place, recursive=True)


@contextmanager
def _opened(url: str, verb: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    if HIDDEN in url:
        raise LongreinError(f"Cannot {verb} {url}, as a run does not store the password. Give it in cluster.storage.")
    shown = without_password(url)
    try:
        yield fsspec.url_to_fs(url)
    except Exception as error:  # Each kind of storage has errors of its own.
        raise LongreinError(f"Cannot {verb} {shown}: {type(error).__name__}: {error}") from error
