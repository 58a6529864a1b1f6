"""Making an engine prove that it took the weights that it was given, before it samples from them.

An engine's checksums are of its own layout: fused, split among its ranks, perhaps quantised. So ours can be compared
with them only where they have been seen to agree. Elsewhere, the engine's must change whenever ours do. If they do not,
rounding may have hidden a small change, so the engine is given a large one, and fails only if it ignores that too.
"""

import asyncio
import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longrein.engines.clients.base import Checksums, EngineClient
from longrein.engines.generation import GenerateRequest
from longrein.engines.pairing import Part, first_layer, pair_tensors
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault, LongreinError
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling, as_ids
from longrein.weights.codec import Bits
from longrein.weights.local_checkpoint import LocalCheckpoint

_ALWAYS_CHECKED = 3
"""A run's first updates are checked whatever that costs."""
_CHEAP_SECONDS, _TIME_SHARE = 1, 0.02
"""Later, a check that is not cheap is made only as often as takes this share of the time."""
_PROBE = as_ids(range(1, 33))
_SAME_LOGPROBS = 1e-3
_WIDTHS = (2, 4)
"""An engine holds a bf16 value as it is, or in fp32."""


class WrongWeights(LongreinError):
    """An engine does not hold the weights that it was told to load."""


@dataclass(frozen=True)
class _Seen:
    """A part's checksums after an update: ours of the file, and the engine's own."""

    ours: list[str] | None
    theirs: list[str]


class CheckedLoader:
    """Loads whole weights into one engine, and raises `WrongWeights` unless the engine proves that it took them."""

    def __init__(self, engine: EngineClient, *, spans_nodes: bool) -> None:
        self._engine = engine
        self._spans_nodes = spans_nodes
        self._parts: list[Part] | None = None
        """None before the first update, and empty for an engine that has no checksums."""
        self._names: list[str] | None = None
        """The engine's tensors to ask about, or None if it must be asked about all."""
        self._seen: dict[Part, _Seen] = {}
        self._widths: dict[Part, int] = {}
        """For the parts that the engine holds just as the file has them, the bytes of each value."""
        self._checks = 0
        self._next_check = 0.0
        self._suspicions = 0
        self._challenges = 0

    async def load(self, replica: LocalCheckpoint, version: int, keep_kv: bool) -> float:
        """Have the engine take the replica's file as this version. Returns the seconds for which it was paused."""
        if self._parts is None:
            self._parts = await self._survey(replica, version)
        if not self._parts and not self._checks:
            await self._challenge_by_logprobs(replica, version)
            self._checks = 1
        due = bool(self._parts) and time.monotonic() >= self._next_check
        expected = await asyncio.to_thread(self._expected_checksums, replica) if due else {}

        started = time.monotonic()
        await self._engine.pause(keep_kv=keep_kv)
        await self._engine.load_weights(replica.path.parent, version, keep_kv=keep_kv)
        if due:  # An engine that fails stays paused, so that no token is sampled under the wrong number.
            await self._check(replica, version, keep_kv, expected)
        await self._engine.resume()
        return time.monotonic() - started

    async def _survey(self, replica: LocalCheckpoint, version: int) -> list[Part]:
        """Ask for all the engine's checksums once, to learn its tensors' names and choose those to watch."""
        try:
            ranks = await self._engine.checksums(None)
        except Fault as fault:
            warn_once(f"The engine gives no checksums, so only its first update is checked. {fault}")
            return []
        # A challenge changes the file on this node alone, which of an engine on several only the first rank must read.
        watched = ranks[:1] if self._spans_nodes else ranks
        shapes = {name: shape for name, _, shape, _ in replica.rows()}
        parts = [part for rank, held in enumerate(watched) for part in pair_tensors(rank, held, shapes)]
        if not parts:
            warn_once("The engine's tensors have other names than the model's, so only its first update is checked.")
        names = {name for part in parts for name in part.theirs}
        if all(names <= held.keys() for held in ranks):  # SGLang hangs if only some of its ranks know a name.
            self._names = sorted(names)
        if version > 0:  # The engine has just started, with a model that training has changed since.
            self._seen = {part: _Seen(None, _checksums_of(part, ranks)) for part in parts}
        return parts

    def _expected_checksums(self, replica: LocalCheckpoint) -> dict[Part, dict[int, str]]:
        """By a value's width, the SHA-256 of each part that the engine holds, or may hold, as the file has it."""
        dtypes = {name: dtype for name, dtype, _, _ in replica.rows()}
        expected = {}
        for part in self._parts or ():
            if part in self._widths:
                expected[part] = {self._widths[part]: _sha256(replica.bits(part.ours[0]), self._widths[part])}
            elif not self._checks and len(part.ours) == len(part.theirs) == 1 and dtypes[part.ours[0]] == "BF16":
                bits = replica.bits(part.ours[0])
                if bits.min() < bits.max():  # A constant is the same in every layout.
                    expected[part] = {width: _sha256(bits, width) for width in _WIDTHS}
        return expected

    async def _check(
        self, replica: LocalCheckpoint, version: int, keep_kv: bool, expected: dict[Part, dict[int, str]]
    ) -> None:
        started = time.monotonic()
        ranks = await self._engine.checksums(self._names)
        seconds = time.monotonic() - started
        hashes = {name: digest for name, _, _, digest in replica.rows()}
        seen = {
            part: _Seen([hashes[name] for name in part.ours], _checksums_of(part, ranks)) for part in self._parts or ()
        }

        for part, checksums in expected.items():
            matching = [width for width, checksum in checksums.items() if [checksum] == seen[part].theirs]
            if matching:
                self._widths[part] = matching[0]
            elif part in self._widths:
                raise _refusal(self._engine, version, f"its checksum of {part.theirs[0]} is not that of this version")

        stuck = [part for part, old in self._seen.items() if _stood_still(old, seen[part]) and part not in self._widths]
        self._suspicions += bool(stuck)
        if stuck and self._suspicions >= 2**self._challenges:  # Each challenge that it passes doubles our patience.
            await self._challenge_by_checksums(replica, version, keep_kv, stuck[self._challenges % len(stuck)])
            self._challenges += 1

        self._seen = seen
        self._checks += 1
        if self._checks >= _ALWAYS_CHECKED and seconds > _CHEAP_SECONDS:
            self._next_check = time.monotonic() + seconds / _TIME_SHARE

    async def _challenge_by_checksums(self, replica: LocalCheckpoint, version: int, keep_kv: bool, part: Part) -> None:
        """Any change in any tensor will do, so that the verdict does not rest on how we paired the names."""
        before = await self._engine.checksums(None)
        await self._load_spoiled(replica, version, keep_kv, part.ours)
        spoiled = await self._engine.checksums(None)
        await self._engine.load_weights(replica.path.parent, version, keep_kv=keep_kv)
        if spoiled[part.rank] == before[part.rank]:
            raise _refusal(self._engine, version, f"its checksums stay the same whatever {part.ours[0]} holds")

    async def _challenge_by_logprobs(self, replica: LocalCheckpoint, version: int) -> None:
        """Only before an engine first serves, as it must sample from spoiled weights."""
        matrices = {name: shape for name, _, shape, _ in replica.rows() if len(shape) > 1}
        await self._engine.pause(keep_kv=False)
        await self._load_spoiled(replica, version, False, first_layer(matrices) or matrices)
        await self._engine.resume()
        spoiled = await _probe(self._engine)
        await self._engine.reload(replica.path.parent, version, keep_kv=False)
        if np.allclose(await _probe(self._engine), spoiled, rtol=0, atol=_SAME_LOGPROBS):
            raise _refusal(self._engine, version, "it gives the same logprobs whatever weights it is told to load")

    async def _load_spoiled(self, replica: LocalCheckpoint, version: int, keep_kv: bool, names: Iterable[str]) -> None:
        await asyncio.to_thread(_flip_signs, replica, names)
        try:
            await self._engine.load_weights(replica.path.parent, version, keep_kv=keep_kv)
        finally:
            await asyncio.to_thread(_flip_signs, replica, names)


