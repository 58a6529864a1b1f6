"""The errors that people see. Each message names the cause and, where there is one, the fix."""

import importlib.util


class LongreinError(Exception):
    """Shown as one message, with no traceback."""


class Fault(LongreinError):
    """A daemon, host, engine or verifier failed. The episode fails with this cause and is never scored."""


class RequestError(LongreinError):
    """A request that a server refuses. Each wire protocol gives it its own shape."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def first_cause(error: BaseException) -> BaseException:
    """The error that a task group wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise LongreinError(
            f"{purpose} needs torch, which the base install leaves out. "
            "Install the `train` extra: run `pip install '.[train]'` in the Longrein checkout."
        )
