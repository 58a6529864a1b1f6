"""Reading a request's JSON body, within limits."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from longrein.gateway.limits import check_size, check_width
from longrein.types.errors import LongreinError, RequestError

T = TypeVar("T")
MAX_MESSAGES = 200_000
MAX_NESTING = 100
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})|\xed[\xa0-\xbf][\x80-\xbf]" % (_HIGH, _LOW, _LOW, _HIGH))


async def read_body(request: Request) -> bytes:
    """Read a request's body, and refuse it as soon as it passes a limit. An empty one counts as `{}`."""
    check_size(int(request.headers.get("content-length", 0)))
    buffer = io.BytesIO()
    async for block in request.stream():
        check_size(buffer.tell() + len(block))
        buffer.write(block)
    body = buffer.getvalue()
    check_width(body)
    return body or b"{}"


async def read_json(request: Request, body_type: type[T]) -> T:
    """Read a request's body as a type."""
    return decode(await read_body(request), body_type)


def decode_all(texts: Iterable[bytes], body_type: type[T]) -> list[T]:
    """Decode parts of earlier requests, which together must keep to the limit on one request."""
    array = b"[%s]" % b",".join(texts)
    check_width(array)
    return msgspec.json.decode(array, type=list[body_type])  # type: ignore[valid-type]


def decode(body: bytes, body_type: type[T], at: str = "") -> T:
    """Decode JSON as a type, or raise a `RequestError`. `at` is its place in the request."""
    with bad_input(at):
        try:
            return msgspec.json.decode(body, type=body_type)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(mend_json(body), type=body_type)


@contextmanager
def bad_input(at: str = "") -> Iterator[None]:
    """Turn a decoder's errors into `RequestError`s. `at` names the part of a request that is being read."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid request: {_located(str(error), at)}") from error
    except RecursionError as error:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error


def _located(problem: str, at: str) -> str:
    description, _, path = problem.partition(" - at `$")
    return f"{description} - at `$.{at}{path or '`'}" if at else problem


def json_text(value: Any) -> str:
    """Encode a part of a request that a template or an engine will walk, and limit its nesting."""
    text = msgspec.json.encode(value).decode()
    if text.count("{") + text.count("[") > MAX_NESTING:
        _check_nesting(value)
    return text


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        if not next_level:
            return
        level = next_level
    raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.")


def mend_json(body: bytes) -> bytes:
    """Replace lone surrogates, which harnesses make when they cut output mid-character, with U+FFFD."""
    # With escaped backslashes written another way, each backslash that is left begins an escape.
    plain = body.removeprefix(codecs.BOM_UTF8).replace(rb"\\", rb"\u005c")
    return _LONE_SURROGATE.sub("\ufffd".encode(), plain)


def status_of(error: LongreinError) -> int:
    """Return the HTTP status of an error. A fault of ours is 502."""
    return error.status if isinstance(error, RequestError) else 502
