"""`longrein run`: one episode around a command on this machine."""

import os
import signal
import subprocess
from collections.abc import Sequence

from longrein.gateway.episode_handle import Episode
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE
from longrein.types.errors import LongreinError

_OUR_KEYS = (ADMIN_KEY_VARIABLE, "LONGREIN_ENGINE_KEY", "LONGREIN_VIEW_KEY")
_WITHHELD = (*_OUR_KEYS, "GOOGLE_API_KEY", "ANTHROPIC_AUTH_TOKEN")
"""The agent may not set its own reward or weights, and clients would prefer the other two to the episode's key."""


def run_in(episode: Episode, command: Sequence[str]) -> int:
    """Gives the command's exit code. It has the terminal, so Ctrl-C is its own to handle."""
    try:
        process = subprocess.Popen(command, env=_without(_WITHHELD) | episode.env | {"LONGREIN_EPISODE": episode.id})
    except OSError as error:
        raise LongreinError(f"Cannot run {command[0]}: {error.strerror}.") from error
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    code = process.wait()
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, terminate)
    return code if code >= 0 else 128 - code


def verified(shell_command: str) -> float:
    """It may run code that the agent wrote, so it does not get our keys either."""
    return float(subprocess.run(shell_command, shell=True, env=_without(_OUR_KEYS)).returncode == 0)


def _without(names: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in names}
