"""Making an engine prove that it took the weights that it was given, before it samples from them.

An engine's checksums are of its own layout: fused, split among its ranks, perhaps quantized. So ours can be compared
with them only where they have been seen to agree. Elsewhere, the engine's must change whenever ours do. If they do not,
rounding may have hidden a small change, so the engine is challenged with a large one, and fails only if it ignores that
too.
"""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longrein.engines.clients.base import HASHES, Checksums, EngineClient
from longrein.engines.failed_proof import WrongWeights
from longrein.engines.generation import GenerateRequest
from longrein.engines.pairing import TensorPairing, first_layer, pair_tensors
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling, as_ids
from longrein.weights.codec import Bits
from longrein.weights.local_checkpoint import LocalCheckpoint

_ALWAYS_CHECKED = 3
"""How many of a run's first updates are checked whatever that costs."""
_CHEAP_SECONDS = 1
"""A check that takes no longer than this is made at every update."""
_TIME_SHARE = 0.02
"""A slower check is made only as often as takes this share of the time."""
_PROBE_PROMPT = ModelInput(as_ids(range(1, 33)))
_SAME_LOGPROBS = 1e-3
_VALUE_WIDTHS = (2, 4)
"""The bytes in which an engine may hold a bf16 value: as it is, or as fp32."""

ExpectedChecksums = dict[TensorPairing, dict[int, str]]
"""For a tensor that the engine may hold just as the file has it, the file's hash at each width of a value."""


@dataclass(frozen=True, kw_only=True)
class _PairingChecksums:
    """The checksums of a pairing's tensors after an update."""

    in_file: list[str] | None
    """None for the model that the engine started with, whose file is not at hand."""
    in_engine: list[str]


