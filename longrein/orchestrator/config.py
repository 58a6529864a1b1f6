"""A run's config: the parts' own tables, put together, and the checks that span several of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from longrein.config.base import (
    Config,
    ConfigPath,
    IdentifiedBy,
    ModelName,
    ReachesAgents,
    RunIdentity,
    ScoreNeutral,
    TemplateArguments,
    optional_table,
    table_of,
)
from longrein.config.fields import longest_timeout
from longrein.config.redaction import SecretsConfig
from longrein.engines.config import Engine
from longrein.gateway.config import GatewayConfig
from longrein.harnesses.base import AnyHarness
from longrein.orchestrator.callbacks import Callback, EarlyStop
from longrein.orchestrator.launchers.ray.config import ClusterConfig
from longrein.orchestrator.policy_config import PolicyConfig, check_together, inherit
from longrein.rollout.config import EvalOverrides, OnlineConfig, RolloutConfig
from longrein.sandboxes.base import SandboxConfig
from longrein.tasks.samplers import Sampler
from longrein.tasks.suite import TaskSuite
from longrein.telemetry.config import TelemetryConfig
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.trainer.config import TrainerConfig
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, PolicyId

_OWN_EPISODES = {"concurrency", "prepare_ahead", "timeout", "retries", "on_stale"}


class _EvalSettings(EvalOverrides):
    """What `[eval]` and each of its sets can set."""

    samples: PositiveInt = 1
    """Episodes of each task."""
    pass_mark: float = 1.0
    """The reward at which an episode passes."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""

    @property
    def overrides(self) -> EvalOverrides:
        return EvalOverrides(**{key: getattr(self, key) for key in EvalOverrides.model_fields})


class EvalSet(_EvalSettings):
    """One of several held-out sets. The settings that it leaves out are those of `[eval]`."""

    tasks: TaskSuite


class EvalConfig(_EvalSettings):
    tasks: TaskSuite | None = None
    """`longrein eval` takes `[tasks]` if there are neither these nor `sets`."""
    sets: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], EvalSet] | None = Field(None, min_length=1)
    """In place of `tasks`: several held-out sets, by their names."""
    every: PositiveInt | None = None
    """Steps between evaluations. There is always one at step 0 and one at the end."""
    allow_overlap: bool = False
    """Whether a task may be in both sets."""

    @property
    def each_set(self) -> dict[str, EvalSet]:
        """By name. `tasks` is the set with the empty name."""
        if self.tasks is None:
            return self.sets or {}
        settings = {key: getattr(self, key) for key in _EvalSettings.model_fields}
        return {"": EvalSet.model_construct(tasks=self.tasks, **settings)}

    @model_validator(mode="before")
    @classmethod
    def _sets_inherit(cls, table: Any) -> Any:
        with suppress(AttributeError, LookupError, TypeError):  # Whatever is amiss is reported under its own key.
            common = {key: table[key] for key in _EvalSettings.model_fields if key in table}
            return {**table, "sets": {name: common | own for name, own in table["sets"].items()}}
        return table

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tasks and self.sets:
            raise ValueError("give either [eval.tasks] or [eval.sets]. To keep both, move the tasks into a named set")
        tables: list[_EvalSettings] = [*self.sets.values()] if self.sets else [self]
        for settings in tables:
            if "temperature" in settings.model_fields_set:
                continue
            if settings.samples > 1:
                raise ValueError("several samples need a temperature, or each is the same greedy episode")
            if settings.top_p or settings.top_k:
                raise ValueError("top_p and top_k need a temperature, as they have no effect on a greedy episode")
        return self


