"""Each backend is held to the same behaviour."""

import asyncio
import os
import secrets
import sys
from contextlib import AsyncExitStack, suppress

import psutil
import pytest

from longrein.orchestrator.gateway_server import sandbox_socket
from longrein.runtime.http import listen
from longrein.sandboxes.base import _first_call
from longrein.sandboxes.bundles import RUNTIME
from longrein.sandboxes.providers.bubblewrap import BubblewrapSandboxes
from longrein.sandboxes.providers.docker import DockerSandboxes
from longrein.sandboxes.sandbox import SandboxError
from longrein.sandboxes.spec import SandboxSpec
from longrein.types.errors import LongreinError
from tests.support.commands import in_background
from tests.support.gateway import until
from tests.support.real import IMAGE

LIMITS = {"memory_mb": 200, "processes": 40}


@pytest.fixture(params=["bubblewrap", pytest.param("docker", marks=pytest.mark.real(area="loop"))])
def backend(request):
    if request.param == "bubblewrap":
        yield asyncio.run(BubblewrapSandboxes(kind="bubblewrap", **LIMITS).prepare([SandboxSpec()]))
        return
    daemon = request.getfixturevalue("docker_daemon")
    yield asyncio.run(DockerSandboxes(kind="docker", image=IMAGE, **LIMITS).prepare([SandboxSpec()]))
    asyncio.run(until(lambda: not daemon.containers(all=True)))


@pytest.fixture
async def sandbox(backend):
    async with backend.open() as running:
        yield running


def sh(sandbox, script, timeout=60):
    return sandbox.run(["sh", "-c", script], timeout=timeout)


def python(sandbox, script):
    return sandbox.run([RUNTIME.python, "-c", script], timeout=60)


def running_with(argument):
    with_it = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            with_it += [process] * (process.cmdline() == ["sleep", argument])
    return with_it


def unique_seconds():
    return str(10**6 + secrets.randbelow(10**6))


async def test_files_go_in_and_come_out(sandbox):
    await sandbox.write({"a b/run": "#!/bin/sh\ncat data > copy; echo é; echo no >&2; exit 3\n", "data": b"\0\xff"})
    result = await sandbox.run(["./a b/run"], timeout=60)
    assert (result.exit_code, result.stdout, result.stderr) == (3, "é\n", "no\n")
    assert await sandbox.read("copy") == b"\0\xff"
    with pytest.raises(SandboxError, match="absent"):
        await sandbox.read("absent")


