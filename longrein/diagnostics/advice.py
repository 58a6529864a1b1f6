"""What to change in a run's config to make it faster, given where its time goes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from longrein.diagnostics.bottleneck import STEP_PARTS, Bottleneck, RunProfile
from longrein.runtime.accelerator import listed_devices, visibility_variable
from longrein.trainer.config import default_micro_batch_tokens

_FULL_CPU = 0.75
"""The share of the CPUs from which too little is left for a second rank or engine."""
_MAX_STALENESS = 7
"""The staleness from which no more is advised."""
_NOTABLE_WAIT = 0.15
"""The share of a step from which waiting is worth advice, even if something else takes longer."""
_SMALL_BATCH = 16
"""The number of calls at once below which an engine takes more of them at little cost."""


@dataclass(frozen=True)
class Advice:
    """One suggestion."""

    text: str
    overrides: list[str] = field(default_factory=list)
    """The `key=value` arguments that carry it out, to add to the run's command. Some advice has none."""


def advice_for(profile: RunProfile) -> Iterator[Advice]:
    """Say what to change: first for the stage that limits the run, and then for others that take much of a step."""
    stage = profile.bottleneck
    if _cpus_are_full(profile):
        yield Advice(
            f"This machine's CPUs are {profile['system/cpu_share']:.0%} busy, so the stages slow each other. More at "
            "once helps only with more cores, a GPU or a [cluster]."
        )
    yield from _for_stage(profile, stage)
    if not profile.trains:
        return

    step_seconds = sum(profile[key] for key in STEP_PARTS)
    if stage != profile.rollout_bottleneck and profile["time/wait"] > _NOTABLE_WAIT * step_seconds:
        share = profile["time/wait"] / step_seconds
        yield Advice(f"A step also waits for episodes, so faster rollout could save up to {share:.0%} of it.")
        if _max_staleness(profile) == 0:
            yield from _allow_more_staleness(profile)
        else:
            yield from _for_stage(profile, profile.rollout_bottleneck)
    if stage != "evaluation" and profile.eval_every and profile["time/eval"] > 0.25 * profile["time/step"]:
        yield from _for_stage(profile, "evaluation")
    if stage != "checkpoints" and profile["time/checkpoint"] > 0.1 * profile["time/step"]:
        yield from _for_stage(profile, "checkpoints")


def _for_stage(profile: RunProfile, stage: Bottleneck) -> Iterator[Advice]:
    if stage == "trainer":
        yield from _for_trainer(profile)
    elif stage == "publishing":
        yield Advice("Each step writes a copy of the weights. Put run_dir on a fast local disk, or use LoRA.")
    elif stage == "checkpoints":
        text = "Steps wait for checkpoints. Save less often."
        if "online" in profile.config:
            text += " A crash then loses the rewards of the steps since."
        yield Advice(text, [f"trainer.checkpoint_every={4 * profile.config['trainer']['checkpoint_every']}"])
    elif stage == "evaluation":
        text = "Training stands still during each evaluation. Evaluate less often."
        yield Advice(text, [f"eval.every={4 * profile.eval_every}"])
    else:
        yield from _for_rollout(profile, stage)


def _for_trainer(profile: RunProfile) -> Iterator[Advice]:
    trainer = profile.config["trainer"]
    table = f"{profile.policy_prefix}trainer"
    if profile["train/computed_ratio"] > 1.5:
        text = (
            f"It computes {profile['train/computed_ratio']:.1f} times the tokens of the step's tree. If memory "
            "allows, let a pass hold a whole group, which then shares its prompt."
        )
        on_gpu = _has_gpus(profile, "trainer")
        default = default_micro_batch_tokens(on_gpu=on_gpu, checkpointing=trainer["activation_checkpointing"])
        yield Advice(text, [f"{table}.micro_batch_tokens={4 * (trainer.get('micro_batch_tokens') or default)}"])
    yield from _double_processes(profile, "trainer", "ranks", "Give the trainer twice the devices.")
    for key in ("cpu_offload", "activation_checkpointing"):
        if trainer.get(key):
            yield Advice(f"If memory allows, do without {key}, which trades time for it.", [f"{table}.{key}=false"])


def _for_rollout(profile: RunProfile, stage: Bottleneck) -> Iterator[Advice]:
    if stage == "agents":
        yield Advice("Rewards come slower than the trainer takes them. Run more agents, or take smaller steps.")
    elif stage == "weights":
        reason = f"A version takes {profile['time/update']:.1f} s to reach the engines. "
        yield from _allow_more_staleness(profile, reason)
        yield Advice("Give the engines' hosts faster disks, send deltas through engine.weights_url, or use LoRA.")
    elif stage == "sandboxes" and profile["time/sandbox_late"] >= profile["time/cleanup"]:
        yield _for_slow_starts(profile)
    elif stage == "engine":
        yield from _for_engine(profile)
    else:
        yield from _run_more_at_once(profile)

    has_stragglers = profile["time/group_max"] > 3 * profile["time/group_mean"] > 0
    if has_stragglers and _max_staleness(profile) > 0 and profile.config["rollout"]["on_stale"] == "wait":
        text = "A few slow groups hold up the rest. Drop them, if the longest episodes need not be trained."
        yield Advice(text, ["rollout.on_stale=drop"])


