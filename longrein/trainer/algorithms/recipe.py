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
    """On-policy distillation: it scores the policy's tokens, and the gap is added to their advantage."""

    model: ModelName
    coefficient: PositiveFloat = 1.0


class Critic(Config):
    """The model once more, with a value head."""

    learning_rate: PositiveFloat | None = None
    """By default the policy's."""
    clip: PositiveFloat = 0.5


class Experts(Config):
    """For a mixture of experts."""

    replay: bool = False
    """Whether each token is trained through the experts that the engine chose for it."""
    balance: NonNegativeFloat = 0.0
    """The coefficient of the load-balancing loss, which costs a forward pass."""


class Recipe(Config):
    preset: NamesFile[str | None] = None
    advantage: TokenAdvantage = optional_table()
    loss: Loss = optional_table()
    reduction: Reduction = "token-mean"
    max_length: PositiveInt = 20_480
    """Sampled tokens in an episode, for the constant-length reduction and for `overlong`."""
    anchor: Literal["sampler", "trainer"] = "sampler"
    """Whose logprobs the loss takes its ratio against. The trainer's, from before the step, cost a forward pass."""
    corrections: list[Correction] = []
    kl: KL | None = None
    entropy_bonus: float = 0.0
    overlong: Overlong = Overlong()
    dynamic_sampling: NonNegativeInt = 0
    """Batches of groups with equal rewards that one step may discard. 0 keeps them all."""
    teacher: Teacher | None = None
    critic: Critic = Critic()
    experts: Experts = Experts()
    minibatches: PositiveInt = 1
    """Updates that each pass over a step's episodes is divided into."""
    passes: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict) or not isinstance(name := table.get("preset"), str):
            return table
        name = anchored(name, folder_of(name, info))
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
        if self.max_length != Recipe.model_fields["max_length"].default and not (
            self.overlong.buffer or self.reduction == "constant-length"
        ):
            raise ValueError("max_length is used only by overlong.buffer and constant-length. See rollout.max_tokens")
        if isinstance(self.advantage, Zero) and (self.dynamic_sampling or not self.teacher):
            raise ValueError('advantage.kind = "zero" reads no reward, so it needs a teacher and no dynamic_sampling')
        return self

    @property
    def has_critic(self) -> bool:
        return isinstance(self.advantage, GAE)

    @property
    def active_kl(self) -> KL | None:
        return self.kl if self.kl and self.kl.coefficient else None


def merged(preset: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A table of one's own adds to the preset's, unless it is of another kind."""
    merged = preset | own
    for key, table in own.items():
        base = preset.get(key)
        if isinstance(table, dict) and isinstance(base, dict) and table.get("kind") in (None, base.get("kind")):
            merged[key] = base | table
    return merged