async def test_it_sees_none_of_the_hosts_network_files_or_environment(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "1")
    async with backend.open() as sandbox:
        with listen("127.0.0.1", 0) as ours:
            result = await python(sandbox, f"import socket; socket.create_connection({ours.getsockname()})")
        assert "ConnectionRefusedError" in result.stderr
        assert (await sh(sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1 | xargs")).stdout == "lo\n"
        assert (await sh(sandbox, f"ls {tmp_path}")).exit_code != 0
        assert "HOST_SECRET" not in (await sh(sandbox, "env")).stdout
        assert "Read-only" in (await sh(sandbox, f"touch {RUNTIME.mount}/x")).stderr


async def test_it_reaches_the_model_routes_and_no_others(backend, rig, tmp_path, monkeypatch):
    (deep := tmp_path / ("longer than a socket's address " * 4).strip()).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    episode = await rig.open()
    async with AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(
            backend.open(gateway=await stack.enter_async_context(sandbox_socket(rig.gateway)))
        )
        for route, key, status in [
            ("/v1/models", episode["api_key"], "200"),
            (f"/episodes/{episode['id']}", rig.run.admin_key(), "404"),
        ]:
            script = f"""import http.client as h; c = h.HTTPConnection({sandbox.gateway_url[7:]!r})
c.request("GET", {route!r}, headers={{"authorization": "Bearer {key}"}}); print(c.getresponse().status)"""
            assert (await python(sandbox, script)).stdout.strip() == status


async def test_the_time_limit_ends_every_process_and_the_sandbox_goes_on(sandbox):
    seconds = unique_seconds()
    result = await sh(sandbox, f"echo begun; setsid sleep {seconds} & sleep {seconds}", timeout=1)
    assert (result.limit, result.stdout) == ("time", "begun\n")
    await until(lambda: not running_with(seconds))
    assert (await sh(sandbox, "true")).exit_code == 0


async def test_excused_time_does_not_count(sandbox):
    async def paused_seconds():
        return 60

    assert (await sandbox.run(["sleep", "1"], timeout=0.2, paused_seconds=paused_seconds)).limit is None


async def test_the_memory_limit_holds(sandbox):
    result = await python(sandbox, "import time; held = b'x' * 500 * 2**20; time.sleep(20); print('kept')")
    assert (result.exit_code, result.stdout) == (137, "")


FILL = "\nfor start in range(0, SIZE, 2**20): held[start : start + 2**20] = bytes(2**20)\n"
SHARED_MEMORY = {
    "anonymous": "held = mmap.mmap(-1, SIZE)" + FILL,
    "a file in /dev/shm": "file = open('/dev/shm/held', 'w+b'); file.truncate(SIZE // 2)\n"
    "held = mmap.mmap(file.fileno(), 0); other = b'x' * (SIZE := SIZE // 2)" + FILL,
    "a memfd that is only written": "file = ctypes.CDLL(None).memfd_create(b'held', 0)\n"
    "for _ in range(SIZE >> 20): os.write(file, bytes(2**20))\n",
    "a memfd that is mapped": "file = ctypes.CDLL(None).memfd_create(b'held', 0)\n"
    "os.ftruncate(file, SIZE); held = mmap.mmap(file, 0)" + FILL,
    "a System V segment that is detached": "libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p\n"
    "for _ in range(10):\n"
    "    address = libc.shmat(libc.shmget(0, SIZE // 10, 0o600), None, 0); ctypes.memset(address, 1, SIZE // 10)\n"
    "    libc.shmdt(ctypes.c_void_p(address))\n",
}


@pytest.mark.parametrize("kind", SHARED_MEMORY)
@pytest.mark.parametrize(("megabytes", "seconds", "exit_code"), [(260, 20, 137), (130, 0.6, 0)])
async def test_shared_memory_counts_and_only_once(sandbox, kind, megabytes, seconds, exit_code):
    script = f"import ctypes, mmap, os, time\nSIZE = {megabytes} * 2**20\n{SHARED_MEMORY[kind]}time.sleep({seconds})"
    result = await python(sandbox, script)
    assert result.exit_code == exit_code, result.stderr


async def test_pages_that_several_processes_share_count_once(sandbox):
    script = "import mmap, os, time\nheld = mmap.mmap(-1, SIZE := 100 * 2**20); os.fork(); os.fork()"
    assert (await python(sandbox, f"{script}{FILL}time.sleep(1)")).exit_code == 0


async def test_the_process_limit_holds(sandbox):
    seconds = unique_seconds()
    await sh(sandbox, f"for i in $(seq 100); do sleep {seconds} & done")
    await until(lambda: len(running_with(seconds)) > 20)  # A child takes a moment to become `sleep`.
    await asyncio.sleep(0.5)
    assert len(running_with(seconds)) < 40


async def test_a_flood_of_output_keeps_its_start_and_end(sandbox):
    result = await sh(sandbox, "echo first; yes | head -c 20000000; echo last")
    assert result.stdout.startswith("first") and result.stdout.endswith("last\n") and len(result.stdout) < 70_000


async def test_leaving_ends_what_was_left_running(backend):
    seconds = unique_seconds()
    async with backend.open() as sandbox:
        await sh(sandbox, f"setsid sleep {seconds} >/dev/null 2>&1 &")
        await until(lambda: running_with(seconds))
    await until(lambda: not running_with(seconds))


async def test_a_killed_host_leaves_nothing(backend, tmp_path):
    seconds = unique_seconds()
    script = f"""import asyncio, longrein
async def main():
    async with longrein.Sandboxes.model_validate({backend.model_dump()}).open() as sandbox:
        await sandbox.run(["sleep", "{seconds}"], timeout=600)
asyncio.run(main())"""
    with in_background("-c", script, program=sys.executable, log=tmp_path / "log") as host:
        await until(lambda: running_with(seconds))
        os.kill(host.process.pid, 9)
        await until(lambda: not running_with(seconds))


async def test_bubblewrap_refuses_a_task_that_names_an_image():
    with pytest.raises(LongreinError, match='kind = "docker"'):
        await BubblewrapSandboxes().prepare([SandboxSpec("debian:12")])


@pytest.mark.parametrize("passes", range(4))
async def test_a_start_that_is_cancelled_just_as_its_sandbox_calls_ends(passes):
    calls = asyncio.Queue()
    starting = asyncio.create_task(_first_call(calls, running=None))
    await asyncio.sleep(0.01)
    calls.put_nowait("a connection")
    for _ in range(passes):
        await asyncio.sleep(0)
    was_running = starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled() == was_running


async def test_commands_start_in_a_work_folder_that_was_removed_and_made_again(sandbox):
    await sh(sandbox, 'folder=$PWD; cd /; rm -r "$folder"; mkdir -p "$folder"; touch "$folder/made"')
    assert (await sh(sandbox, "ls")).stdout == "made\n"
