"""An engine that did not take its weights: the error, and the record of it that an audit reads."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from longrein.runtime.files import read_record, write_record
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.store import WeightStore

_FILE = "failed-proof.json"
_FORMAT = 1


class WrongWeights(LongreinError):
    """An engine does not hold the weights that it was told to load."""


class FailedProof(msgspec.Struct, frozen=True, kw_only=True):
    """Why a run stopped, if an engine did not take its weights. It is kept until an engine takes that step's."""

    step: int
    cause: str
    format: int = _FORMAT


def failed_proof(store: WeightStore) -> FailedProof | None:
    """Read the record of a failed proof from a policy's weight store, if there is one."""
    path = store.folder / _FILE
    if not path.exists():
        return None
    try:
        return read_record(path, FailedProof, _FORMAT)
    except msgspec.DecodeError as error:
        raise LongreinError(f"Cannot read {path}: {error}. Delete it.") from error


class ProofRecorder:
    """The keeper of one policy's `FailedProof` record."""

    def __init__(self, store: WeightStore) -> None:
        self._path = store.folder / _FILE
        self._earlier_failure = failed_proof(store)
        """The failure that stopped the run before it was resumed, until an engine makes it good."""

    @contextmanager
    def recording(self, version: Version) -> Iterator[None]:
        """Record whether an engine takes this version within the block."""
        try:
            yield
        except WrongWeights as error:
            self._earlier_failure = None  # So that another engine's success does not clear the new record.
            write_record(self._path, FailedProof(step=version.step, cause=str(error)))
            raise
        if self._earlier_failure and version.step >= self._earlier_failure.step:
            self._earlier_failure = None
            self._path.unlink(missing_ok=True)
