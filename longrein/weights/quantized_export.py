"""Publishing a policy in FP8 or INT4, under the names and with the scales of the model that its engines start from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.quantization.quantizer import INT4_CODES_PER_WORD, pack_int4
from longrein.types.errors import LongreinError
from longrein.weights.codec import Bits
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.tensor_shards import TensorShard


class QuantizedExport:
    """The `ExportTransform` of a run with `trainer.quantization`. Only codes change, so a delta holds no scales."""

    def __init__(self, served: ModelFiles) -> None:
        self._folder = served.folder
        self._checkpoint = QuantizedCheckpoint(served)
        self._constants = _constants_by_weight(self._checkpoint)

    def apply(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Replace each matrix that the served model has as codes with its own codes, and add the scales."""
        for tensor in tensors:
            if not self._is_quantized(tensor.name):
                yield tensor
                continue
            stored_name = self._checkpoint.stored_name(tensor.name)
            yield self._named(stored_name, partial(self._codes, tensor))
            for name in self._constants[tensor.name]:
                yield self._named(name, partial(self._checkpoint.stored, name))

    def block_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Keep each INT4 word in one shard. A shard may cut through what shares a scale, since scales are fixed."""
        return None if self._checkpoint.stored_name(name) == name else (1, INT4_CODES_PER_WORD)

    def apply_to_shard(self, shard: TensorShard) -> Iterator[TensorShard]:
        """Do what `apply` does to a box, on its device. The scales come whole, with the first box."""
        if not self._is_quantized(shard.name):
            yield shard
            return
        quantizer = self._checkpoint.quantizer(shard.name).part(*shard.box.slices)
        codes = quantizer.encode(shard.values)
        row, column = shard.offset
        if quantizer.is_int4:
            codes = pack_int4(codes)
            column //= INT4_CODES_PER_WORD
        stored_name = self._checkpoint.stored_name(shard.name)
        _, shape = self._checkpoint.layout(stored_name)
        yield TensorShard(name=stored_name, shape=shape, offset=(row, column), values=codes)
        if not any(shard.offset):
            for name in self._constants[shard.name]:
                yield TensorShard.whole(name, self._checkpoint.stored(name))

    def _is_quantized(self, name: str) -> bool:
        if name not in self._checkpoint.file_names:
            raise LongreinError(
                f"The trainer exports {name}, which has another name in {self._folder}. Save the model again with "
                "`save_pretrained`, or remove trainer.quantization."
            )
        return self._checkpoint.is_quantized(name)

    def _codes(self, tensor: NamedTensor) -> Tensor:
        quantizer = self._checkpoint.quantizer(tensor.name)
        codes = quantizer.encode(torch.tensor(tensor.bits).view(torch.bfloat16).view(tensor.shape))
        return pack_int4(codes) if quantizer.is_int4 else codes

    def _named(self, stored_name: str, values: Callable[[], Tensor]) -> NamedTensor:
        def bits() -> Bits:
            tensor = values()
            return tensor.flatten().view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")

        dtype, shape = self._checkpoint.layout(stored_name)
        return NamedTensor(name=stored_name, dtype=dtype, shape=shape, source=bits)


def _constants_by_weight(checkpoint: QuantizedCheckpoint) -> dict[str, list[str]]:
    """Give each constant to the first quantized weight in its module. That of a KV cache belongs to a whole block."""
    first_weights: dict[str, str] = {}
    for name in sorted(filter(checkpoint.is_quantized, checkpoint.file_names)):
        module = name
        while module := module.rpartition(".")[0]:
            first_weights.setdefault(module, name)
    constants = defaultdict(list)
    for name in checkpoint.constants:
        module = name
        while module and module not in first_weights:
            module = module.rpartition(".")[0]
        constants[first_weights.get(module, "")].append(name)
    return constants
