"""The loop in a rank's process: read a request, let the worker handle it, and send the reply."""

import functools
import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol

from longrein.runtime.stopping import leave_stopping_to_the_parent
from longrein.trainer import rpc
from longrein.trainer.rpc import CallError, CallErrorKind, WorkerReply
from longrein.types.errors import Fault, RequestError, known_cause


class RankWorker(Protocol):
    """What one rank holds, and how it answers requests.

    What `handle` raises decides what becomes of the rank. A `RequestError` or a `Fault` fails only that call, so it
    must not leave other ranks waiting in a collective. Any other `LongreinError` ends the trainer with that message.
    Anything else is a bug: the process prints its traceback and exits.
    """

    warnings: list[str]
    """Warnings for the user. They go out with the next reply, which empties the list."""

    def handle(self, request: Any) -> object:
        """Return the result of a request, or a `Future` of it for work that goes on beside later requests."""


def serve_rank(start_worker: Callable[[Any], RankWorker], *, start_type: Any, request_type: Any) -> None:
    """Answer calls on the socket that `rank_process` passed to this process, until its owner closes it.

    The first request has the `start_type`, and `start_worker` makes the worker from it. All later ones have the
    `request_type`, which is a tagged union.
    """
    leave_stopping_to_the_parent()
    connection = _OwnerConnection(int(sys.argv[1]))
    requests = connection.requests()
    call_id = 0
    try:
        call_id, body = next(requests)
        worker = start_worker(rpc.decode(body, start_type))
        gc.freeze()  # Or every full collection walks all of torch and transformers.
        connection.reply(call_id, WorkerReply(result=rpc.encode(None), warnings=_take_warnings(worker)))
        for call_id, body in requests:
            _answer(connection, worker, call_id, rpc.decode(body, request_type))
    except BaseException as error:  # noqa: BLE001  # Even a plugin's `sys.exit` must be reported.
        _fail_for_good(connection, call_id, error)
        for _ in requests:  # The owner shows the message, and then ends every rank.
            pass


class _OwnerConnection:
    """The rank's end of the socket. Any thread may send a reply."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # Its closing tells the owner that this rank is gone.
        self._sending = threading.Lock()

    def requests(self) -> Iterator[tuple[int, bytes]]:
        """Yield the id and the body of each call, until the owner closes the socket."""
        stream = self._socket.makefile("rb")
        while header := stream.read(rpc.FRAME_HEADER.size):
            call_id, length = rpc.FRAME_HEADER.unpack(header)
            yield call_id, stream.read(length)

    def reply(self, call_id: int, reply: WorkerReply) -> None:
        with self._sending:
            self._socket.sendall(rpc.frame(call_id, rpc.encode(reply)))

    def reply_with_error(self, call_id: int, kind: CallErrorKind, error: Exception) -> None:
        self.reply(call_id, WorkerReply(error=CallError(kind=kind, message=str(error))))


def _answer(connection: _OwnerConnection, worker: RankWorker, call_id: int, request: object) -> None:
    try:
        result = worker.handle(request)
    except RequestError as error:
        connection.reply_with_error(call_id, CallErrorKind.REFUSED, error)
        return
    except Fault as error:
        connection.reply_with_error(call_id, CallErrorKind.FAULT, error)
        return
    if isinstance(result, Future):
        result.add_done_callback(functools.partial(_answer_when_done, connection, call_id))
    else:
        connection.reply(call_id, WorkerReply(result=rpc.encode(result), warnings=_take_warnings(worker)))


def _answer_when_done(connection: _OwnerConnection, call_id: int, work: Future[object]) -> None:
    error = work.exception()
    if error is None:
        connection.reply(call_id, WorkerReply(result=rpc.encode(work.result())))
    else:
        _fail_for_good(connection, call_id, error)


def _take_warnings(worker: RankWorker) -> list[str]:
    warnings = list(worker.warnings)
    worker.warnings.clear()
    return warnings


def _fail_for_good(connection: _OwnerConnection, call_id: int, error: BaseException) -> None:
    cause = known_cause(error)
    if cause is None:  # A bug, or another rank's death.
        _crash(error)
    connection.reply_with_error(call_id, CallErrorKind.FATAL, cause)


def _crash(error: BaseException) -> NoReturn:
    """Exit at once. An orderly exit would wait for threads that may be stuck in a collective."""
    try:
        traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(1)
