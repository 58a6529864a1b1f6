"""How a sidecar fetches a delta from the trainer's ranks."""

import asyncio

import aiohttp
import msgspec

from longrein.engines.weight_sync.mooncake import read_part
from longrein.engines.weight_sync.parts import PART_GONE_STATUS, PartGone, PullRequest, RankAddress, TransferFailed
from longrein.weights.deltas import Delta


async def pull_delta(request: PullRequest, host: str) -> Delta:
    """Fetch and join the ranks' parts, or raise `TransferFailed` in time. `host` is this machine's address."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        pulls = [_pull_part(session, rank, request, host) for rank in request.ranks]
        outcomes = await asyncio.gather(*pulls, return_exceptions=True)
    parts = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        parts.append(outcome)
    return Delta.join(parts)


async def _pull_part(session: aiohttp.ClientSession, rank: RankAddress, request: PullRequest, host: str) -> Delta:
    headers = {"authorization": f"Bearer {rank.key}"}
    try:
        async with asyncio.timeout(request.timeout):
            async with session.get(f"{rank.url}/parts/{request.number}", headers=headers) as response:
                if response.status == PART_GONE_STATUS:
                    raise PartGone(f"The rank at {rank.url} does not keep version {request.number}.")
                response.raise_for_status()
                body = await response.read()
            if rank.by_mooncake:
                body = await read_part(body, host)
        return msgspec.msgpack.decode(body, type=Delta)
    except TimeoutError:
        raise TransferFailed(
            f"The rank at {rank.url} did not send its part in trainer.weight_sync.timeout, {request.timeout:g} s."
        ) from None
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        raise TransferFailed(f"The rank at {rank.url} did not send its part: {error}") from error