def _for_slow_starts(profile: RunProfile) -> Advice:
    concurrency = profile.config["rollout"]["concurrency"]
    ahead = profile.config["rollout"].get("prepare_ahead") or concurrency
    starts = profile.config["sandbox"]["starts"]

    # There is no use in preparing more sandboxes than there may be episodes.
    new_ahead = max(ahead, min(4 * ahead, max(_episodes_allowed(profile), concurrency)))
    if starts >= ahead:  # All of them start at once already, so only more of them can help.
        new_ahead = max(new_ahead, 2 * ahead)
    new_starts = min(4 * starts, new_ahead)

    overrides = []
    if new_starts > starts:
        overrides.append(f"sandbox.starts={new_starts}")
    if new_ahead > ahead:
        overrides.append(f"rollout.prepare_ahead={new_ahead}")
    return Advice("Slots stand free while sandboxes start. Start more of them at once, and earlier.", overrides)


def _for_engine(profile: RunProfile) -> Iterator[Advice]:
    engine = profile.config["engine"]
    replicas = profile["engine/serving"] or engine["replicas"]
    episodes_per_second = profile["throughput/episodes"] or profile["eval/episodes"] / (profile["time/eval"] or 1)
    calls_at_once = profile["time/generation"] * episodes_per_second / replicas  # This is Little's law.
    if calls_at_once < _SMALL_BATCH:
        yield from _run_more_at_once(profile, f"An engine has only {calls_at_once:.0f} calls at a time. ")
    if "url" in engine:
        yield Advice("Start another `longrein engine`, and add it to engine.url.")
    elif engine["kind"] != "litellm":
        yield from _double_processes(profile, "engine", "replicas", "Run twice the engines, on devices of their own.")
    if calls_at_once >= _SMALL_BATCH:
        yield from _run_more_at_once(profile, "If the engines' devices are not busy: ")


def _has_gpus(profile: RunProfile, table: str) -> bool:
    """Return whether a table's processes ran on GPUs, by its list of devices or else by the machine's metrics."""
    visible_gpus = listed_devices(profile.config[table]["env"])
    if visible_gpus is None:
        return "system/gpu0/busy_share" in profile.means
    return visible_gpus != ""


def _double_processes(profile: RunProfile, table: str, key: str, text: str) -> Iterator[Advice]:
    """Advise twice the processes, unless they would only share CPUs that are full already."""
    settings = profile.config[table]
    dotted_table = profile.policy_prefix + table
    override = f"{dotted_table}.{key}={2 * settings[key]}"
    if _has_gpus(profile, table) and "cluster" not in profile.config:  # Which GPUs are free is for the user to say.
        variable = visibility_variable(settings["env"])
        yield Advice(f"{text} Set {override}, and list the GPUs in {dotted_table}.env.{variable}.")
    elif not _cpus_are_full(profile):
        yield Advice(text, [override])


def _run_more_at_once(profile: RunProfile, reason: str = "") -> Iterator[Advice]:
    concurrency = profile.config["rollout"]["concurrency"]
    allowed = _episodes_allowed(profile)
    if concurrency < allowed:
        yield Advice(f"{reason}Run more episodes at once.", [f"rollout.concurrency={min(4 * concurrency, allowed)}"])
    else:
        yield from _allow_more_staleness(profile, reason)


def _allow_more_staleness(profile: RunProfile, reason: str = "") -> Iterator[Advice]:
    """Advise the staleness that lets twice as many episodes be under way."""
    staleness = _max_staleness(profile)
    engine = profile.config["engine"]
    shares_every_gpu = engine["colocate"] and not engine.get("dedicated_replicas")
    if not profile.trains or staleness >= _MAX_STALENESS or shares_every_gpu:
        return
    overrides = [f"rollout.max_staleness={2 * staleness + 1}"]
    newly_allowed = 2 * _episodes_allowed(profile)
    if profile.config["rollout"]["concurrency"] < newly_allowed:
        overrides.append(f"rollout.concurrency={newly_allowed}")
    yield Advice(f"{reason}Let rollout run further ahead of the trainer, and watch the logprob gap.", overrides)


def _cpus_are_full(profile: RunProfile) -> bool:
    return profile["system/cpu_share"] > _FULL_CPU and "cluster" not in profile.config


def _max_staleness(profile: RunProfile) -> int:
    """Return the run's bound on staleness, or -1 if it has no rollout."""
    return int(profile.config.get("rollout", {}).get("max_staleness", -1))


def _episodes_allowed(profile: RunProfile) -> int:
    """Return how many episodes may be under way: what the bound on staleness allows, or all of an evaluation."""
    if not profile.trains:
        return int(profile["eval/episodes"])
    rollout = profile.config["rollout"]
    return int((_max_staleness(profile) + 1) * rollout["groups_per_step"] * rollout["group_size"])
