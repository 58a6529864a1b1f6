"""How the trainer's ranks divide a model, and the rules that any backend's layout must keep. This imports no torch."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from longrein.types.errors import LongreinError

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
"""The names under which a config.json gives the number of experts in a layer."""
_LAYOUTS_OFFERED = 3


@dataclass(frozen=True, kw_only=True)
class ParallelLayout:
    """The keys of `[trainer]` that divide a model among ranks. What they leave over is data parallelism."""

    ranks: int = 1
    """The devices that share the model."""
    tensor_parallel: int = 1
    """The ranks that split each layer."""
    context_parallel: int = 1
    """The ranks that split each micro-batch's tokens."""
    pipeline_parallel: int = 1
    """The stages that the layers are divided into."""
    expert_parallel: int = 1
    """The ranks of a stage that divide its experts among them."""

    @property
    def model_parallel(self) -> int:
        """The number of ranks that work on one micro-batch together."""
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel


def experts_of(model_config: dict[str, Any]) -> int:
    """Return how many experts each sparse layer has, by the model's config.json. A dense model has 0."""
    return next((model_config[key] for key in _EXPERT_COUNT_KEYS if model_config.get(key)), 0)


def uneven_split(layout: ParallelLayout, model_config: dict[str, Any], *, expert_parts: int) -> str | None:
    """Explain which of a transformer's sizes the layout cannot divide, if any.

    `expert_parts` is the number of ranks among which the backend would divide a layer's experts.
    """
    tensor = layout.tensor_parallel
    stages = layout.pipeline_parallel
    group_sizes = {
        "tensor_parallel times context_parallel": tensor * layout.context_parallel,
        "expert_parallel": layout.expert_parallel,
    }
    for name, size in group_sizes.items():
        if layout.ranks % (size * stages):
            product = f"{name} times pipeline_parallel" if stages > 1 else name
            return f"trainer.ranks is {layout.ranks}, and must be a multiple of {product}, which is {size * stages}"
    if layout.expert_parallel > 1 and not experts_of(model_config):
        return "The model has no experts for trainer.expert_parallel to divide"

    parts_by_key = {
        "num_attention_heads": tensor * layout.context_parallel,
        "num_key_value_heads": tensor,
        "num_global_key_value_heads": tensor,
        "linear_num_key_heads": layout.context_parallel,
        "n_groups": layout.context_parallel,
        "intermediate_size": tensor,
        **dict.fromkeys(_EXPERT_COUNT_KEYS, expert_parts),
    }
    if model_config.get("n_shared_experts") or model_config.get("shared_expert_intermediate_size"):
        parts_by_key["moe_intermediate_size"] = tensor
        parts_by_key["shared_expert_intermediate_size"] = tensor
    for key, parts in parts_by_key.items():
        count = model_config.get(key)
        if isinstance(count, int) and count % parts:
            return f"The model's {key} is {count}, which cannot be split {parts} ways"

    layers = model_config.get("num_hidden_layers", stages)
    if math.ceil(layers / stages) * (stages - 1) >= layers:
        return f"The model's {layers} layers cannot fill {stages} stages, of which only the last may be shorter"
    return None


def check_layout(layout: ParallelLayout, unsupported_reason: Callable[[ParallelLayout], str | None]) -> None:
    """Refuse a layout that cannot work, and name the overrides that give the nearest ones that can."""
    reason = unsupported_reason(layout)
    if reason is None:
        return

    def distance(other: ParallelLayout) -> tuple[float, int]:
        ratios = [new / old for new, old in zip(vars(other).values(), vars(layout).values(), strict=True)]
        return sum(abs(math.log(ratio)) for ratio in ratios), -other.ranks

    working = [other for other in _alternatives(layout) if unsupported_reason(other) is None]
    if not working:
        raise LongreinError(f"{reason}.")
    lines = [f"{reason}. The nearest layouts that work:"]
    for other in sorted(working, key=distance)[:_LAYOUTS_OFFERED]:
        changes = [f"trainer.{key}={size}" for key, size in vars(other).items() if size != getattr(layout, key)]
        lines.append("  " + " ".join(changes))
    raise LongreinError("\n".join(lines))


def _alternatives(layout: ParallelLayout) -> Iterator[ParallelLayout]:
    """Yield every other way to divide the same ranks, and the same division of the nearest numbers of ranks."""
    divisors = [size for size in range(1, layout.ranks + 1) if layout.ranks % size == 0]
    for tensor, context, stages, expert in itertools.product(divisors, repeat=4):
        if layout.ranks % (tensor * context * stages) == 0:
            yield ParallelLayout(
                ranks=layout.ranks,
                tensor_parallel=tensor,
                context_parallel=context,
                pipeline_parallel=stages,
                expert_parallel=expert,
            )
    stage_size = math.lcm(layout.tensor_parallel * layout.context_parallel, layout.expert_parallel)
    unit = stage_size * layout.pipeline_parallel
    for count in {max(1, layout.ranks // unit), math.ceil(layout.ranks / unit)}:
        yield replace(layout, ranks=unit * count)
