"""Copying a tree of files from one sandbox into another."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from longrein.sandboxes.base import MIB
from longrein.sandboxes.sandbox import Sandbox, SandboxError

_BATCH_BYTES = 8 * MIB


class TreeEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The file, folder, link or pipe at one path."""

    kind: Literal["file", "folder", "link", "pipe"]
    mode: int
    uid: int
    gid: int
    size: int
    modified: int
    """The mtime, in nanoseconds."""
    changed: int
    """The kernel's ctime, which no process can set. Two sandboxes agree on it only for a file of their image."""
    inode: int | None
    """The inode of a file that has several names. It is None for everything else."""
    target: str | None
    """The path that a link holds."""


FileTree = dict[str, TreeEntry]
"""The entries of a tree, by absolute path."""


class ResolvedPath(NamedTuple):
    """Where a path's links lead, and whether anything is there."""

    target: str
    exists: bool


class _FileSlice(NamedTuple):
    path: str
    offset: int
    length: int


async def list_tree(sandbox: Sandbox, roots: Sequence[str]) -> FileTree:
    """List what is at and under each root. Links are not followed, and sockets are left out."""
    reply = await sandbox.request("list_tree", roots=list(roots))
    return {path: TreeEntry(**entry) for path, entry in reply["entries"].items()}


async def resolve(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, ResolvedPath]:
    """Follow the links of each path."""
    reply = await sandbox.request("resolve", paths=list(paths))
    resolved = {}
    for path, (target, exists) in zip(paths, reply["targets"], strict=True):
        resolved[path] = ResolvedPath(target=target, exists=exists)
    return resolved


async def remove(sandbox: Sandbox, paths: Collection[str]) -> None:
    """Remove whatever is at these paths."""
    await sandbox.request("rebuild", removed=list(paths), made={})


async def copy_tree(
    source: Sandbox, target: Sandbox, entries: Mapping[str, TreeEntry], removed: Collection[str]
) -> None:
    """Remove some paths from `target`, and give it these entries of `source`, with their modes, owners and times."""
    made = {}
    sizes = {}
    first_name_of_inode: dict[int, str] = {}
    for path, entry in sorted(entries.items()):
        same_as = None
        if entry.inode is not None:
            same_as = first_name_of_inode.get(entry.inode)
            first_name_of_inode.setdefault(entry.inode, path)
        made[path] = msgspec.structs.asdict(entry) | {"same_as": same_as}
        if same_as is None:
            sizes[path] = entry.size
    if sum(sizes.values()) > (target.spec.disk_mb or 0) * MIB:  # A sparse file takes no room until it is copied.
        raise SandboxError(f"The files are larger than the sandbox's disk, {target.spec.disk_mb} MiB.")
    await target.request("rebuild", removed=list(removed), made=made)
    for batch in _batches(sizes):
        reply = await source.request("read_parts", parts=batch)
        await target.request("append_parts", paths=[part.path for part in batch], contents=reply["contents"])
    await target.request("set_attributes", entries=made)


def _batches(sizes: Mapping[str, int]) -> Iterator[list[_FileSlice]]:
    """Cut files into batches of about `_BATCH_BYTES`, so that a copy takes little memory."""
    batch: list[_FileSlice] = []
    batch_bytes = 0
    for path, size in sizes.items():
        for offset in range(0, size, _BATCH_BYTES):
            length = min(_BATCH_BYTES, size - offset)
            batch.append(_FileSlice(path=path, offset=offset, length=length))
            batch_bytes += length
            if batch_bytes >= _BATCH_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
    if batch:
        yield batch
