"""Choosing the disk for copies of a model that every step rewrites, which a network file system would make slow."""

import os
import tempfile
from pathlib import Path

import psutil

from longrein.types.errors import LongreinError

SCRATCH_VARIABLE = "LONGREIN_SCRATCH"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "9p", "fuse.")
"""How their types begin. Object stores, GlusterFS and sshfs are mounted through FUSE."""


def scratch_disk() -> Path:
    """Return the folder that `LONGREIN_SCRATCH` names, or else the system's temporary folder."""
    named = os.environ.get(SCRATCH_VARIABLE)
    if not named:
        return Path(tempfile.gettempdir())
    folder = Path(named).expanduser().resolve()
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise LongreinError(f"{SCRATCH_VARIABLE} names {folder}, which is no folder that can be written. Create it.")
    return folder


def keeps_own_scratch(folder: Path) -> bool:
    """Return whether a run's scratch copies stay in its folder: if that is on a local disk, and no other is named."""
    return not os.environ.get(SCRATCH_VARIABLE) and not _file_system_of(folder).startswith(_NETWORK_FILE_SYSTEMS)


def _file_system_of(folder: Path) -> str:
    resolved = folder.resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[place] for place in (resolved, *resolved.parents) if place in types), "")
