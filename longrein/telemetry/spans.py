"""Recording spans, ours and a user's. They go to the episode or the run in whose context the code runs."""

import functools
import inspect
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from longrein.redaction.masking import masked
from longrein.types.errors import first_cause
from longrein.types.spans import Span

F = TypeVar("F", bound=Callable[..., Any])
Sink = Callable[[Span, str], None]
"""Gets each span as it ends, with the id of the topmost span that it lies under, or else its own."""


@dataclass(frozen=True)
class _Place:
    sink: Sink
    process: str
    parent: str = ""
    top: str = ""


_place = ContextVar[_Place | None]("longrein.span", default=None)


@contextmanager
def recording(sink: Sink, process: str) -> Iterator[None]:
    token = _place.set(_Place(sink, process))
    try:
        yield
    finally:
        _place.reset(token)


class span:
    """Times a `with` or `async with` block, or a function that it decorates. A block gets the attributes to add to.

    Outside a run it records nothing, so the same code can be tested alone.
    """

    def __init__(self, name: str, /, **attributes: object) -> None:
        if not isinstance(name, str):
            raise TypeError('A span needs a name, as in @longrein.span("search").')
        self._name, self._attributes = name, attributes

    def __enter__(self) -> dict[str, object]:
        self._outer, self._id, self._started = _place.get(), secrets.token_hex(8), time.time()
        if self._outer is not None:
            _place.set(replace(self._outer, parent=self._id, top=self._outer.top or self._id))
        return self._attributes

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if (outer := self._outer) is None:
            return
        _place.set(outer)  # Not by a token, as a generator may be closed in another context.
        attributes = {_text(key): _storable(value) for key, value in self._attributes.items()}
        cause = error and _text(f"{type(first_cause(error)).__name__}: {first_cause(error)}".removesuffix(": "))
        times = self._started, time.time()
        ended = Span(_text(self._name), *times, self._id, outer.parent, outer.process, attributes, cause or None)
        outer.sink(ended, outer.top or self._id)

    async def __aenter__(self) -> dict[str, object]:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator returns at once, so a span would time nothing. Put it around the loop.")

        def timed(*arguments: Any, **options: Any) -> Any:
            with span(self._name, **self._attributes):
                return function(*arguments, **options)

        async def timed_async(*arguments: Any, **options: Any) -> Any:
            with span(self._name, **self._attributes):
                return await function(*arguments, **options)

        return cast(F, functools.wraps(function)(timed_async if inspect.iscoroutinefunction(function) else timed))


class span_since(span):
    """A span that began at an earlier time, in seconds since the epoch, and ends with its block."""

    def __init__(self, name: str, started: float) -> None:
        super().__init__(name)
        self._earlier_start = started

    def __enter__(self) -> dict[str, object]:
        attributes = super().__enter__()
        self._started = self._earlier_start
        return attributes


def _storable(value: object) -> str | bool | int | float:
    """What both JSON and OTLP can hold."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value) if abs(int(value)) < 2**63 else _text(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else _text(value)


def _text(value: object) -> str:
    return masked(str(value))[:2000].encode(errors="replace").decode()
