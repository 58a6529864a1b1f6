"""What the routes share: reading a JSON body, and writing JSON and server-sent events."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Send

from longrein.core.errors import LongreinError, RequestError

T = TypeVar("T")
MAX_BODY_BYTES = 128 * 2**20
MAX_MESSAGES = 200_000
MAX_NESTING = 100


async def read_body(request: Request) -> bytes:
    too_large = RequestError(f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    blocks, size = [], 0
    async for block in request.stream():
        blocks.append(block)
        if (size := size + len(block)) > MAX_BODY_BYTES:
            raise too_large
    return b"".join(blocks) or b"{}"


async def read_json(request: Request, shape: type[T]) -> T:
    return decode(await read_body(request), shape)


def decode(body: bytes, shape: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(mend_json(body), type=shape)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid request: {error}") from error
    except RecursionError as error:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error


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


def mend_json(body: bytes) -> str:
    """Replaces lone surrogates, which harnesses make when they cut output mid-character, with U+FFFD."""
    text = json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def error_body(error: LongreinError) -> tuple[int, dict[str, Any]]:
    """The status and body of an error, in OpenAI's shape."""
    if not isinstance(error, RequestError):
        return 502, {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    kind = "authentication_error" if error.status == 401 else "invalid_request_error"
    return error.status, {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Reply:
    """An HTTP response that is written as it is made."""

    def __init__(self, send: Send) -> None:
        self.headers: dict[str, str] = {}
        self.streaming = False
        self._send = send

    async def json(self, body: Any, status: int = 200) -> None:
        data = msgspec.json.encode(body)
        await self._start(status, {"content-type": "application/json", "content-length": str(len(data))})
        await self._send({"type": "http.response.body", "body": data})

    async def start_events(self) -> None:
        self.streaming = True
        await self._start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})

    async def events(self, *bodies: Any, end: bytes | None = None) -> None:
        """Sends events. `end` is the protocol's last words, after which the response is over."""
        data = b"".join([b"data: %s\n\n" % msgspec.json.encode(body) for body in bodies]) + (end or b"")
        await self._send({"type": "http.response.body", "body": data, "more_body": end is None})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
