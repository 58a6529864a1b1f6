"""Temporary folders that a killed process has left."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from longrein.runtime.temporary import temporary_folder

HOLDER = """
import pathlib, sys
from longrein.runtime.temporary import temporary_folder
with temporary_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "file").touch()
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_killed_processs_folder_is_removed_and_those_of_others_are_not(tmp_path):
    (someone_elses := tmp_path / "longrein-project").mkdir()
    with ExitStack() as stack:
        command = [sys.executable, "-c", HOLDER, tmp_path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        killed, live = (stack.enter_context(subprocess.Popen(command, text=True, **pipes)) for _ in range(2))
        abandoned, in_use = (Path(process.stdout.readline().strip()) for process in (killed, live))
        killed.kill()
        killed.wait()
        assert abandoned.exists()
        with temporary_folder(tmp_path) as own:
            assert set(tmp_path.iterdir()) == {someone_elses, in_use, own} and (in_use / "file").exists()
    assert list(tmp_path.iterdir()) == [someone_elses]