class LoopConfig(Config):
    """What every kind of training has."""

    run_dir: Path
    """Relative to where the command is run. Other paths are relative to the config file."""
    model: ModelName
    seed: RunIdentity[NonNegativeInt] = Field(0, lt=2**32)
    callbacks: list[Callback] = []
    telemetry: ScoreNeutral[TelemetryConfig] = optional_table()
    stall_timeout: ScoreNeutral[PositiveFloat | None] = None
    """Seconds that the run may stand still before it stops. By default, well beyond any other time-out."""
    secrets: SecretsConfig | None = None
    _file: Path | None = None

    def model_post_init(self, context: Any) -> None:
        file = (context or {}).get("file")
        self._file = file.resolve() if file else None

    @property
    def file(self) -> Path | None:
        """The file that it was read from."""
        return self._file

    @property
    def stall_seconds(self) -> float:
        return self.stall_timeout or max(4 * 3600, 2 * longest_timeout(self))

    @field_validator("run_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @model_validator(mode="after")
    def _can_stop_early(self) -> Self:
        early = any(isinstance(callback, EarlyStop) for callback in self.callbacks)
        if early and not getattr(getattr(self, "eval", None), "every", None):
            raise ValueError("early-stop looks at evaluations, so it needs eval.every")
        return self

    def as_table(self) -> dict[str, Any]:
        """With every default filled in and every path absolute. It has the keys too, so it is not for storing."""
        return table_of(self, exclude_none=True)


class RunConfig(LoopConfig):
    steps: PositiveInt = 100
    chat_template: ConfigPath | None = None
    """A Jinja file to use in place of the model's own."""
    chat_template_kwargs: TemplateArguments = {}
    history: HistoryMode = "sent"
    tasks: ReachesAgents[Annotated[TaskSuite | None, IdentifiedBy("kind", "source")]] = None
    sampler: Annotated[Sampler, IdentifiedBy("kind")] = optional_table()
    eval: ReachesAgents[EvalConfig | None] = None
    online: OnlineConfig | None = None
    """In place of tasks: learn from agents that run elsewhere."""
    harness: ReachesAgents[Annotated[AnyHarness | None, IdentifiedBy("kind")]] = None
    sandbox: ReachesAgents[SandboxConfig] = optional_table()
    engine: Engine = optional_table()
    gateway: GatewayConfig = optional_table()
    rollout: RolloutConfig = optional_table()
    trainer: ScoreNeutral[TrainerConfig] = optional_table()
    cluster: ClusterConfig | None = None
    policies: dict[str, PolicyConfig] | None = Field(None, min_length=1)
    """Last, as each is laid over the settings above."""
    _own_files: tuple[Path, ...] = ()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._own_files = (*([self.file] if self.file else []), *(self.tasks.input_files() if self.tasks else []))

    @property
    def own_files(self) -> tuple[Path, ...]:
        """Its file and those of its training tasks. A copy that is made for an evaluation still knows them."""
        return self._own_files

    @model_validator(mode="before")
    @classmethod
    def _needs_no_model_if_each_policy_has_one(cls, table: Any) -> Any:
        with suppress(AttributeError, LookupError, TypeError):  # Whatever is amiss is reported under its own key.
            models = [policy["model"] for policy in table["policies"].values()]
            return {"model": models[0], **table}
        return table

    @model_validator(mode="before")
    @classmethod
    def _online_saves_each_step(cls, table: Any) -> Any:
        """Its episodes cannot be run again, so a step that is rolled back would lose their rewards for good."""
        with suppress(AttributeError, TypeError):  # Whatever is amiss is reported under its own key.
            if table.get("online") is not None:
                return {**table, "trainer": {"checkpoint_every": 1, **table.get("trainer", {})}}
        return table

    @field_validator("policies", mode="before")
    @classmethod
    def _inherit(cls, tables: Any, info: ValidationInfo) -> Any:
        return {name: inherit(own, info.data) for name, own in tables.items()} if isinstance(tables, dict) else tables

    @property
    def policies_by_id(self) -> Mapping[PolicyId, PolicyConfig]:
        """Every policy of the run. Without `[policies]` there is one, made from the top-level settings."""
        if self.policies:
            return self.policies
        only_policy = PolicyConfig.model_construct(
            model=self.model,
            chat_template=self.chat_template,
            chat_template_kwargs=self.chat_template_kwargs,
            engine=self.engine,
            trainer=self.trainer,
        )
        return {DEFAULT_POLICY: only_policy}

    @contextmanager
    def naming_policy(self, policy_id: PolicyId) -> Iterator[None]:
        """Have an error in the block say which table of `[policies]` it is about, if the config has any."""
        try:
            yield
        except LongreinError as error:
            if not self.policies:
                raise
            raise LongreinError(f"policies.{policy_id}: {error}") from error

    @property
    def dynamic_sampling(self) -> int:
        return max((each.trainer.dynamic_sampling for each in self.policies_by_id.values() if each.trainer), default=0)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.online and self.tasks:
            raise ValueError("give either [tasks] or [online], not both")
        if (
            self.online
            and not self.eval
            and (unused := self.rollout.model_dump(exclude_defaults=True).keys() & _OWN_EPISODES)
        ):
            raise ValueError(f"rollout.{min(unused)} has no effect with [online], where the agents run elsewhere")
        if self.online and self.dynamic_sampling:
            raise ValueError("[online] starts no episodes, so it cannot draw more. Set trainer.dynamic_sampling = 0")
        colocated = any(policy.engine.colocate for policy in self.policies_by_id.values())
        if colocated and (self.rollout.max_staleness or self.online):
            raise ValueError(
                "colocated engines wait while the trainer works. Use [tasks], and rollout.max_staleness = 0"
            )
        if self.policies:
            check_together(self.policies, self.trainer)
            given = [policy.chat_template_kwargs for policy in self.policies.values()]
            if self.chat_template_kwargs and self.chat_template_kwargs not in given:
                raise ValueError("no policy takes the run's chat_template_kwargs. Set them in the policy's own table")
        else:
            self.policies_by_id[DEFAULT_POLICY].check_engine()
        if self.cluster and (self.online or self.gateway.model_dump(exclude_defaults=True).keys() - {"keep_gb"}):
            raise ValueError(
                "a [cluster]'s gateways serve only their own sandboxes: it takes no [online], host or port"
            )
        if self.cluster and any(policy.chooses_gpus for policy in self.policies_by_id.values()):
            raise ValueError("on a [cluster], Ray deals out the GPUs. Remove CUDA_VISIBLE_DEVICES")
        trainers = [policy.trainer for policy in self.policies_by_id.values() if policy.trainer]
        if self.cluster and any(trainer.processes != trainer.ranks for trainer in trainers):
            raise ValueError("a [cluster] starts a process for each rank, which this trainer.backend does not want")
        if self.harness and self.online and not self.eval:
            raise ValueError("with [online] the agents run elsewhere, so a [harness] is only for [eval.tasks]")
        return self
