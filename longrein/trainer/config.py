"""The `[trainer]` table."""

import math
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config, MayHoldKeys, RunIdentity, optional_table
from longrein.engines.weight_sync.base import WeightSync
from longrein.trainer import layouts
from longrein.trainer.algorithms.recipe import Recipe


class Lora(Config):
    rank: PositiveInt = 32
    alpha: PositiveInt = 32
    modules: list[str] | None = Field(None, min_length=1)
    """The last names of the linear layers to adapt. By default all but the head, or in a MoE only attention."""


class BackendConfig(Config):
    """What every loop has: the layout, the optimizer and the checkpoints."""

    backend: Literal["fsdp", "megatron"] = "fsdp"
    ranks: PositiveInt = 1
    """Processes that share the model, each with a GPU of its own if there are any."""
    tensor_parallel: PositiveInt = 1
    """Ranks that split each layer."""
    context_parallel: PositiveInt = 1
    """Ranks that split each micro-batch's tokens."""
    pipeline_parallel: PositiveInt = 1
    """Stages that the layers are divided into. With Megatron only."""
    expert_parallel: PositiveInt = 1
    """Ranks of a stage that divide its experts among them. With Megatron only."""
    env: MayHoldKeys[dict[str, str]] = {}
    """Added to their environment, such as CUDA_VISIBLE_DEVICES."""
    precision: Literal["bf16", "fp32"] | None = None
    """Of the arithmetic. By default bf16 on a GPU and fp32 on a CPU."""
    activation_checkpointing: bool = False
    cpu_offload: bool = False
    """Whether weights, gradients and the optimizer wait in the host's memory."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass. A longer sequence gets a pass to itself."""
    lora: RunIdentity[Lora | None] = None
    learning_rate: PositiveFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    checkpoint_every: PositiveInt = 10
    """Steps between checkpoints. The last step always has one. With `[online]`, the default is 1."""
    keep_checkpoints: PositiveInt = 2
    """The newest ones. That of the best evaluation is kept besides."""
    weight_sync: WeightSync = optional_table()
    """How each new version of the weights gets to the engines. By default, as a file of the elements that changed."""
    snapshot_every: PositiveInt = 50
    """Steps between full copies of the weights, from which a new engine catches up."""
    keep_snapshots: PositiveInt = 2
    """Versions from before these are deleted, but for those of the checkpoints that are kept."""
    profile_steps: list[PositiveInt] = []
    """Steps of which each rank writes the torch profiler's trace, into the run's `profiles/`."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.backend == "fsdp" and self.pipeline_parallel * self.expert_parallel > 1:
            raise ValueError('pipeline_parallel and expert_parallel need backend = "megatron"')
        if self.backend == "megatron" and self.cpu_offload:
            raise ValueError('cpu_offload needs backend = "fsdp"')
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")
        return self

    def check_layout(self, model: dict[str, Any]) -> None:
        """`model` is its config.json."""
        layouts.check_layout(
            layouts.Layout(*(getattr(self, key) for key in layouts.Layout._fields)), self.backend, model
        )

    def rate_share(self, step: int, steps: int) -> float:
        """Of the learning rate, at a step counted from 1. A decay would reach 0 just after the last."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - self.warmup_steps - 1) / (steps - self.warmup_steps)
        return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]


class TrainerConfig(BackendConfig, Recipe):
    """For learning from episodes."""
