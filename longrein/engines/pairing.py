"""Which of an engine's tensors come from which of a model file's, as far as their names tell."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

LayerPath = tuple[str, ...]
"""A name's words from its layer's number on, such as ("3", "mlp", "up_proj", "weight").

Engines often name what comes before the number differently from the file.
"""
LayerStack = dict[str, LayerPath]
"""The tensors of one numbered list of layers, such as the decoder or a vision tower, by their full names."""


@dataclass(frozen=True, kw_only=True)
class TensorPairing:
    """Tensors of the model's file, and those that one rank of an engine makes of them."""

    rank: int
    file_names: tuple[str, ...]
    engine_names: tuple[str, ...]


def pair_tensors(
    rank: int, engine_names: Iterable[str], file_shapes: Mapping[str, Sequence[int]]
) -> list[TensorPairing]:
    """Pair one matrix of each kind, from the first layer that has it.

    A tensor belongs to the innermost module that both sides have. So `o_proj` pairs with `o_proj`, and a fused
    `qkv_proj` with the `q_proj`, `k_proj` and `v_proj` beside it.
    """
    file_decoder = _decoder(file_shapes)
    file_modules = _modules(file_decoder.values())
    parameters = [name for name in engine_names if name.endswith("weight") or name in file_shapes]  # Not buffers.
    engine_decoder = max(
        _stacks(parameters), key=lambda stack: len(_modules(stack.values()) & file_modules), default={}
    )
    common_modules = file_modules & _modules(engine_decoder.values())
    in_file = _group_by_module(file_decoder, common_modules)
    in_engine = _group_by_module(engine_decoder, common_modules)

    by_kind: dict[LayerPath, TensorPairing] = {}
    for module in sorted(in_file.keys() & in_engine.keys(), key=lambda path: (int(path[0]), path)):
        has_matrix = any(len(file_shapes[name]) > 1 for name in in_file[module])  # A norm seldom moves in bf16.
        kind = tuple(word for word in module if not word.isdecimal())
        if has_matrix and kind not in by_kind:
            by_kind[kind] = TensorPairing(
                rank=rank, file_names=tuple(in_file[module]), engine_names=tuple(in_engine[module])
            )
    return list(by_kind.values())


def first_layer(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Return the names of the tensors in the decoder's first layer."""
    return [name for name, path in _decoder(shapes).items() if path[0] == "0"]


def _decoder(shapes: Mapping[str, Sequence[int]]) -> LayerStack:
    """Find the largest stack of layers. An engine may leave out the others, such as a vision tower or a draft head."""
    return max(_stacks(shapes), key=lambda stack: sum(math.prod(shapes[name]) for name in stack), default={})


def _stacks(names: Iterable[str]) -> list[LayerStack]:
    by_prefix = defaultdict[str, LayerStack](dict)
    for name in sorted(names):
        match = re.fullmatch(r"(.*?)\.(\d+\..+)", name)
        if match:
            prefix, path = match.groups()
            by_prefix[prefix][name] = tuple(path.split("."))
    return list(by_prefix.values())


def _modules(paths: Iterable[LayerPath]) -> set[LayerPath]:
    """Return the paths, and those of all the modules that they are in."""
    return {path[:length] for path in paths for length in range(1, len(path) + 1)}


def _group_by_module(stack: LayerStack, modules: set[LayerPath]) -> dict[LayerPath, list[str]]:
    """Put each tensor's name under the innermost of the modules that it is in."""
    groups = defaultdict(list)
    for name, path in stack.items():
        enclosing = _modules([path]) & modules
        if enclosing:
            groups[max(enclosing, key=len)].append(name)
    return groups
