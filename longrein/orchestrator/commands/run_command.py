"""`longrein run`: one episode around a command on this machine."""

import os
import signal
import subprocess
from collections.abc import Sequence

from longrein.gateway.episode_handle import Episode
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE
from longrein.types.errors import LongreinError

_LONGREIN_KEYS = (ADMIN_KEY_VARIABLE, "LONGREIN_ENGINE_KEY", "LONGREIN_VIEW_KEY")
"""With these, an agent could set its own reward or weights."""
_RIVAL_KEYS = ("GOOGLE_API_KEY", "ANTHROPIC_AUTH_TOKEN")
"""Clients would prefer these to the episode's key."""


def run_in_episode(episode: Episode, command: Sequence[str]) -> int:
    """Run a command with the episode's URL and key, and return its exit code as a shell would give it.

    The command has the terminal, so Ctrl-C is its own to handle.
    """
    env = _environment_without([*_LONGREIN_KEYS, *_RIVAL_KEYS]) | episode.env | {"LONGREIN_EPISODE": episode.id}
    try:
        process = subprocess.Popen(command, env=env)
    except OSError as error:
        raise LongreinError(f"Cannot run {command[0]}: {error.strerror}.") from error
    earlier_sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    earlier_sigterm_handler = signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    code = process.wait()
    signal.signal(signal.SIGINT, earlier_sigint_handler)
    signal.signal(signal.SIGTERM, earlier_sigterm_handler)
    return code if code >= 0 else 128 - code


def reward_from(shell_command: str) -> float:
    """Run a verifier, and return 1 if it exits with 0. It may run the agent's code, so it gets none of our keys."""
    finished = subprocess.run(shell_command, shell=True, env=_environment_without(_LONGREIN_KEYS))
    return float(finished.returncode == 0)


def _environment_without(names: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in names}
