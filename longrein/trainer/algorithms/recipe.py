"""The keys of `[trainer]` that say what is learned from episodes, and how a preset fills them in."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, model_validator

from longrein.config.base import Config, ModelName, NamesFile, folder_of, optional_table
from longrein.config.plugins import anchored, find
from longrein.trainer.algorithms.advantages import GAE, TokenAdvantage, Zero
from longrein.trainer.algorithms.corrections import Correction
from longrein.trainer.algorithms.losses import Loss
from longrein.trainer.algorithms.penalties import KL, Overlong
from longrein.trainer.algorithms.reductions import Reduction
from longrein.types.errors import LongreinError


class Teacher(Config):
    """A frozen model for on-policy distillation.

    It scores the tokens that the policy sampled, and coefficient * (its logprob - the old policy's) is added to each
    token's advantage.
    """

    model: ModelName
    """The teacher's hub name or folder. It must have the policy's vocabulary."""
    coefficient: PositiveFloat = 1.0
    """The weight of the teacher's term in the advantage."""


class Critic(Config):
    """The value model that GAE needs.

    It is a second copy of the model with a scalar head that starts at zero, and it has LoRA if the policy does.
    """

    learning_rate: PositiveFloat | None = None
    """The critic's learning rate. By default it is the policy's."""
    clip: PositiveFloat = 0.5
    """How far a value may move in one step before its loss is clipped."""


class Experts(Config):
    """Settings for training a mixture of experts."""

    replay: bool = False
    """Whether each token is trained through the experts that the engine chose for it (routing replay)."""
    balance: NonNegativeFloat = 0.0
    """The coefficient of the load-balancing loss, which costs a forward pass."""


class Recipe(Config):
    """The algorithm of a policy-gradient step.

    Each update minimizes this sum over its targets, where the weights come from `reduction`:

        weight * (corrections * loss + kl.coefficient * KL - entropy_bonus * entropy)

    A preset fills in these keys, and the user's own keys take precedence.
    """

    preset: NamesFile[str | None] = None
    """A published recipe such as "grpo" or "dapo", or "file.py:NAME" for a dict of these keys."""
    advantage: TokenAdvantage = optional_table()
    """How rewards become advantages. The default is the reward less its group's mean."""
    loss: Loss = optional_table()
    """The policy loss. The default is DPPO."""
    reduction: Reduction = "token-mean"
    """How the tokens' losses are averaged. verl calls this `loss_agg_mode`."""
    max_length: PositiveInt = 20_480
    """The episode length, in sampled tokens, that constant-length and `overlong` assume. It limits nothing."""
    anchor: Literal["sampler", "trainer"] = "sampler"
    """The old policy in the ratio exp(logprob - old_logprob).

    "sampler" uses the logprobs that the engine recorded, so the ratio also corrects for stale weights. "trainer"
    recomputes them before the step (`old_log_probs` in verl and slime), which costs a forward pass.
    """
    corrections: list[Correction] = []
    """Multipliers for the mismatch between the engine and the trainer. They need anchor = "trainer"."""
    kl: KL | None = None
    """A penalty for diverging from the model that the run started from."""
    entropy_bonus: float = 0.0
    """The weight of each token's entropy, which is subtracted from its loss."""
    overlong: Overlong = Overlong()
    """How long and truncated episodes are handled."""
    dynamic_sampling: NonNegativeInt = 0
    """How many batches of groups with equal rewards one step may discard and replace. 0 keeps them all."""
    teacher: Teacher | None = None
    """A model to distill from."""
    critic: Critic = Critic()
    """The value model's settings, for advantage.kind = "gae"."""
    experts: Experts = Experts()
    """Routing replay and load balancing, for a mixture of experts."""
    minibatches: PositiveInt = 1
    """The number of optimizer updates in each pass over a step's episodes."""
    passes: PositiveInt = 1
    """The number of passes over a step's episodes. verl calls this `ppo_epochs`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("preset"), str):
            return table
        name = anchored(table["preset"], folder_of(table["preset"], info))
        try:
            preset = find("longrein.presets", name)
        except LongreinError as error:
            raise ValueError(f"preset: {error}") from error
        if not isinstance(preset, dict):
            raise ValueError(f"the preset {name!r} must be a dict of the keys that it sets")
        return merged(preset, table) | {"preset": name}

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.corrections and self.anchor == "sampler":
            raise ValueError('corrections need anchor = "trainer": a ratio against the sampler corrects already')
        if self.critic != Critic() and not self.has_critic:
            raise ValueError('a critic is used only by advantage.kind = "gae", as in preset = "ppo"')
        if self.overlong.buffer > self.max_length:
            raise ValueError(f"overlong.buffer is {self.overlong.buffer}, and must be no more than max_length")
        uses_max_length = self.overlong.buffer > 0 or self.reduction == "constant-length"
        if self.max_length != Recipe.model_fields["max_length"].default and not uses_max_length:
            raise ValueError("max_length is used only by overlong.buffer and constant-length. See rollout.max_tokens")
        if isinstance(self.advantage, Zero) and (self.dynamic_sampling or not self.teacher):
            raise ValueError('advantage.kind = "zero" reads no reward, so it needs a teacher and no dynamic_sampling')
        return self

    @property
    def has_critic(self) -> bool:
        """Whether a value model is trained beside the policy."""
        return isinstance(self.advantage, GAE)

    @property
    def active_kl(self) -> KL | None:
        """The KL penalty, or None if there is none or its coefficient is 0."""
        return self.kl if self.kl and self.kl.coefficient else None


def merged(preset: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Lay the user's settings over a preset. A table adds to the preset's table, unless it is of another kind."""
    merged = preset | settings
    for key, table in settings.items():
        base = preset.get(key)
        if isinstance(table, dict) and isinstance(base, dict) and table.get("kind") in (None, base.get("kind")):
            merged[key] = base | table
    return merged
