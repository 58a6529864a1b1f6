"""The host's half of the guard that keeps an agent's Python from ending a check early. See `inside/exit_guard.py`."""

import os
from collections.abc import Collection
from contextlib import suppress

from longrein.sandboxes import supervisor
from longrein.sandboxes.channel import SandboxConnection
from longrein.sandboxes.inside.exit_guard import AGENT_FILES_ADDRESS, END_OF_LIST
from longrein.sandboxes.sandbox import Sandbox


async def guard_exits(sandbox: Sandbox, agent_files: Collection[str]) -> None:
    """Keep these Python files, from now on, from ending a check in the sandbox with exit code 0."""
    listing = b"\0".join(map(os.fsencode, agent_files)) + END_OF_LIST

    async def send_listing(connection: SandboxConnection) -> None:
        with suppress(OSError):
            await connection.send(listing)
        connection.end()
        await connection.receive()  # It hangs up once it has read everything.

    await sandbox.listen(AGENT_FILES_ADDRESS, send_listing)
    folders = [f"{supervisor.MOUNT}/{supervisor.EXIT_GUARD_FOLDER}"]
    if sandbox.env.get("PYTHONPATH"):
        folders.append(sandbox.env["PYTHONPATH"])
    sandbox.env["PYTHONPATH"] = ":".join(folders)
