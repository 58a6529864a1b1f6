"""The `[trainer]` table."""

import math
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config, MayHoldKeys, RunIdentity, Timeout, optional_table
from longrein.engines.weight_sync.base import WeightSync
from longrein.models.quantization.formats import QuantizationFormat
from longrein.runtime.accelerator import Precision
from longrein.trainer.algorithms.recipe import Recipe
from longrein.trainer.backends.base import OPTIONAL_SETTINGS, Backend, advice_for
from longrein.trainer.layouts import ParallelLayout, check_layout


def default_micro_batch_tokens(*, on_gpu: bool, checkpointing: bool) -> int:
    """Return the tokens of a pass if the config gives none. The two sizes' activations take about as much memory."""
    return 32768 if on_gpu and checkpointing else 4096


class Lora(Config):
    """A low-rank adapter, which is trained in place of the model's own weights."""

    rank: PositiveInt = 32
    """The inner size of the two matrices that the adapter adds to each layer."""
    alpha: PositiveInt = 32
    """The adapter's output is multiplied by `alpha / rank`."""
    modules: list[str] | None = Field(None, min_length=1)
    """The last names of the linear layers to adapt, such as "q_proj". By default these are all but the head, or in a
    mixture of experts only those of attention."""


class BackendConfig(Config):
    """The keys of `[trainer]` that every kind of training has: the backend, its layout, the optimizer and checkpoints.

    The keys from `ranks` to `draft_head` mean the same on every backend, but not every backend has them all. One
    that the chosen backend lacks must stay at its default.
    """

    backend: Backend = optional_table()
    """What holds the model and computes its gradient. Give its kind, or a table with `kind` and its own options."""
    ranks: PositiveInt = 1
    """The devices that share the model. The built-in backends run a process for each, on a GPU if there are any."""
    tensor_parallel: PositiveInt = 1
    """How many ranks split each layer."""
    context_parallel: PositiveInt = 1
    """How many ranks split each micro-batch's tokens."""
    pipeline_parallel: PositiveInt = 1
    """How many stages the layers are divided into."""
    expert_parallel: PositiveInt = 1
    """How many ranks of a stage divide its experts among them."""
    precision: Precision | None = None
    """The precision of the arithmetic. By default it is bf16 on a GPU and fp32 on a CPU.

    With "auto", a CPU too computes in bf16 if it has instructions for that.
    """
    activation_checkpointing: bool = False
    """Whether each layer is computed again in the backward pass, which saves memory and costs time."""
    cpu_offload: bool = False
    """Whether weights, gradients and the optimizer wait in the host's memory while not in use. FSDP only."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. A longer sequence gets a pass to itself.

    By default it is 32768 on a GPU with `activation_checkpointing`, and otherwise 4096.
    """
    quantization: RunIdentity[QuantizationFormat | None] = None
    """The format in which the engines hold the model. The trainer computes with the same values, and exports in it.

    A release in this format is served as it is. By default the engines hold bf16, whatever the model's files have.
    """
    lora: RunIdentity[Lora | None] = None
    """The adapter to train. Without one, all the model's weights are trained."""
    draft_head: RunIdentity[bool] = False
    """Whether the model's draft head (its MTP layer) learns to predict the policy, and is published with it.

    It has an optimizer and a clipping of its own, and changes nothing in the policy's updates.
    """
    draft_learning_rate: PositiveFloat | None = None
    """The draft head's learning rate, which follows the same schedule. By default it is `learning_rate`."""
    env: MayHoldKeys[dict[str, str]] = {}
    """Variables that are added to the environment of the trainer's processes, such as CUDA_VISIBLE_DEVICES."""
    collective_timeout: Timeout[PositiveFloat] = Field(default=1800, le=30 * 24 * 3600)
    """Seconds for which a rank waits for the others, as they join or in a collective, before the trainer fails."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's learning rate, after any warm-up and before any decay."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up. A decay would reach 0 just after the last step."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises in a straight line to its full value."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay rates of AdamW's averages of the gradient and of its square."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, which applies to every trained tensor."""
    max_grad_norm: PositiveFloat = 1.0
    """A gradient with a larger norm is scaled down to this one."""
    checkpoint_every: PositiveInt = 10
    """The steps between checkpoints. The last step always has one. With `[online]`, the default is 1."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept. That of the best evaluation is kept besides."""
    weight_sync: WeightSync = optional_table()
    """How each new version of the weights gets to the engines. A table with only `kind` can be given as that name."""
    snapshot_every: PositiveInt = 50
    """The steps between full copies of the weights, from which a new engine catches up."""
    keep_snapshots: PositiveInt = 2
    """How many such copies are kept. Older versions are deleted, but for those of the checkpoints that are kept."""
    profile_steps: list[PositiveInt] = []
    """The steps of which each rank writes the torch profiler's trace, into the run's `profiles/`."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        for key in OPTIONAL_SETTINGS:
            is_default = getattr(self, key) == BackendConfig.model_fields[key].default
            if not is_default and key not in self.backend.supported_settings:
                raise ValueError(f"{key} needs {advice_for(key)}")
        if self.draft_head and self.lora is not None:
            raise ValueError("draft_head cannot go with lora, since only the adapter is published. Remove one of them")
        if self.draft_learning_rate is not None and not self.draft_head:
            raise ValueError("draft_learning_rate has no effect without draft_head = true")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")
        return self

    @property
    def layout(self) -> ParallelLayout:
        """The keys that divide the model among the ranks."""
        return ParallelLayout(
            ranks=self.ranks,
            tensor_parallel=self.tensor_parallel,
            context_parallel=self.context_parallel,
            pipeline_parallel=self.pipeline_parallel,
            expert_parallel=self.expert_parallel,
        )

    @property
    def processes(self) -> int:
        """The number of processes to start for the trainer."""
        return self.backend.process_count(self.layout)

    def tokens_per_pass(self, *, on_gpu: bool) -> int:
        """Return `micro_batch_tokens`, or its default for the device."""
        default = default_micro_batch_tokens(on_gpu=on_gpu, checkpointing=self.activation_checkpointing)
        return self.micro_batch_tokens or default

    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        """Explain why the backend cannot train a model in this layout, or return None if it can."""
        for key, size in vars(layout).items():
            if size > 1 and key not in self.backend.supported_settings:
                return f"The backend has no trainer.{key}"
        return self.backend.layout_unsupported_reason(layout, model_config)

    def check_layout(self, model_config: dict[str, Any]) -> None:
        """Refuse the layout if it cannot divide the model that has this config.json."""
        check_layout(self.layout, lambda layout: self.layout_unsupported_reason(layout, model_config))

    def lr_scale(self, step: int, steps: int) -> float:
        """Return the schedule's multiplier for the learning rate at a step, which is counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        progress = (step - self.warmup_steps - 1) / (steps - self.warmup_steps)
        match self.schedule:
            case "constant":
                return 1
            case "linear":
                return 1 - progress
            case "cosine":
                return (1 + math.cos(math.pi * progress)) / 2


class TrainerConfig(BackendConfig, Recipe):
    """The `[trainer]` table of a run that learns from episodes: the backend's keys, and those of the RL recipe."""
