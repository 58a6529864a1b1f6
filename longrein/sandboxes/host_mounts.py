"""The host folders that a sandbox sees, with the run's private files covered."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from longrein.runtime.private_files import private_in
from longrein.runtime.temporary import temporary_folder


class HostMounts:
    """The mounts that show a task's folders, and put an empty file or folder over each private one that would show."""

    def __init__(self, provider_folders: Collection[str], private: Collection[Path]) -> None:
        """`provider_folders` are those that the provider itself shows in every sandbox."""
        self._private = private
        self._provider_folders = []
        for folder in map(Path, provider_folders):
            is_link = folder != folder.resolve()  # Such as /bin, which is a link in the sandbox too.
            if not is_link and any(folder in path.parents for path in private):
                self._provider_folders.append(folder)

    @contextmanager
    def for_task(self, task_folders: Collection[Path]) -> Iterator[dict[str, Path]]:
        """Give the host's path for each path inside, with a folder before what is mounted in it.

        The covers last as long as the block.
        """
        mounts = {folder: folder for folder in task_folders}
        to_cover = self._private_paths_shown(task_folders)
        if not to_cover:
            yield _in_order(mounts)
            return
        with temporary_folder() as scratch:
            for number, (inside, private_path) in enumerate(to_cover.items()):
                cover = scratch / f"cover-{number}"
                _make_cover(cover, private_path, task_folders)
                mounts.setdefault(inside, cover)
            yield _in_order(mounts)

    def _private_paths_shown(self, task_folders: Collection[Path]) -> dict[Path, Path]:
        """Find the private files and folders that would show, by their paths inside."""
        shown = {}
        for folder in (*self._provider_folders, *task_folders):
            real_folder = folder.resolve()
            for path in private_in(real_folder, self._private):
                if path.exists():
                    shown[folder / path.relative_to(real_folder)] = path
        return shown


def _make_cover(cover: Path, private_path: Path, task_folders: Collection[Path]) -> None:
    if not private_path.is_dir():
        cover.touch(0o644)
        return
    cover.mkdir(0o755)
    for folder in task_folders:
        if private_path in folder.parents:  # It needs a place to be mounted on.
            (cover / folder.relative_to(private_path)).mkdir(0o755, parents=True, exist_ok=True)


def _in_order(mounts: dict[Path, Path]) -> dict[str, Path]:
    return {str(inside): outside for inside, outside in sorted(mounts.items())}
