"""Connecting a run to those who watch it: Prometheus, `longrein status`, its timeline, collectors and dashboards."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from prometheus_client import CollectorRegistry

from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.monitoring.control_routes import control_app
from longrein.orchestrator.monitoring.rl_insight import EndedEpisode, InsightExporter
from longrein.orchestrator.monitoring.traces import TraceExporter
from longrein.orchestrator.monitoring.watchdog import watch_for_stalls
from longrein.orchestrator.state import Phase, RunState
from longrein.runtime.http import listen, serving, url_of
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.export_queue import ExportQueue
from longrein.telemetry.exporters.prometheus import RunCollector
from longrein.telemetry.exporters.tensorboard import TensorBoard
from longrein.telemetry.exporters.wandb import WeightsAndBiases
from longrein.telemetry.metrics import Metrics
from longrein.telemetry.spans import recording
from longrein.telemetry.system import SystemMonitor
from longrein.telemetry.timeline import TimelineFile
from longrein.types.spans import Span

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Exporters:
    """The functions that take a run's events to outside services. None of them blocks."""

    lines: Sequence[Callable[[Metrics], None]] = ()
    """Each is called with every line of `metrics.jsonl`."""
    episodes: Sequence[Callable[[str], None]] = ()
    """Each is called with the id of every episode that ends."""
    machine_metrics: Callable[[], Metrics] = dict
    """Gives the machine's figures since the last call, which are added to each line."""


@asynccontextmanager
async def monitoring(run: RunFolder, config: LoopConfig | None, handle: RunHandle) -> AsyncIterator[Exporters]:
    """Run the control server, the watchdog and the exporters of an open run.

    A server has no config and gets none of these, since its gateway serves its metrics.
    """
    if config is None:
        yield Exporters()
        return
    telemetry = config.telemetry
    telemetry.check()
    state = handle.state
    name = telemetry.name or run.name
    registry = CollectorRegistry()
    registry.register(RunCollector(name, lambda: state.latest, partial(_gauges, state)))
    line_exporters: list[Callable[[Metrics], None]] = []
    episode_exporters: list[Callable[[str], None]] = []
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        listener = stack.enter_context(listen(telemetry.host, telemetry.port))
        if telemetry.tensorboard:
            tensorboard = TensorBoard(run.path / "tensorboard")
            line_exporters.append(await enter(export_queue("TensorBoard", tensorboard.write, tensorboard.close)))
        if telemetry.wandb:
            wandb = WeightsAndBiases(telemetry.wandb, name, run.path / "wandb")
            line_exporters.append(await enter(export_queue("Weights & Biases", wandb.write, wandb.close)))
        if telemetry.insight:
            insight = InsightExporter(telemetry.insight, run, name, listener)
            registry.register(insight)
            send_to_insight = await enter(export_queue("RL-Insight", insight.send))
            send_to_insight(None)  # This registers the run before its first episode ends.
            episode_exporters.append(lambda episode_id: send_to_insight(EndedEpisode(id=episode_id, step=state.step)))
        send_trace = None
        if telemetry.otlp:
            send_trace = await enter(export_queue("The trace collector", TraceExporter(telemetry.otlp, run, name).send))
            episode_exporters.append(send_trace)

        timeline = TimelineFile(run.timeline)

        def record_span(span: Span, trace_id: str) -> None:
            timeline.append(span)
            if send_trace is not None:
                send_trace((trace_id, span))

        stack.enter_context(recording(record_span, "controller"))
        machine = SystemMonitor()
        await enter(background_task(machine.watch_gpus()))
        await enter(background_task(watch_for_stalls(state, handle.control, config.stall_seconds)))
        await enter(serving(control_app(run, handle, registry), listener))
        run.announce(url_of(listener), "control")
        yield Exporters(lines=line_exporters, episodes=episode_exporters, machine_metrics=machine.take_metrics)


@asynccontextmanager
async def export_queue(
    service: str, deliver: Callable[[list[T]], None], close: Callable[[], None] = lambda: None
) -> AsyncIterator[Callable[[T], None]]:
    """Yield a function that queues an item for `deliver`, which runs on a thread and cannot hold the run up."""
    queue = ExportQueue(service, deliver, close)
    try:
        yield queue.put
    finally:
        await asyncio.to_thread(queue.close)


def _gauges(state: RunState) -> dict[str, float]:
    return {
        "step": state.step,
        "steps": state.steps,
        "episodes_running": state.running or 0,
        "paused": state.phase is Phase.PAUSED,
    }
