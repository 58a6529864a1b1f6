"""Which ways of dividing the trainer's ranks a model allows. This imports no torch."""

import itertools
import math
from typing import Any, NamedTuple

from longrein.types.errors import LongreinError

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_OFFERED = 3


class Layout(NamedTuple):
    ranks: int
    tensor_parallel: int
    context_parallel: int
    pipeline_parallel: int
    expert_parallel: int


def experts_of(model: dict[str, Any]) -> int:
    """In each layer that has any. `model` is its config.json."""
    return next((model[key] for key in _EXPERTS if model.get(key)), 0)


def check_layout(layout: Layout, backend: str, model: dict[str, Any]) -> None:
    if (why := obstacle(layout, backend, model)) is None:
        return
    sizes = [size for size in range(1, layout.ranks + 1) if layout.ranks % size == 0]
    megatron = sizes if backend == "megatron" else [1]
    others = [Layout(layout.ranks, *each) for each in itertools.product(sizes, sizes, megatron, megatron)]
    unit = math.lcm(layout.tensor_parallel * layout.context_parallel, layout.expert_parallel) * layout.pipeline_parallel
    others += [
        layout._replace(ranks=unit * count) for count in {max(1, layout.ranks // unit), -(-layout.ranks // unit)}
    ]

    def distance(other: Layout) -> tuple[float, int]:
        return sum(abs(math.log(a / b)) for a, b in zip(other, layout, strict=True)), -other.ranks

    nearest = sorted((other for other in others if not obstacle(other, backend, model)), key=distance)[:_OFFERED]
    lines = (
        " ".join(
            f"trainer.{key}={new}" for key, new, old in zip(layout._fields, other, layout, strict=True) if new != old
        )
        for other in nearest
    )
    raise LongreinError(f"{why}. The nearest layouts that work:\n" + "\n".join(f"  {line}" for line in lines))


def obstacle(layout: Layout, backend: str, model: dict[str, Any]) -> str | None:
    ranks, tensor, context, stages, expert = layout
    for name, size in {"tensor_parallel times context_parallel": tensor * context, "expert_parallel": expert}.items():
        if ranks % (size * stages):
            name += " times pipeline_parallel" * (stages > 1)
            return f"trainer.ranks is {ranks}, and must be a multiple of {name}, which is {size * stages}"
    if expert > 1 and not experts_of(model):
        return "The model has no experts for trainer.expert_parallel to divide"
    ways = {"num_attention_heads": tensor * context, "num_key_value_heads": tensor, "intermediate_size": tensor}
    ways |= dict.fromkeys(_EXPERTS, expert if backend == "megatron" else tensor)
    if model.get("n_shared_experts") or model.get("shared_expert_intermediate_size"):
        ways |= {"moe_intermediate_size": tensor, "shared_expert_intermediate_size": tensor}
    for key, parts in ways.items():
        if isinstance(whole := model.get(key), int) and whole % parts:
            return f"The model's {key} is {whole}, which cannot be split {parts} ways"
    if math.ceil((layers := model.get("num_hidden_layers", stages)) / stages) * (stages - 1) >= layers:
        return f"The model's {layers} layers cannot fill {stages} stages, of which only the last may be shorter"
    return None
