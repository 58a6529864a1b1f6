"""The form in which a policy's weights leave the trainer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from longrein.weights.local_checkpoint import NamedTensor

if TYPE_CHECKING:
    from longrein.weights.tensor_shards import TensorShard


class ExportTransform(Protocol):
    """The step between the tensors that a backend exports and those that make up a version.

    It runs before the checksum, so a version is exactly what an engine must hold. Backends export bf16.
    """

    def apply(self, tensors: Iterable[NamedTensor]) -> Iterable[NamedTensor]:
        """Turn a backend's tensors into the published ones. Every rank must get the same names in the same order."""

    def block_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the shape of the blocks in which a tensor is transformed, or None if each element is taken alone."""

    def apply_to_shard(self, shard: "TensorShard") -> Iterable["TensorShard"]:
        """Do what `apply` does to a box that holds only whole blocks, and return the published tensors' boxes."""


class Bf16Export:
    """The transform that publishes a backend's bf16 rounding as it is. The trainer computes with the same values."""

    def apply(self, tensors: Iterable[NamedTensor]) -> Iterable[NamedTensor]:
        """Return the tensors as they are, since a backend exports them in bf16."""
        return tensors

    def block_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return None, since a tensor may be cut anywhere."""
        return None

    def apply_to_shard(self, shard: "TensorShard") -> Iterable["TensorShard"]:
        """Return the shard as it is."""
        return [shard]


EXPORT: ExportTransform = Bf16Export()
"""The transform of every run that is not quantized, and of every adapter."""


def with_bf16_dtype(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's `config.json` as it must be for published tensors, which are bf16 unless they are codes."""
    # Older configs call the dtype "torch_dtype".
    return {key: value for key, value in config.items() if key != "torch_dtype"} | {"dtype": "bfloat16"}
