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
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})|\xed[\xa0-\xbf][\x80-\xbf]" % (_HIGH, _LOW, _LOW, _HIGH))


async def read_body(request: Request) -> bytes:
    check_size(int(request.headers.get("content-length", 0)))
    buffer = io.BytesIO()
    async for block in request.stream():
        check_size(buffer.tell() + len(block))
        buffer.write(block)
    body = buffer.getvalue()
    check_width(body)
    return body or b"{}"


async def read_json(request: Request, shape: type[T]) -> T:
    return decode(await read_body(request), shape)


def decode_all(spellings: Iterable[bytes], shape: type[T]) -> list[T]:
    """Parts of earlier requests, which together must keep to the limit on one."""
    listed = b"[%s]" % b",".join(spellings)
    check_width(listed)
    return msgspec.json.decode(listed, type=list[shape])  # type: ignore[valid-type]


def decode(body: bytes, shape: type[T], at: str = "") -> T:
    with bad_input(at):
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(mend_json(body), type=shape)


@contextmanager
def bad_input(at: str = "") -> Iterator[None]:
    """`at` names the part of a request that is being read."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid request: {_located(str(error), at)}") from error
    except RecursionError as error:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error


def _located(problem: str, at: str) -> str:
    words, _, path = problem.partition(" - at `$")
    return f"{words} - at `$.{at}{path or '`'}" if at else problem


def json_text(value: Any) -> str:
    """A part of a request that a template or an engine will walk, as JSON again."""
    text = msgspec.json.encode(value).decode()
    if text.count("{") + text.count("[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING + 1):
            inside = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
            if not (level := [item for items in inside for item in items]):
                return text
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.")
    return text


def mend_json(body: bytes) -> bytes:
    """Replaces lone surrogates, which harnesses make when they cut output mid-character, with U+FFFD."""
    # With escaped backslashes spelled another way, each backslash that is left begins an escape.
    plain = body.removeprefix(codecs.BOM_UTF8).replace(rb"\\", rb"\u005c")
    return _LONE_SURROGATE.sub("\ufffd".encode(), plain)


def status_of(error: LongreinError) -> int:
    return error.status if isinstance(error, RequestError) else 502
