"""Measuring the memory that a sandbox holds, for providers that have no cgroup to count it."""

import os

_UNNAMED = (b"/dev/zero", b"[anon_shmem:", b"/memfd:")
"""How the kernel labels the mappings of shared memory that lies in no folder."""


def exceeds(limit: int, memory_folders: list[str]) -> bool:
    """Say whether the processes, their shared memory and the files in these folders take more than `limit` bytes."""
    used = _system_v_bytes()
    for folder in memory_folders:
        disk = os.statvfs(folder)
        used += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    memory_files: dict[int, int] = {}
    shared_by_pid: dict[str, int] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        sizes = _resident_bytes(pid)
        used += sizes[b"RssAnon:"] + sizes[b"VmSwap:"]
        if sizes[b"RssShmem:"]:
            shared_by_pid[pid] = sizes[b"RssShmem:"]
        memory_files |= _open_memory_files(pid)
    used += sum(memory_files.values())
    if used + sum(shared_by_pid.values()) <= limit:  # This counts some pages many times, but is far quicker to read.
        return False
    for pid, shared in shared_by_pid.items():
        try:
            used += _share_of_unnamed_mappings(pid, memory_files)
        except PermissionError:  # The process has made itself unreadable.
            used += shared
        except OSError:  # It has ended.
            pass
    return used > limit


def _resident_bytes(pid: str) -> dict[bytes, int]:
    """Read a process's private, swapped and shared bytes, by the kernel's labels for them."""
    sizes = dict.fromkeys([b"RssAnon:", b"VmSwap:", b"RssShmem:"], 0)
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            for line in file:
                words = line.split()
                if words and words[0] in sizes:
                    sizes[words[0]] = int(words[1]) * 1024
    except OSError:  # It has ended.
        pass
    return sizes


def _system_v_bytes() -> int:
    """Add up the `shmget` segments, which hold memory even when no process has them attached."""
    try:
        with open("/proc/sysvipc/shm") as file:
            columns, *segments = map(str.split, file)
        resident = columns.index("rss")
        swapped = columns.index("swap")
        return sum(int(segment[resident]) + int(segment[swapped]) for segment in segments)
    except (OSError, ValueError):
        return 0


def _open_memory_files(pid: str) -> dict[int, int]:
    """Give the size of each file from `memfd_create` that the process has open, by its inode."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return {}
    sizes = {}
    for descriptor in descriptors:
        link = f"/proc/{pid}/fd/{descriptor}"
        try:
            if os.readlink(link).startswith("/memfd:"):
                status = os.stat(link)
                sizes[status.st_ino] = status.st_blocks * 512
        except OSError:
            continue
    return sizes


def _share_of_unnamed_mappings(pid: str, counted_inodes: dict[int, int]) -> int:
    """Give the process's share of its anonymous shared pages. Each is divided among the processes that use it."""
    total = 0
    mapping_counts = False
    with open(f"/proc/{pid}/smaps", "rb") as file:
        for line in file:
            words = line.split()
            if not words[0].endswith(b":"):  # A mapping begins: addresses, rights, offset, device, inode and label.
                is_unnamed = len(words) > 5 and words[5].startswith(_UNNAMED)
                mapping_counts = is_unnamed and int(words[4]) not in counted_inodes
            elif mapping_counts and words[0] == b"Pss:":
                total += int(words[1]) * 1024
    return total
