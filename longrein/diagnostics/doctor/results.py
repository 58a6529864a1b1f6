"""What the doctor has to say."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from longrein.types.errors import LongreinError, first_cause

Status = Literal["ok", "absent", "warning", "problem"]
"""What is absent is not needed. A problem would stop a run."""


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    text: str


class CheckResults(list[CheckResult]):
    def add(self, name: str, text: str, status: Status = "ok") -> None:
        self.append(CheckResult(name, status, text))

    @contextmanager
    def trying(self, name: str, failure: Status = "problem") -> Iterator[None]:
        """Notes the error that would have ended a run, and goes on."""
        try:
            yield
        except (LongreinError, ExceptionGroup) as error:
            if not isinstance(cause := first_cause(error), LongreinError):
                raise
            self.add(name, str(cause), failure)


def gb(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 1}f} GB"
