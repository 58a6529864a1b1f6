"""The form in which a policy's weights leave the trainer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from longrein.weights.local_checkpoint import NamedTensor

if TYPE_CHECKING:
    from longrein.weights.tensor_shards import TensorShard


class ExportTransform(Protocol):
    """The step between the tensors that a backend exports and those that make up a version.

    It runs before the checksum, so a version is exactly what an engine must hold. Backends export bf16. What
    reads the published tensors asks here for their form: the built-in engine, and an exported model's config.
    """

    @property
    def dtype(self) -> str:
        """The name in torch of the dtype in which the published parameters are loaded, such as "bfloat16"."""

    def apply(self, tensors: Iterable[NamedTensor]) -> Iterable[NamedTensor]:
        """Turn a backend's tensors into the published ones. Every rank must get the same names in the same order."""

    def block_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the shape of the blocks in which a tensor is transformed, or None if each element is taken alone."""

    def apply_to_shard(self, shard: "TensorShard") -> Iterable["TensorShard"]:
        """Do what `apply` does to a box that holds only whole blocks, and return the published tensors' boxes."""

    def model_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return a model's `config.json` as it must be for a folder of the published tensors."""


class Bf16Export:
    """The transform that publishes a backend's bf16 rounding as it is. The trainer computes with the same values."""

    dtype = "bfloat16"

    def apply(self, tensors: Iterable[NamedTensor]) -> Iterable[NamedTensor]:
        """Return the tensors as they are, since a backend exports them in bf16."""
        return tensors

    def block_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return None, since a tensor may be cut anywhere."""
        return None

    def apply_to_shard(self, shard: "TensorShard") -> Iterable["TensorShard"]:
        """Return the shard as it is."""
        return [shard]

    def model_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the model's config, with the type that the weights are stored in."""
        # Older configs call the dtype "torch_dtype".
        return {key: value for key, value in config.items() if key != "torch_dtype"} | {"dtype": self.dtype}


EXPORT: ExportTransform = Bf16Export()
"""The transform of every run."""
