"""A scripted engine that a test can slow, stall or make misbehave."""

from collections.abc import Callable
from dataclasses import dataclass

from longrein.engines.chunks import chunk_of
from longrein.testing.scripted_engine import ScriptedEngine

_QUEUE_FULL = {"meta_info": {"finish_reason": {"type": "abort", "status_code": 503, "message": "The queue is full."}}}


@dataclass(kw_only=True)
class HookedEngine(ScriptedEngine):
    incremental: bool = True
    """Whether a chunk has only the new token. SGLang's has the whole reply so far, unless a flag says otherwise."""
    before_token: Callable | None = None
    """An async function of the exchange, which can slow a reply, stall it, or change `version` in the middle of it."""
    queue_full: int = 0
    """How many requests to turn away, as SGLang does beyond --max-queued-requests."""

    def _chunks(self, body):
        if not self.queue_full:
            return super()._chunks(body)
        self.queue_full -= 1
        return _turned_away()

    async def _wait_for_token(self, exchange):
        wait = self.before_token or super()._wait_for_token
        await wait(exchange)

    def _streamed_chunk(self, exchange):
        if self.incremental:
            return super()._streamed_chunk(exchange)
        return chunk_of(len(exchange.prompt), 0, exchange.output, len(exchange.output))


async def _turned_away():
    yield _QUEUE_FULL
