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
SpanSink = Callable[[Span, str], None]
"""A function that gets each span as it ends, with the id of the topmost span that it lies under, or else its own."""
_MAX_TEXT_LENGTH = 2000


@dataclass(frozen=True, kw_only=True)
class _Recording:
    """Where the spans of the current context go, and which spans are open around them."""

    sink: SpanSink
    process: str
    parent_id: str = ""
    top_id: str = ""


_current = ContextVar[_Recording | None]("longrein.span", default=None)


@contextmanager
def recording(sink: SpanSink, process: str) -> Iterator[None]:
    """Give `sink` the spans of this block, and of the tasks and threads that it starts, labelled with `process`."""
    token = _current.set(_Recording(sink=sink, process=process))
    try:
        yield
    finally:
        _current.reset(token)


class span:
    """A named stretch of time: that of a `with` or `async with` block, or of each call of a function that it decorates.

    It is stored with the episode or the step in which the code runs. Keyword arguments become its attributes, and a
    block gets them as a dict to add to. Outside a run it records nothing, so the same code can be tested alone.
    """

    def __init__(self, name: str, /, **attributes: object) -> None:
        if not isinstance(name, str):
            raise TypeError('A span needs a name, as in @longrein.span("search").')
        self._name = name
        self._attributes = attributes

    def __enter__(self) -> dict[str, object]:
        self._outer = _current.get()
        self._id = secrets.token_hex(8)
        self._started = time.time()
        if self._outer is not None:
            _current.set(replace(self._outer, parent_id=self._id, top_id=self._outer.top_id or self._id))
        return self._attributes

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        outer = self._outer
        if outer is None:
            return
        _current.set(outer)  # Not by a token, as a generator may be closed in another context.
        ended = Span(
            name=_text(self._name),
            started=self._started,
            ended=time.time(),
            id=self._id,
            parent=outer.parent_id,
            process=outer.process,
            attributes={_text(key): _storable(value) for key, value in self._attributes.items()},
            error=None if error is None else _error_text(error),
        )
        outer.sink(ended, outer.top_id or self._id)

    async def __aenter__(self) -> dict[str, object]:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: F) -> F:
        """Decorate a function, so that each call of it is a span."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator returns at once, so a span would time nothing. Put it around the loop.")

        def timed(*arguments: Any, **options: Any) -> Any:
            with span(self._name, **self._attributes):
                return function(*arguments, **options)

        async def timed_async(*arguments: Any, **options: Any) -> Any:
            with span(self._name, **self._attributes):
                return await function(*arguments, **options)

        wrapper = timed_async if inspect.iscoroutinefunction(function) else timed
        return cast(F, functools.wraps(function)(wrapper))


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
    """Convert an attribute to a value that both JSON and OTLP can hold."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value) if abs(int(value)) < 2**63 else _text(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return _text(value)


def _error_text(error: BaseException) -> str:
    cause = first_cause(error)
    return _text(f"{type(cause).__name__}: {cause}".removesuffix(": "))


def _text(value: object) -> str:
    """Convert a value to text that has no key in it, is not too long, and is valid UTF-8."""
    return masked(str(value))[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
