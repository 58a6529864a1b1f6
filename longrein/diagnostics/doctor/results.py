"""The results of the doctor's checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from longrein.types.errors import LongreinError, first_cause

CheckStatus = Literal["ok", "absent", "warning", "problem"]
"""How a check came out. What is "absent" is not needed, and a "problem" would stop a run."""


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """One line of the doctor's report."""

    name: str
    status: CheckStatus
    text: str


class CheckResults(list[CheckResult]):
    """The results so far, to which each check adds its own."""

    def add(self, name: str, text: str, status: CheckStatus = "ok") -> None:
        """Add one result."""
        self.append(CheckResult(name=name, status=status, text=text))

    @contextmanager
    def trying(self, name: str, failure: CheckStatus = "problem") -> Iterator[None]:
        """Turn an error in the block that would have ended a run into a result, and go on after the block."""
        try:
            yield
        except (LongreinError, ExceptionGroup) as error:
            cause = first_cause(error)
            if not isinstance(cause, LongreinError):
                raise
            self.add(name, str(cause), failure)


def gb(size: float) -> str:
    """Format a number of bytes as gigabytes."""
    decimals = 0 if size >= 1e11 else 1
    return f"{size / 1e9:,.{decimals}f} GB"
