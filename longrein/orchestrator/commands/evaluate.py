"""`longrein eval`: the same episodes as in training, with no trainer."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longrein.config.base import Mark
from longrein.config.fields import keys_marked
from longrein.config.redaction import redacted
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.record import Inputs, changes, inputs_of, keep_inputs, read_inputs
from longrein.orchestrator.monitoring.monitor import monitored
from longrein.orchestrator.policy_runtime import start_fleets
from longrein.orchestrator.resolved_run import LocalLauncher, ResolvedRun
from longrein.orchestrator.retention import retain
from longrein.orchestrator.state import Progress
from longrein.orchestrator.stored_config import changed_settings
from longrein.orchestrator.task_sets import for_evaluation, held_out_sets, tasks_in, write_results
from longrein.rollout.groups import ScoredSample
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics, MetricsFile
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import EpisodeRecord, SampleRef
from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class Evaluated:
    run_dir: Path
    model: str
    metrics: Metrics


async def evaluate(config: RunConfig, progress: Progress) -> Evaluated:
    """Runs the held-out tasks, or else `[tasks]`, in a run folder under `run_dir/evals`."""
    evaluated = for_evaluation(config)
    if not (sets := held_out_sets(evaluated)):
        raise LongreinError('There are no tasks. Add an [eval.tasks] table, with source = "your-tasks.jsonl".')
    if config.cluster:
        log.info("An evaluation runs on this machine, and not on the [cluster].")
    tasks = tasks_in(sets)
    async with AsyncExitStack() as stack:
        plan = await ResolvedRun.check(stack, config, tasks, training=False)
        policies = plan.policies.values()
        inputs = await asyncio.to_thread(inputs_of, evaluated, [], tasks, list(policies))
        run = _folder_for(config, inputs)
        stack.enter_context(run.locked())
        claim = plan.claim(run, "eval")
        claim.when_confirmed(partial(keep_inputs, run, inputs))
        await stack.enter_async_context(monitored(run, config, progress))
        progress.activity, here, seed = "loading the model", LocalLauncher(plan, run), config.seed + len(_finished(run))
        fleets = await start_fleets(stack, policies, run, here.launches, seed)
        await fleets.ready({}, {})
        progress.runner, episodes = await here.start_rollout(stack, fleets)
        claim.confirm()
        episodes.add_end_listener(progress.episode_ended)
        # Every episode is still needed: for a resume, and for the benchmark's own files.
        await stack.enter_async_context(background_task(retain(episodes, run.logs, config.gateway.keep_gb, lambda: 0)))
        earlier: dict[str, list[ScoredSample]] = defaultdict(list)
        for episode in _finished(run):
            earlier[str(episode.settings.task)].append(ScoredSample.of(SampleRef(episode.id), episode.outcome))
        if earlier:
            log.info(f"Going on with {run.path}, which has {sum(map(len, earlier.values()))} scored episodes.")
        metrics = await progress.evaluate(sets, earlier)
        metrics["eval/fingerprint"] = inputs.fingerprint
        write_results(evaluated, _finished(run), run.record().model, run.path)
        line = progress.write_line(MetricsFile(run.metrics), 0, metrics)
    return Evaluated(run.path, run.record().model, line)


def _finished(run: RunFolder) -> list[EpisodeRecord]:
    with Trajectories.in_folder(run.trajectories) as stored:
        return [episode for episode in stored.episodes() if episode.status == "finished"]


def _folder_for(config: RunConfig, inputs: Inputs) -> RunFolder:
    """The last evaluation of all the same things, if it was stopped or had faults. Otherwise a new one."""
    evals = RunFolder(config.run_dir).evals
    numbers = sorted(int(path.name) for path in evals.glob("*") if path.name.isdecimal())
    newest_first = [RunFolder(evals / f"{number:03}") for number in reversed(numbers)]
    same = next((run for run in newest_first if not _differences(run, config, inputs)), None)
    if same and _is_unfinished(same):
        return same
    if newest_first and _is_unfinished(last := newest_first[0]):
        log.info(f"The scores in {last.path} are not reused. {' '.join(_differences(last, config, inputs))}")
    return RunFolder(evals / f"{max(numbers, default=0) + 1:03}")


def _is_unfinished(run: RunFolder) -> bool:
    lines = MetricsFile(run.metrics).read()
    return not lines or lines[-1]["eval/faults"] > 0


def _differences(run: RunFolder, config: RunConfig, inputs: Inputs) -> list[str]:
    """Why that evaluation is not this one."""
    if (recorded := read_inputs(run)) is None:
        return ["It has no record of its tasks, code and model."]
    if differences := changes(recorded, inputs):
        return differences
    uncertain = redacted(config).uncertain  # What is certainly a key can be renewed without changing a score.
    move, settings = run.move(), changed_settings(run, config)
    changed = [key for key, (old, new) in settings.items() if not move.is_same(old, new) or key in uncertain]
    neutral = keys_marked(config, Mark.SCORE_NEUTRAL)
    keys = [key for key in changed if key not in neutral]
    return [f"It has another {', '.join(keys)}."] if keys else []
