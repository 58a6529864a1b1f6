"""A child process starts with no fork of its parent's Python, and ends with that parent."""

import asyncio
import os
import subprocess
import sys
import time

import psutil
import pytest

from longrein.runtime.processes import child_process
from longrein.types.errors import ProcessLost

PARENT = """import asyncio, pathlib, sys
from longrein.runtime.processes import child_process


async def main():
    async with child_process("child", ["sh", "-c", "echo $$; exec sleep 60"], pathlib.Path(sys.argv[1]), {}):
        await asyncio.sleep(60)


asyncio.run(main())
"""


async def assert_ends_with(words, command, log):
    with pytest.RaisesGroup(pytest.RaisesExc(ProcessLost, match=words)):
        async with child_process("engine", command, log, {}):
            await asyncio.sleep(30)


async def test_no_fork_hook_runs_and_no_signal_stays_ignored(tmp_path):
    forks = []
    os.register_at_fork(before=lambda: forks.append("fork"))
    await assert_ends_with("killed by SIGPIPE", ["sh", "-c", "kill -PIPE $$"], tmp_path / "log")
    assert not forks


async def test_a_missing_program_is_named(tmp_path):
    await assert_ends_with("Cannot run no-such-engine: No such file", ["no-such-engine"], tmp_path / "log")


def test_a_child_ends_when_its_parent_is_killed(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", PARENT, log]) as parent:
        while parent.poll() is None and not (log.exists() and log.read_text()):
            time.sleep(0.02)
        child = psutil.Process(int(log.read_text()))
        parent.kill()
    child.wait(20)
    assert not child.is_running()
