"""`longrein eval`: the same episodes as in training, with no trainer."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from longrein.core.errors import LongreinError
from longrein.core.processes import alongside
from longrein.core.run_folder import RunFolder
from longrein.runs.claim import claim, keep_config
from longrein.runs.config import RunConfig
from longrein.runs.parts import start_engine
from longrein.runs.plan import Plan
from longrein.runs.progress import Progress
from longrein.runs.retention import retain
from longrein.telemetry.metrics import Metrics, MetricsFile


@dataclass(frozen=True)
class Evaluated:
    run_dir: Path
    model: str
    metrics: Metrics


async def evaluate(config: RunConfig, progress: Progress) -> Evaluated:
    """Runs `[eval.tasks]`, or else `[tasks]`, in a new run folder under `run_dir/evals`."""
    suite = config.eval.tasks if config.eval else config.tasks
    if suite is None:
        raise LongreinError('There are no tasks. Add an [eval.tasks] table, with source = "your-tasks.jsonl".')
    tasks = suite.load()
    async with AsyncExitStack() as stack:
        plan = await Plan.check(stack, config, tasks, weights=config.engine.url is None)
        evals = RunFolder(config.run_dir).evals
        number = 1 + max((int(path.name) for path in evals.glob("*") if path.name.isdecimal()), default=0)
        run = RunFolder(evals / f"{number:03}")
        stack.enter_context(run.locked())
        claim(run, "eval", config.model, plan.files, plan.model, config.history)
        keep_config(run, config)
        progress.activity = "loading the model"
        host = await start_engine(stack, config.engine, plan.files, run, config.seed, {})
        progress.runner, gateway = await plan.start_rollout(stack, run, await host.engine())
        await stack.enter_async_context(alongside(retain(gateway.episodes, run.logs, config.gateway.keep_gb)))
        metrics = await progress.evaluate(tasks, config.eval.temperature if config.eval else 0.0)
        line = MetricsFile(run.metrics).append(0, metrics)
    return Evaluated(run.path, config.model, line)