def write_decoy(adapter_file: Path) -> None:
    """Fill an adapter's factors with random values that change each adapted layer's output by as much as its input."""
    replica = LocalCheckpoint(adapter_file)
    generator = np.random.default_rng(0)
    for name, dtype, shape, _ in replica.rows():
        if ".lora_" in name:
            bits = replica.bits(name)
            values = generator.standard_normal(len(bits), np.float32) / np.float32(np.sqrt(shape[-1]))
            if dtype == "BF16":
                bits[:] = values.view("<u4") >> 16
            else:
                bits[:] = values.astype(f"<f{bits.itemsize}").view(bits.dtype)


async def check_adapter(engine: EngineClient, version: int, loaded: str, decoy: Path) -> None:
    """No engine's checksums cover adapters. So one of the same shape but other values must give other logprobs."""
    await engine.load_adapter(decoy)
    try:
        same = np.allclose(await _probe(engine, decoy.name), await _probe(engine, loaded), rtol=0, atol=_SAME_LOGPROBS)
    finally:
        await engine.unload_adapter(decoy.name)
    if same:
        raise _refusal(engine, version, "it gives the same logprobs whatever the adapter holds")


async def _probe(engine: EngineClient, adapter: str | None = None) -> list[float]:
    """The logprobs of the likeliest tokens after a fixed prompt."""
    sampling = Sampling(max_tokens=1, temperature=0.0)
    generation = await engine.generate(
        GenerateRequest(prompt=ModelInput(_PROBE), sampling=sampling, alternatives=5, adapter=adapter)
    )
    return [logprob for logprob, _ in generation.alternatives[0]]


def _refusal(engine: EngineClient, version: int, evidence: str) -> WrongWeights:
    return WrongWeights(
        f"The engine at {engine.url} did not take version {version} of the weights: {evidence}. Its tokens would be "
        "trained on as that version's, so the run has stopped. Check in the engine's log that it can update this "
        "model with these engine.args, restart it if you started it, and run the same command."
    )


def _checksums_of(part: Part, ranks: list[Checksums]) -> list[str]:
    return [ranks[part.rank].get(name, "") for name in part.theirs]


def _stood_still(old: _Seen, new: _Seen) -> bool:
    return new.ours != old.ours and new.theirs == old.theirs


def _sha256(bf16: Bits, width: int) -> str:
    return hashlib.sha256((bf16 if width == 2 else bf16.astype("<u4") << 16).data).hexdigest()


def _flip_signs(replica: LocalCheckpoint, names: Iterable[str]) -> None:
    """Negate every third value, which reaches every rank's share of a tensor. Doing it twice undoes it."""
    for name in names:
        bits = replica.bits(name)
        bits[::3] ^= 1 << (8 * bits.itemsize - 1)
