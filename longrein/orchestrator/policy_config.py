"""The `[policies.NAME]` tables. A config without any has one policy, which has no name."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from longrein.config.base import Config, ConfigPath, ModelName, RunIdentity, ScoreNeutral, TemplateArguments, table_of
from longrein.engines.config import Engine, HostedEngine
from longrein.trainer.algorithms.recipe import Recipe, merged
from longrein.trainer.config import TrainerConfig

_WHOLE_RUNS = ("checkpoint_every", "keep_checkpoints", "keep_snapshots")


class PolicyConfig(Config):
    model: ModelName
    chat_template: ConfigPath | None = None
    chat_template_kwargs: TemplateArguments = {}
    frozen: RunIdentity[bool] = False
    """Whether it only answers, and is never trained."""
    adapter: RunIdentity[ConfigPath | None] = None
    """A peft folder to serve on the model."""
    engine: Engine
    trainer: ScoreNeutral[TrainerConfig | None] = None
    """None if it is frozen."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.frozen and self.trainer:
            raise ValueError("a frozen policy takes no trainer table")
        if isinstance(self.engine, HostedEngine) and (self.adapter or self.chat_template or self.chat_template_kwargs):
            raise ValueError("a hosted model takes no adapter, chat_template or chat_template_kwargs")
        self.check_engine()
        return self

    @property
    def keeps_model(self) -> bool:
        """Whether its engines can go on holding the model as it is, and so serve other policies too."""
        return self.trainer is None or self.trainer.lora is not None

    def check_engine(self) -> None:
        engine, trainer = self.engine, self.trainer
        if engine.colocate and trainer and trainer.backend == "megatron":
            raise ValueError('engine.colocate needs trainer.backend = "fsdp", which can wait in the host\'s memory')
        if adapted := (self.adapter and "adapter") or (trainer and trainer.lora and "trainer.lora"):
            if engine.kv == "keep":
                raise ValueError(
                    f'engine.kv = "keep" has no effect with {adapted}: each adapter has a cache of its own'
                )
            if getattr(engine, "data_parallel", 1) > 1:
                raise ValueError("an engine with data_parallel cannot load adapters as it runs. Use engine.replicas")


def inherit(own: Any, run: Mapping[str, Any]) -> Any:
    """A policy's table, laid over the run's settings, which are validated already."""
    if not isinstance(own, dict):
        return own
    of_the_model = ("model", "chat_template", "chat_template_kwargs")
    table = {key: run[key] for key in of_the_model if key in run and "model" not in own} | own
    for key in ("engine",) if own.get("frozen") is True else ("engine", "trainer"):
        if isinstance(given := own.get(key, {}), dict):
            common = table_of(run[key], exclude_unset=True) if key in run else {}
            table[key] = merged(_kept(common, given), given)
    return table


def _kept(common: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """What was chosen for another engine, or as part of another recipe, does not carry over."""
    if own.get("kind", common.get("kind")) != common.get("kind") or "url" in own:
        return {}
    if own.get("preset", common.get("preset")) != common.get("preset"):
        return {key: value for key, value in common.items() if key not in Recipe.model_fields}
    return common


def check_together(policies: Mapping[str, PolicyConfig], trainer: TrainerConfig) -> None:
    for name, policy in policies.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"{name!r} cannot name a policy or its folder. Use up to 64 letters, digits, - and _")
        for key in _WHOLE_RUNS if policy.trainer else ():
            if getattr(policy.trainer, key) != getattr(trainer, key):
                raise ValueError(f"policies.{name}.trainer.{key}: policies are saved together, so set trainer.{key}")
    fleets = {(each.model, repr(each.engine)) if each.keeps_model else name: each for name, each in policies.items()}
    places = Counter(place for each in fleets.values() for place in (*each.engine.urls, each.engine.port) if place)
    if twice := next((place for place, count in places.items() if count > 1), None):
        raise ValueError(
            f"two policies need engines of their own, and both have {twice}. Set engine.url or engine.port for each"
        )
