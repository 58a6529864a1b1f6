"""The errors that people see. Each message names the cause and, where there is one, the fix."""

import difflib
import errno
import os
from typing import Literal

EpisodeStage = Literal["sandbox", "harness", "model", "verifier", "other"]
"""The part of an episode in which a fault arose."""


class LongreinError(Exception):
    """An error that is shown as one message, with no traceback. Raise it for a mistake of the user's."""


class Fault(LongreinError):
    """A daemon, host, engine or verifier failed. The episode fails with this cause and is never scored.

    `stage` says under which `faults/...` metric it is counted. By default that is the stage which was running.
    """

    def __init__(self, *args: object, stage: EpisodeStage | None = None) -> None:
        super().__init__(*args)
        self.stage = stage


class ProcessLost(Fault):
    """A process or an actor of ours has ended by itself."""


class RequestError(LongreinError):
    """A request that a server refuses. Each wire protocol gives it its own shape."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def first_cause(error: BaseException) -> BaseException:
    """Return the error that a task group wrapped, or the error itself if none did."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def known_cause(error: BaseException) -> LongreinError | None:
    """Return what to tell people of an error, or None if it is a bug. Any write at all can meet a full disk."""
    cause = first_cause(error)
    if isinstance(cause, LongreinError):
        return cause
    if any(os.strerror(number) in str(cause) for number in (errno.ENOSPC, errno.EDQUOT)):  # safetensors has no errno.
        return LongreinError(f"A disk is full ({cause}). Free some space, and run the same command.")
    return None


def suggest(word: str, known: list[str]) -> str:
    """Return a sentence that offers the known name closest to a misspelled one, or else lists them all."""
    close = difflib.get_close_matches(word, known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(sorted(known))}."
