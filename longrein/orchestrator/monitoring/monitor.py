"""Wires a run to those who watch it: Prometheus, `longrein status`, its timeline, collectors and boards."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from prometheus_client import CollectorRegistry

from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.control import control_app
from longrein.orchestrator.monitoring.rl_insight import Insight
from longrein.orchestrator.monitoring.traces import Tracer
from longrein.orchestrator.monitoring.watchdog import watch_for_stalls
from longrein.orchestrator.state import Progress
from longrein.runtime.http import listen, serving, url_of
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.export_queue import ExportQueue
from longrein.telemetry.exporters.prometheus import RunCollector
from longrein.telemetry.exporters.tensorboard import TensorBoard
from longrein.telemetry.exporters.wandb import WeightsAndBiases
from longrein.telemetry.spans import recording
from longrein.telemetry.system import SystemMonitor
from longrein.telemetry.timeline import TimelineFile
from longrein.types.spans import Span

T = TypeVar("T")


@asynccontextmanager
async def monitored(run: RunFolder, settings: LoopConfig, progress: Progress) -> AsyncIterator[None]:
    """For a folder that is locked and claimed."""
    (config := settings.telemetry).check()
    name, registry, machine = config.name or run.name, CollectorRegistry(), SystemMonitor()
    progress.measure = machine.take_metrics
    registry.register(RunCollector(name, lambda: progress.latest, progress.gauges))
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(config.host, config.port))
        if config.tensorboard:
            board = TensorBoard(run.path / "tensorboard")
            progress.line_sinks.append(sending(stack, "TensorBoard", board.write, board.close))
        if config.wandb:
            site = WeightsAndBiases(config.wandb, name, run.path / "wandb")
            progress.line_sinks.append(sending(stack, "Weights & Biases", site.write, site.close))
        if config.insight:
            registry.register(insight := Insight(config.insight, run, name, listener))
            (tell := sending(stack, "RL-Insight", insight.send))(None)
            progress.episode_sinks.append(lambda episode: tell((episode, progress.step)))
        timeline, trace = TimelineFile(run.timeline), None
        if config.otlp:
            trace = sending(stack, "The trace collector", Tracer(config.otlp, run, name).send)
            progress.episode_sinks.append(trace)

        def keep(span: Span, top: str) -> None:
            timeline.append(span)
            if trace is not None:
                trace((top, span))

        stack.enter_context(recording(keep, "controller"))
        await stack.enter_async_context(background_task(machine.watch_gpus()))
        await stack.enter_async_context(background_task(watch_for_stalls(progress, settings.stall_seconds)))
        await stack.enter_async_context(serving(control_app(run, progress, registry), listener))
        run.announce(url_of(listener), "control")
        yield


def sending(
    stack: AsyncExitStack, service: str, deliver: Callable[[list[T]], None], end: Callable[[], None] = lambda: None
) -> Callable[[T], None]:
    outbox = ExportQueue(service, deliver, end)
    stack.push_async_callback(asyncio.to_thread, outbox.close)
    return outbox.put