class WeightProof:
    """The check of one engine's updates. It raises `WrongWeights` unless the engine proves that it took its weights.

    At the first update it learns the engine's tensors, and chooses a few to watch. An engine with no checksums is
    challenged once, by its logprobs, and is trusted from then on.
    """

    def __init__(self, engine: EngineClient, *, spans_nodes: bool) -> None:
        self._engine = engine
        self._spans_nodes = spans_nodes
        self._surveyed = False
        self._watched: list[TensorPairing] = []
        self._names_to_ask: list[str] | None = None
        """The engine's names of the watched tensors, or None if it must be asked about all."""
        self._last_checksums: dict[TensorPairing, _PairingChecksums] = {}
        self._exact_widths: dict[TensorPairing, int] = {}
        """For the tensors that the engine holds just as the file has them, the bytes of each value."""
        self._checks = 0
        self._next_check_at = 0.0
        self._suspicious_updates = 0
        self._challenges = 0

    async def prepare(self, checkpoint: LocalCheckpoint, version: int) -> ExpectedChecksums | None:
        """Do what needs no pause. Returns what to give to `check`, or None if this update is not to be checked."""
        if not self._surveyed:
            await self._survey(checkpoint, version)
            self._surveyed = True
        if not self._watched and self._checks == 0:
            await self._challenge_by_logprobs(checkpoint, version)
            self._checks = 1
        if not self._watched or time.monotonic() < self._next_check_at:
            return None
        return await asyncio.to_thread(self._expected_checksums, checkpoint)

    async def check(
        self, checkpoint: LocalCheckpoint, version: int, expected: ExpectedChecksums, *, keep_kv: bool
    ) -> None:
        """Check the engine, which has been given the checkpoint and is still paused."""
        started = time.monotonic()
        ranks = await self._engine.checksums(self._names_to_ask)
        seconds = time.monotonic() - started
        file_hashes = {tensor.name: tensor.hash for tensor in checkpoint.digests()}
        checksums = {}
        for pairing in self._watched:
            in_file = [file_hashes[name] for name in pairing.file_names]
            checksums[pairing] = _PairingChecksums(in_file=in_file, in_engine=_engine_checksums(pairing, ranks))

        self._compare_exactly(version, expected, checksums)
        unmoved = self._unmoved(checksums)
        if unmoved:
            self._suspicious_updates += 1
            if self._suspicious_updates >= 2**self._challenges:  # Each challenge that it passes doubles our patience.
                pairing = unmoved[self._challenges % len(unmoved)]
                await self._challenge_by_checksums(checkpoint, version, pairing, keep_kv=keep_kv)
                self._challenges += 1

        self._last_checksums = checksums
        self._checks += 1
        if self._checks >= _ALWAYS_CHECKED and seconds > _CHEAP_SECONDS:
            self._next_check_at = time.monotonic() + seconds / _TIME_SHARE

    async def _survey(self, checkpoint: LocalCheckpoint, version: int) -> None:
        """Ask for all the engine's checksums once, to learn its tensors' names and choose those to watch."""
        try:
            ranks = await self._engine.checksums(None)
        except Fault as fault:
            warn_once(f"The engine gives no checksums, so only its first update is checked. {fault}")
            return
        # A challenge changes the file on this node alone, which of an engine on several only the first rank must read.
        watched_ranks = ranks[:1] if self._spans_nodes else ranks
        shapes = {tensor.name: tensor.shape for tensor in checkpoint.digests()}
        for rank, checksums in enumerate(watched_ranks):
            self._watched += pair_tensors(rank, checksums, shapes)
        if not self._watched:
            warn_once("The engine's tensors have other names than the model's, so only its first update is checked.")
        names = {name for pairing in self._watched for name in pairing.engine_names}
        if all(names <= checksums.keys() for checksums in ranks):  # SGLang hangs if only some ranks know a name.
            self._names_to_ask = sorted(names)
        if version > 0:  # The engine has just started, with a model that training has changed since.
            for pairing in self._watched:
                in_engine = _engine_checksums(pairing, ranks)
                self._last_checksums[pairing] = _PairingChecksums(in_file=None, in_engine=in_engine)

    def _expected_checksums(self, checkpoint: LocalCheckpoint) -> ExpectedChecksums:
        dtypes = {tensor.name: tensor.dtype for tensor in checkpoint.digests()}
        expected = {}
        for pairing in self._watched:
            name = pairing.file_names[0]
            one_to_one = len(pairing.file_names) == len(pairing.engine_names) == 1
            if pairing in self._exact_widths:
                width = self._exact_widths[pairing]
                expected[pairing] = {width: _hash_as(self._engine, checkpoint.bits(name), width)}
            elif self._checks == 0 and one_to_one and dtypes[name] == "BF16":
                bits = checkpoint.bits(name)
                if bits.min() < bits.max():  # A constant is the same in every layout.
                    expected[pairing] = {width: _hash_as(self._engine, bits, width) for width in _VALUE_WIDTHS}
        return expected

    def _compare_exactly(
        self, version: int, expected: ExpectedChecksums, checksums: dict[TensorPairing, _PairingChecksums]
    ) -> None:
        """Learn which tensors the engine holds as the file has them. One that has matched must match ever after."""
        for pairing, by_width in expected.items():
            matching = [width for width, checksum in by_width.items() if [checksum] == checksums[pairing].in_engine]
            if matching:
                self._exact_widths[pairing] = matching[0]
            elif pairing in self._exact_widths:
                evidence = f"its checksum of {pairing.engine_names[0]} is not that of this version"
                raise wrong_weights(self._engine, version, evidence)

    def _unmoved(self, checksums: dict[TensorPairing, _PairingChecksums]) -> list[TensorPairing]:
        """Find the tensors that changed in the file but not in the engine, among those with no exact comparison."""
        unmoved = []
        for pairing, old in self._last_checksums.items():
            new = checksums[pairing]
            if pairing not in self._exact_widths and new.in_file != old.in_file and new.in_engine == old.in_engine:
                unmoved.append(pairing)
        return unmoved

    async def _challenge_by_checksums(
        self, checkpoint: LocalCheckpoint, version: int, pairing: TensorPairing, *, keep_kv: bool
    ) -> None:
        """Load a large change into the paused engine, and then the right weights again.

        Any change in any of its checksums will do, so that the verdict does not rest on how we paired the names.
        """
        before = await self._engine.checksums(None)
        await self._load_spoiled(checkpoint, version, pairing.file_names, keep_kv=keep_kv)
        spoiled = await self._engine.checksums(None)
        await self._engine.load_weights(checkpoint.path.parent, version, keep_kv=keep_kv)
        if spoiled[pairing.rank] == before[pairing.rank]:
            evidence = f"its checksums stay the same whatever {pairing.file_names[0]} holds"
            raise wrong_weights(self._engine, version, evidence)

    async def _challenge_by_logprobs(self, checkpoint: LocalCheckpoint, version: int) -> None:
        """Compare the logprobs under spoiled weights and the right ones. It is safe only before the engine serves."""
        matrices = {tensor.name: tensor.shape for tensor in checkpoint.digests() if len(tensor.shape) > 1}
        await self._engine.pause(keep_kv=False)
        await self._load_spoiled(checkpoint, version, first_layer(matrices) or matrices, keep_kv=False)
        await self._engine.resume()
        spoiled = await _probe_logprobs(self._engine)
        await self._engine.reload(checkpoint.path.parent, version, keep_kv=False)
        if _same_logprobs(await _probe_logprobs(self._engine), spoiled):
            evidence = "it gives the same logprobs whatever weights it is told to load"
            raise wrong_weights(self._engine, version, evidence)

    async def _load_spoiled(
        self, checkpoint: LocalCheckpoint, version: int, names: Collection[str], *, keep_kv: bool
    ) -> None:
        await asyncio.to_thread(_flip_signs, checkpoint, names)
        try:
            await self._engine.load_weights(checkpoint.path.parent, version, keep_kv=keep_kv)
        finally:
            await asyncio.to_thread(_flip_signs, checkpoint, names)


