"""Reading a part of any of a transformers model's tensors from the model's files, without loading the rest.

transformers renames, fuses and splits the files' tensors as it loads them. Its own conversions are run here too, but on
only the rows that a rank needs. Its loader cannot be used for that: it slices a tensor before converting it, which
gives the wrong part of one that is then split or transposed.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from longrein.models.tree_attention import SCALAR_HEAD
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.types.errors import LongreinError

PartIndices = Mapping[int, Tensor]
"""A part of a tensor: for each dimension that is divided, the indices that the part has along it, on the CPU."""

_BLOCK_ELEMENTS = 2**22
"""How many elements are read at a time, unless one row has more."""
_OPERATIONS_ALONG_ONE_DIMENSION = (
    conversions.Chunk,
    conversions.Split,
    conversions.Concatenate,
    conversions.Interleave,
)


@dataclass(kw_only=True)
class _TensorSource:
    """The stored tensors from which one of the model's tensors is made, or several if a conversion splits them."""

    first_target: str
    converter: Any
    """transformers' `WeightConverter`, or None if one stored tensor is taken as it is."""
    stored_names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names that each of the converter's patterns has matched, such as one for each expert."""


class PretrainedTensors:
    """The tensors of a model's files, under the names and in the shapes that the transformers model has them."""

    def __init__(self, folder: Path, model: Any) -> None:
        """Match the files to a model on the meta device, and refuse them if they do not fit it.

        The model is left as `from_pretrained` leaves it, but for the values of its parameters: its buffers are on the
        CPU, a tied head with other values in the files is untied, and it knows the conversions for an export to undo.
        A scalar head that the files lack is set to zeros, on the CPU.
        """
        self._folder = folder
        self._model = model
        self._stored = StoredTensors(folder)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._sources: dict[str, _TensorSource] = {}
        for source in self._match_names():
            self._add(source)
        self._resolve_ties()
        missing = sorted(self._shapes.keys() - self._sources.keys() - {SCALAR_HEAD})
        if missing:
            raise LongreinError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
        self._fill_buffers()
        if SCALAR_HEAD in self._shapes and SCALAR_HEAD not in self._sources:
            model.score.weight = torch.nn.Parameter(torch.zeros_like(model.score.weight, device="cpu"))

    @torch.no_grad()
    def read_into(self, name: str, part: Tensor, indices: PartIndices) -> None:
        """Fill `part`, which may have any device and dtype, with that part of one of the model's tensors."""
        shape = self._shapes[name]
        if not shape:
            part.copy_(self._read_whole(name))
            return
        column_indices = {dim: chosen for dim, chosen in indices.items() if dim != 0}
        filled = 0
        for block in self._blocks(name, indices.get(0, torch.arange(shape[0]))):
            part[filled : filled + len(block)].copy_(part_of(block, column_indices))
            filled += len(block)

    def stored_names(self, name: str) -> list[list[str]]:
        """Return the names in the files of what one of the model's tensors is made from, if they have it at all.

        There is a list for each projection that is fused in it, with a name for each expert that is stored apart.
        """
        if name not in self._sources:
            return []
        source = self._sources[name]
        patterns = source.stored_names if source.converter is None else source.converter.source_patterns
        return [source.stored_names[pattern] for pattern in patterns]

    def expert_names(self, name: str) -> list[list[str]]:
        """Return `stored_names` if the tensor only stacks experts and fuses their projections by rows, or else none."""
        converter = self._sources[name].converter if name in self._sources else None
        operations = [] if converter is None else converter.operations
        steps = [(type(operation), getattr(operation, "dim", None)) for operation in operations]
        stacking = (conversions.MergeModulelist, 0)
        return self.stored_names(name) if steps in ([stacking], [stacking, (conversions.Concatenate, 1)]) else []

    def shape(self, name: str) -> torch.Size:
        """Return the whole shape of one of the model's tensors."""
        shape: torch.Size = self._shapes[name]
        return shape

    def keeps_stored_matrices(self, name: str) -> bool:
        """Return whether a tensor is a stored one, or stacks experts whose stored projections follow each other."""
        return self._sources[name].converter is None or bool(self.expert_names(name))

    def _match_names(self) -> list[_TensorSource]:
        """Group the stored tensors by what transformers would make of them."""
        model = self._model
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, conversions.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, conversions.WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = model.base_model_prefix
        sources: dict[str, _TensorSource] = {}
        for stored_name in sorted(self._stored.names, key=conversions.dot_natural_key):
            name, pattern = conversions.rename_source_key(stored_name, renamings, converters, prefix, self._shapes)
            if name not in self._shapes and stored_name in self._shapes:
                name = stored_name
                pattern = None
            if name in self._shapes:
                converter = None if pattern is None else converter_of[pattern]
                source = sources.setdefault(name, _TensorSource(first_target=name, converter=converter))
                source.stored_names[pattern or name].append(stored_name)
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]
        return list(sources.values())

    def _add(self, source: _TensorSource) -> None:
        """Find which tensors a source gives, by converting tensors with no data, and check their shapes."""
        try:
            targets = self._convert(source, source.stored_names, self._stored.empty)
        except RuntimeError as error:
            raise self._misfit(f"the parts of {source.first_target} cannot be put together ({error})") from error
        for name, tensor in targets.items():
            if name not in self._shapes:
                continue
            if tensor.shape != self._shapes[name]:
                raise self._misfit(f"{name} has the shape {list(tensor.shape)}, not {list(self._shapes[name])}")
            self._sources[name] = source

    def _misfit(self, reason: str) -> LongreinError:
        return LongreinError(
            f"The weights in {self._folder} do not fit its config.json: {reason}. Download or save the model again."
        )

    def _resolve_ties(self) -> None:
        """Give tied tensors one source, but untie a tensor that has values of its own in the files."""
        names_by_parameter = defaultdict[Tensor, list[str]](list)
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names_by_parameter[parameter].append(name)
        for parameter, names in names_by_parameter.items():
            first = next((name for name in names if name in self._sources), None)
            if first is None:
                continue
            for name in names:
                if name not in self._sources:
                    self._sources[name] = self._sources[first]
                elif name != first and not self._have_equal_values(first, name):
                    set_tensor(self._model, name, torch.nn.Parameter(torch.empty_like(parameter)))

    def _have_equal_values(self, first: str, second: str) -> bool:
        if self._sources[first].converter or self._sources[second].converter:  # Their blocks may be of other sizes.
            return torch.equal(self._read_whole(first), self._read_whole(second))
        rows = torch.arange(self._shapes[first][0])
        pairs = zip(self._blocks(first, rows), self._blocks(second, rows), strict=True)
        return all(torch.equal(left, right) for left, right in pairs)

    def _fill_buffers(self) -> None:
        """Read the buffers that are stored, and have transformers compute the others, such as rotary frequencies."""
        model = self._model
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            set_tensor(model, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()
        kept_in_fp32 = model._get_dtype_plan(model.dtype)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name in self._sources:
                dtype = torch.float32 if any(pattern in name for pattern in kept_in_fp32) else buffer.dtype
                set_tensor(model, name, self._read_whole(name).to(dtype, copy=True))

    def _blocks(self, name: str, rows: Tensor) -> Iterator[Tensor]:
        """Yield these rows of a tensor in order, in the files' dtype, and a few at a time if its conversion allows."""
        source = self._sources[name]
        read_rows = self._row_reader(source)
        if read_rows is None:
            yield self._read_whole(name)[rows]
            return
        rows_per_block = max(1, _BLOCK_ELEMENTS // max(1, math.prod(self._shapes[name][1:])))
        for run in runs_of(rows):
            for start in range(run.start, run.stop, rows_per_block):
                block = slice(start, min(start + rows_per_block, run.stop))
                yield _target(read_rows(block), name)

    def _row_reader(self, source: _TensorSource) -> Callable[[slice], dict[str, Tensor]] | None:
        """Return a function that converts some rows alone, or None if the conversion needs the whole tensors."""
        operations = [] if source.converter is None else source.converter.operations
        stored_names = source.stored_names

        def from_stored_rows(rows: slice) -> dict[str, Tensor]:
            return self._convert(source, stored_names, partial(self._stored.rows, rows=rows))

        def from_one_tensor_for_each_row(rows: slice) -> dict[str, Tensor]:
            names_of_rows = {pattern: names[rows] for pattern, names in stored_names.items()}
            return self._convert(source, names_of_rows, self._stored.__getitem__)

        if all(map(_keeps_rows_apart, operations)):
            return from_stored_rows
        stacks_rows = isinstance(operations[0], conversions.MergeModulelist) and operations[0].dim == 0
        if stacks_rows and all(map(_keeps_rows_apart, operations[1:])):
            return from_one_tensor_for_each_row
        return None

    def _read_whole(self, name: str) -> Tensor:
        source = self._sources[name]
        return _target(self._convert(source, source.stored_names, self._stored.__getitem__), name)

    def _convert(
        self, source: _TensorSource, stored_names: Mapping[str, list[str]], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Run a source's conversion on what `read` gives for each of these names."""
        target = source.first_target
        first_name = next(iter(stored_names.values()))[0]
        if source.converter is None or _is_left_as_stored(source, self._stored.empty(first_name), self._shapes[target]):
            return {target: read(first_name)}
        converter = copy.deepcopy(source.converter)
        for pattern, names in stored_names.items():
            for name in names:
                converter.add_tensor(target, name, pattern, partial(read, name))
        converted = converter.convert(target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def _target(converted: dict[str, Tensor], name: str) -> Tensor:
    """Pick a tensor from a conversion's results. A tied tensor finds its values under the other one's name."""
    return converted[name] if name in converted else next(iter(converted.values()))


def _is_left_as_stored(source: _TensorSource, stored: Tensor, shape: torch.Size) -> bool:
    """Return whether the conversion only transposes a tensor of the wrong shape, and this one has the right shape."""
    [first, *others] = source.converter.operations
    return not others and isinstance(first, conversions.Transpose) and first.check_dims and stored.shape == shape


def _keeps_rows_apart(operation: Any) -> bool:
    """Return whether each row of an operation's results comes from the same row of its inputs alone."""
    if type(operation) is conversions.Transpose:
        return bool(operation.dim0 > 0 and operation.dim1 > 0)
    return type(operation) in _OPERATIONS_ALONG_ONE_DIMENSION and operation.dim > 0


def runs_of(indices: Tensor) -> list[slice]:
    """Cut a list of indices into its runs of consecutive ones."""
    ends = (indices.diff() != 1).nonzero().flatten() + 1
    return [slice(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(ends) if len(run)]


def part_of(tensor: Tensor, indices: PartIndices) -> Tensor:
    """Take a part of a tensor that is on the CPU."""
    for dim, chosen in indices.items():
        tensor = tensor.index_select(dim, chosen)
    return tensor


def set_tensor(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or the buffer that has this dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
