"""Where a run's time goes, which stage limits it, and what to change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Stage = Literal[
    "sandboxes", "engine", "tools", "verifier", "trainer", "publishing", "checkpoints", "evaluation", "weights",
    "agents", "episodes",
]  # fmt: skip
"""`agents` run elsewhere, in online training. `episodes` is for a run that has no finer record."""
STEP = {
    "time/wait": "waiting for episodes",
    "time/train": "training",
    "time/publish": "publishing weights",
    "time/checkpoint": "checkpoints",
    "time/eval": "evaluation",
}
EPISODE = {
    "time/sandbox_late": "waiting for its sandbox",
    "time/generation": "generation",
    "time/tools": "tools and the harness",
    "time/grading": "grading",
    "time/cleanup": "removing its sandbox",
}
_FULL_CPU = 0.75
"""The share of the CPUs from which too little is left for a second rank or engine."""
_MOST_STALENESS = 7
_NOTABLE_WAIT = 0.15
"""The share of a step from which waiting is worth advice, even if something else takes longer."""
_SMALL_BATCH = 16
"""Calls at once, below which an engine takes more of them at little cost."""


@dataclass(frozen=True)
class Advice:
    text: str
    overrides: list[str] = field(default_factory=list)
    """To add to the run's command."""


@dataclass(frozen=True)
class Pace:
    means: Mapping[str, float]
    """Of each metric over some steps. Seconds that only some steps take are spread over all."""
    config: Mapping[str, Any]
    """The run's, with its defaults filled in. With several policies, `trainer` and `engine` are one's own."""
    place: str = ""
    """What an override of those two starts with."""

    def __getitem__(self, key: str) -> float:
        return self.means.get(key, 0.0)

    @property
    def stage(self) -> Stage:
        """What takes the largest part of a step. If that is waiting for episodes, the slowest stage of rollout."""
        seconds: dict[Stage, float] = {
            "trainer": self["time/train"],
            "publishing": self["time/publish"],
            "checkpoints": self["time/checkpoint"],
            # A run evaluates at its end whatever is set, and that does not hold its steps up.
            "evaluation": self["time/eval"] if self._evaluates_every else 0,
        }
        largest = max(seconds, key=seconds.__getitem__)
        if "time/step" in self.means and self["time/wait"] <= seconds[largest]:
            return largest
        return self._rollout_stage

    @property
    def _rollout_stage(self) -> Stage:
        if "online" in self.config and "time/step" in self.means:
            return "agents"
        seconds: dict[Stage, float] = {
            "episodes": 0,
            "sandboxes": self["time/sandbox_late"] + self["time/cleanup"],
            "engine": self["time/generation"],
            "tools": self["time/tools"],
            "verifier": self["time/grading"],
            "weights": self["time/update"],
        }
        return max(seconds, key=seconds.__getitem__)

    def advice(self) -> Iterator[Advice]:
        """What to change: first for the stage that limits the run, then for others that take much of a step."""
        stage = self.stage
        if self._cpus_are_full:
            yield Advice(
                f"This machine's CPUs are {self['system/cpu_share']:.0%} busy, so the stages slow each other. More at "
                "once helps only with more cores, a GPU or a [cluster]."
            )
        yield from self._for_stage(stage)
        if "time/step" not in self.means:
            return

        whole = sum(self[key] for key in STEP)
        if stage != self._rollout_stage and self["time/wait"] > _NOTABLE_WAIT * whole:
            share = self["time/wait"] / whole
            yield Advice(f"A step also waits for episodes, so faster rollout could save up to {share:.0%} of it.")
            yield from self._staler() if self._staleness == 0 else self._for_stage(self._rollout_stage)
        if stage != "evaluation" and self._evaluates_every and self["time/eval"] > 0.25 * self["time/step"]:
            yield from self._for_stage("evaluation")
        if stage != "checkpoints" and self["time/checkpoint"] > 0.1 * self["time/step"]:
            yield from self._for_stage("checkpoints")

    def _for_stage(self, stage: Stage) -> Iterator[Advice]:
        if stage == "trainer":
            yield from self._for_trainer()
        elif stage == "publishing":
            yield Advice("Each step writes a copy of the weights. Put run_dir on a fast local disk, or use LoRA.")
        elif stage == "checkpoints":
            every = self.config["trainer"]["checkpoint_every"]
            cost = " A crash then loses the rewards of the steps since." if "online" in self.config else ""
            yield Advice(
                f"Steps wait for checkpoints. Save less often.{cost}", [f"trainer.checkpoint_every={4 * every}"]
            )
        elif stage == "evaluation":
            text = "Training stands still during each evaluation. Evaluate less often."
            yield Advice(text, [f"eval.every={4 * self._evaluates_every}"])
        else:
            yield from self._for_rollout(stage)

    def _for_rollout(self, stage: Stage) -> Iterator[Advice]:
        if stage == "agents":
            yield Advice("Rewards come slower than the trainer takes them. Run more agents, or take smaller steps.")
        elif stage == "weights":
            yield from self._staler(f"A version takes {self['time/update']:.1f} s to reach the engines. ")
            yield Advice("Give the engines' hosts faster disks, send deltas through engine.weights_url, or use LoRA.")
        elif stage == "sandboxes" and self["time/sandbox_late"] >= self["time/cleanup"]:
            yield self._for_sandboxes()
        elif stage == "engine":
            yield from self._for_engine()
        else:
            yield from self._more_at_once()
        if self["time/group_max"] > 3 * self["time/group_mean"] > 0 and self._may_drop:
            text = "A few slow groups hold up the rest. Drop them, if the longest episodes need not be trained."
            yield Advice(text, ["rollout.on_stale=drop"])

    def _for_trainer(self) -> Iterator[Advice]:
        trainer = self.config["trainer"]
        if self["train/computed_ratio"] > 1.5:
            text = (
                f"It computes {self['train/computed_ratio']:.1f} times the tokens of the step's tree. If memory "
                "allows, let a pass hold a whole group, which then shares its prompt."
            )
            yield Advice(text, [f"{self.place}trainer.micro_batch_tokens={4 * trainer['micro_batch_tokens']}"])
        yield from self._doubled("trainer", "ranks", "Give the trainer twice the devices.")
        for key in filter(trainer.get, ("cpu_offload", "activation_checkpointing")):
            yield Advice(
                f"If memory allows, do without {key}, which trades time for it.", [f"{self.place}trainer.{key}=false"]
            )

    def _for_sandboxes(self) -> Advice:
        rollout, starts = self.config["rollout"], self.config["sandbox"]["starts"]
        ahead = rollout.get("prepare_ahead") or rollout["concurrency"]
        wanted = max(min(4 * ahead, max(self._room, rollout["concurrency"])), 2 * ahead if starts >= ahead else ahead)
        changes = {"sandbox.starts": (starts, min(4 * starts, wanted)), "rollout.prepare_ahead": (ahead, wanted)}
        text = "Slots stand free while sandboxes start. Start more of them at once, and earlier."
        return Advice(text, [f"{key}={new}" for key, (old, new) in changes.items() if new > old])

    def _for_engine(self) -> Iterator[Advice]:
        engine = self.config["engine"]
        replicas = self["engine/serving"] or engine["replicas"]
        rate = self["throughput/episodes"] or self["eval/episodes"] / (self["time/eval"] or 1)
        calls = self["time/generation"] * rate / replicas  # Little's law.
        if calls < _SMALL_BATCH:
            yield from self._more_at_once(f"An engine has only {calls:.0f} calls at a time. ")
        if "url" in engine:
            yield Advice("Start another `longrein engine`, and add it to engine.url.")
        elif engine["kind"] != "litellm":
            yield from self._doubled("engine", "replicas", "Run twice the engines, on devices of their own.")
        if calls >= _SMALL_BATCH:
            yield from self._more_at_once("If the engines' devices are not busy: ")

    def _doubled(self, table: str, key: str, text: str) -> Iterator[Advice]:
        """Advise twice the processes, unless they would only share CPUs that are full already."""
        own = self.config[table]
        override = f"{self.place}{table}.{key}={2 * own[key]}"
        on_gpus = own["env"].get("CUDA_VISIBLE_DEVICES", "system/gpu0/busy_share" in self.means)
        if on_gpus and "cluster" not in self.config:  # Which GPUs are free is for the user to say.
            yield Advice(f"{text} Set {override}, and list the GPUs in {self.place}{table}.env.CUDA_VISIBLE_DEVICES.")
        elif not self._cpus_are_full:
            yield Advice(text, [override])

    def _more_at_once(self, reason: str = "") -> Iterator[Advice]:
        if (concurrency := self.config["rollout"]["concurrency"]) < self._room:
            wanted = min(4 * concurrency, self._room)
            yield Advice(f"{reason}Run more episodes at once.", [f"rollout.concurrency={wanted}"])
        else:
            yield from self._staler(reason)

    def _staler(self, reason: str = "") -> Iterator[Advice]:
        if "time/step" in self.means and self._staleness < _MOST_STALENESS and not self.config["engine"]["colocate"]:
            overrides = [f"rollout.max_staleness={2 * self._staleness + 1}"]
            if self.config["rollout"]["concurrency"] < 2 * self._room:
                overrides.append(f"rollout.concurrency={2 * self._room}")
            yield Advice(f"{reason}Let rollout run further ahead of the trainer, and watch the logprob gap.", overrides)

    @property
    def _cpus_are_full(self) -> bool:
        return self["system/cpu_share"] > _FULL_CPU and "cluster" not in self.config

    @property
    def _evaluates_every(self) -> int:
        return int(self.config.get("eval", {}).get("every", 0))

    @property
    def _staleness(self) -> int:
        return int(self.config.get("rollout", {}).get("max_staleness", -1))

    @property
    def _may_drop(self) -> bool:
        return self._staleness > 0 and self.config["rollout"]["on_stale"] == "wait"

    @property
    def _room(self) -> int:
        """How many episodes may be under way: what the staleness bound allows, or all of an evaluation."""
        if "time/step" not in self.means:
            return int(self["eval/episodes"])
        rollout = self.config["rollout"]
        return int((self._staleness + 1) * rollout["groups_per_step"] * rollout["group_size"])