def write_decoy(adapter_file: Path) -> None:
    """Fill an adapter's factors with random values that change each adapted layer's output by as much as its input."""
    checkpoint = LocalCheckpoint(adapter_file)
    generator = np.random.default_rng(0)
    for tensor in checkpoint.digests():
        if ".lora_" not in tensor.name:
            continue
        bits = checkpoint.bits(tensor.name)
        values = generator.standard_normal(len(bits), np.float32) / np.float32(np.sqrt(tensor.shape[-1]))
        if tensor.dtype == "BF16":  # NumPy has no such type. It is the upper half of a float32.
            bits[:] = values.view("<u4") >> 16
        else:
            bits[:] = values.astype(f"<f{bits.itemsize}").view(bits.dtype)


async def check_adapter(engine: EngineClient, version: int, loaded: str, decoy: Path) -> None:
    """Raise `WrongWeights` unless the engine applies the adapter named `loaded`.

    No engine's checksums cover adapters. So a decoy, of the same shape but with other values, must give other logprobs.
    """
    await engine.load_adapter(decoy)
    try:
        with_decoy = await _probe_logprobs(engine, decoy.name)
        with_adapter = await _probe_logprobs(engine, loaded)
    finally:
        await engine.unload_adapter(decoy.name)
    if _same_logprobs(with_decoy, with_adapter):
        raise wrong_weights(engine, version, "it gives the same logprobs whatever the adapter holds")


async def _probe_logprobs(engine: EngineClient, adapter: str | None = None) -> list[float]:
    """Ask for the logprobs of the likeliest tokens after a fixed prompt."""
    sampling = Sampling(max_tokens=1, temperature=0.0)
    request = GenerateRequest(prompt=_PROBE_PROMPT, sampling=sampling, alternatives=5, adapter=adapter)
    generation = await engine.generate(request)
    return [logprob for logprob, _ in generation.alternatives[0]]


def _same_logprobs(first: list[float], second: list[float]) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=_SAME_LOGPROBS))


def wrong_weights(engine: EngineClient, version: int, evidence: str) -> WrongWeights:
    """Make the error that stops a run whose engine did not take a version."""
    return WrongWeights(
        f"The engine at {engine.url} did not take version {version} of the weights: {evidence}. Its tokens would be "
        "trained on as that version's, so the run has stopped. Check in the engine's log that it can update this "
        "model with these engine.args, restart it if you started it, and run the same command."
    )


def _engine_checksums(pairing: TensorPairing, ranks: list[Checksums]) -> list[str]:
    return [ranks[pairing.rank].get(name, "") for name in pairing.engine_names]


def _hash_as(engine: EngineClient, bf16: Bits, width: int) -> str:
    """Hash bf16 values as the engine does if it holds each in `width` bytes."""
    if width == 4:
        bf16 = np.left_shift(bf16, 16, dtype="<u4")
    return str(HASHES[engine.checksum_hash](bf16.data).hexdigest())


def _flip_signs(checkpoint: LocalCheckpoint, names: Collection[str]) -> None:
    """Negate every third value, which reaches every rank's share of a tensor. Doing it twice undoes it."""
    for name in names:
        bits = checkpoint.bits(name)
        sign_bit = 1 << (8 * bits.itemsize - 1)
        bits[::3] ^= sign_bit
