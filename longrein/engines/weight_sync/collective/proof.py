"""The proof that an engine took what was broadcast to it. No sidecar has a copy of that, so the ranks hash it."""

import math
from collections.abc import Mapping, Sequence

from longrein.engines.clients.base import Checksums, EngineClient
from longrein.engines.pairing import TensorPairing, pair_tensors
from longrein.engines.proof import wrong_weights
from longrein.engines.weight_sync.collective.messages import TensorHashes
from longrein.types.errors import LongreinError


class BroadcastProof:
    """The check of one engine after each broadcast, on one matrix of each kind.

    An engine's checksums are of its own layout, so in general they can only be required to change whenever the ranks'
    hashes do. But an engine with one worker holds some matrices just as they are sent. The smallest of those must have
    the very SHA-256 that the ranks give, once it has been seen to.
    """

    def __init__(self, engine: EngineClient, workers: list[Checksums], shapes: Mapping[str, Sequence[int]]) -> None:
        """`workers` has all the checksums of each of the engine's workers."""
        self._engine = engine
        self._pairings = pair_tensors(0, workers[0], shapes)
        if not self._pairings:
            raise LongreinError(
                "The engine's tensors have other names than the model's, so a broadcast to it could not be checked. "
                'Use trainer.weight_sync = "delta".'
            )
        self.watched = [name for pairing in self._pairings for name in pairing.file_names]
        """The tensors whose hashes `check` needs."""
        unfused = [pairing.file_names[0] for pairing in self._pairings if _is_one_to_one(pairing)]
        self.exact = sorted(unfused, key=lambda name: math.prod(shapes[name]))[:1] if len(workers) == 1 else []
        """Those of them of which it needs the SHA-256."""
        names = {name for pairing in self._pairings for name in pairing.engine_names}
        # SGLang hangs if only some workers know a name.
        self._names_to_ask = sorted(names) if all(names <= worker.keys() for worker in workers) else None
        self._has_matched = False
        self._last_sent: dict[TensorPairing, list[str]] = {}
        self._last_held: dict[TensorPairing, list[str]] = {}

    async def check(self, version: int, hashes: Mapping[str, TensorHashes]) -> None:
        """Raise `WrongWeights` unless the engine's checksums go with these hashes of what was sent."""
        workers = await self._engine.checksums(self._names_to_ask)
        for pairing in self._pairings:
            sent = [hashes[name].quick for name in pairing.file_names]
            held = [worker.get(name, "") for worker in workers for name in pairing.engine_names]
            name = pairing.engine_names[0]
            if pairing.file_names[0] in self.exact:
                matches = held[0] in hashes[pairing.file_names[0]].as_engine
                if self._has_matched and not matches:
                    raise wrong_weights(self._engine, version, f"its checksum of {name} is not that of this version")
                self._has_matched = matches
            if held == self._last_held.get(pairing) and sent != self._last_sent[pairing]:
                raise wrong_weights(self._engine, version, f"its checksum of {name} is that of the version before")
            self._last_sent[pairing] = sent
            self._last_held[pairing] = held


def _is_one_to_one(pairing: TensorPairing) -> bool:
    return len(pairing.file_names) == len(pairing.engine_names) == 1
