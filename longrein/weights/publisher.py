"""The trainer's side of a weight store: turning each new state of a policy into a version."""

from collections.abc import Callable, Iterable
from pathlib import Path

from longrein.core.errors import LongreinError
from longrein.core.files import atomically
from longrein.core.versions import Adapter, Version
from longrein.weights.replica import NamedTensor, Replica, write_snapshot
from longrein.weights.store import WeightStore


class Publisher:
    _replica: Replica
    _version: Version

    def __init__(self, store: WeightStore, scratch: Path, snapshot_every: int) -> None:
        self._store = store
        self._path = scratch / f"{store.policy}.safetensors"
        self._snapshot_every = snapshot_every

    def start(self, tensors: Iterable[NamedTensor], number: int, adapter: Adapter | None = None) -> Version:
        """Takes the weights that training starts from. In a resumed run they must be the version `number`."""
        write_snapshot(self._path, tensors)
        self._replica = Replica(self._path)
        if not self._store.numbers():
            self._store.describe_adapter(adapter)
            self._store.add(Version(self._store.policy, number, None, self._replica.checksum, 0), self._path)
        self._version = self._store.version(number)
        if self._version.checksum != self._replica.checksum or self._store.adapter() != adapter:
            raise LongreinError(
                f"The trainer's weights are not this run's version {number}: the model or the checkpoint has "
                "changed since. Put it back, or start a new run with another run_dir."
            )
        if number < self._store.numbers()[-1]:
            # Open episodes may have seen the versions that are rolled back, and an episode's versions never go down.
            self._add(
                lambda delta: self._replica.write_delta(delta, self._replica.checksum, {}), self._version.step, False
            )
        return self._version

    def publish(self, tensors: Iterable[NamedTensor], step: int) -> Version:
        snapshot = step // self._snapshot_every > self._version.step // self._snapshot_every
        self._add(lambda delta: self._replica.advance(tensors, delta), step, snapshot)
        return self._version

    def _add(self, write_delta: Callable[[Path], None], step: int, snapshot: bool) -> None:
        number = self._store.numbers()[-1] + 1
        with atomically(self._store.delta(number)) as draft:
            write_delta(draft)
        self._version = Version(self._store.policy, number, self._version.number, self._replica.checksum, step)
        self._store.add(self._version, self._path if snapshot else None)
