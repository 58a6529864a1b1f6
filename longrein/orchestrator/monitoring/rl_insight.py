"""Feeding RL-Insight's agent-loop dashboard. What it calls a sample is our task, and its session is our episode."""

import ipaddress
import json
import re
import socket
import urllib.request
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from typing_extensions import override

from longrein.orchestrator.monitoring.traces import read_ended, time_range
from longrein.runtime.http import is_loopback
from longrein.runtime.run_folder import RunFolder
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import Fault, LongreinError
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn

if TYPE_CHECKING:
    from longrein.telemetry.exporters import otlp

_NAMESPACE = "rl_insight_monitor"
_PROJECT = "longrein"
_EPISODES_WITH_GAUGES = 2000
"""How many of the latest episodes have gauges. The dashboard looks back in time, so each need only be scraped once."""


@dataclass(frozen=True, kw_only=True)
class EndedEpisode:
    """An episode to send, with the number of steps that the run had taken when it ended."""

    id: str
    step: int


@dataclass(frozen=True, kw_only=True)
class _InsightSession:
    id: str
    step: str
    sample: str
    title: str
    started: float
    ended: float


class InsightExporter(Collector):
    """Sends episodes to RL-Insight as traces, and offers the gauges by which its dashboard finds them."""

    def __init__(self, url: str, run: RunFolder, run_name: str, listener: socket.socket) -> None:
        """`listener` is where the run serves its Prometheus metrics."""
        self._server = urlsplit(url)
        self._run = run
        self._experiment = _regex_safe(run_name)
        self._host, self._port = listener.getsockname()[:2]
        if is_loopback(listener) and self._server.hostname not in ("localhost", "127.0.0.1", "::1"):
            raise LongreinError(f'RL-Insight cannot scrape this run on {self._host}. Set telemetry.host = "0.0.0.0".')
        self._collector: otlp.Collector | None = None
        self._sessions: deque[_InsightSession] = deque(maxlen=_EPISODES_WITH_GAUGES)

    def send(self, items: list[EndedEpisode | None]) -> None:
        """Send episodes, and before the first register the run. An item that is None only registers it."""
        if self._collector is None:
            self._collector = self._register()
        steps = {item.id: item.step for item in items if item is not None}
        spans = []
        for episode, turns in read_ended(self._run, steps):
            sample = _regex_safe(episode.settings.task or "none")
            started, ended = time_range(episode)
            session = _InsightSession(
                id=episode.id,
                step=str(steps[episode.id]),
                sample=sample,
                title=f"Trajectory #0 · reward {episode.outcome.reward or 0:g} · {len(turns)} turns",
                started=started,
                ended=ended,
            )
            self._sessions.append(session)
            identity: Attributes = {
                "project": _PROJECT,
                "experiment_name": self._experiment,
                "global_steps": steps[episode.id],
                "sample": sample,
                "session": episode.id,
                "session_id": episode.id,
                "traj": "0",
                "uid": episode.settings.group or "",
                "state_lane_id": f"experiment={self._experiment}/sample={sample}/session={episode.id}/traj=0",
            }
            for span in _spans(episode, turns):
                spans.append((episode.id, replace(span, attributes=identity | span.attributes)))
        self._collector.send(spans)

    @override
    def collect(self) -> Iterable[GaugeMetricFamily]:
        by_step: dict[str, list[_InsightSession]] = {}
        for session in tuple(self._sessions):  # A copy, since `send` runs on another thread.
            by_step.setdefault(session.step, []).append(session)
        families: dict[str, GaugeMetricFamily] = {}

        def add(gauge: str, value: float = 1, **labels: str) -> None:
            name = f"{_NAMESPACE}_agent_loop_{gauge}"
            families.setdefault(gauge, GaugeMetricFamily(name, "For RL-Insight")).add_sample(name, labels, value)

        for step, sessions in by_step.items():
            add("run_info", global_steps=step, title=f"Experiment · {self._experiment}")
            add("first_turn_unixtime", min(session.started for session in sessions), global_steps=step)
            add("last_turn_unixtime", max(session.ended for session in sessions), global_steps=step)
            for sample in {session.sample for session in sessions}:
                add("sample_info", global_steps=step, sample=sample, title=f"Sample {sample}")
            for session in {session.id: session for session in sessions}.values():
                labels = {"global_steps": step, "sample": session.sample, "session": session.id}
                key = f"sample={session.sample}/session={session.id}"
                add("session_info", 1, **labels, sess_key=key, title=f"Session {session.id}")
                add("traj_info", 1, **labels, traj="0", leaf=f"{key}/traj=0", title=session.title)
        return families.values()

    def _register(self) -> "otlp.Collector":
        """Have RL-Insight scrape this run, and return a client of its trace collector."""
        from longrein.telemetry.exporters import otlp

        host = self._host
        if ipaddress.ip_address(host).is_unspecified:  # Give it the address by which this machine reaches it.
            with socket.create_connection((self._server.hostname, self._server.port or 80), 10) as probe:
                host = probe.getsockname()[0]
        labels = {"project": _PROJECT, "experiment_name": self._experiment}
        self._call("prometheus/targets", {"targets": [_address(host, self._port)], "labels": labels})
        otlp_port = self._call("services").get("otlp_port")
        if otlp_port is None:
            raise Fault("It has its tracing turned off, so it gets only the run's metrics.")
        url = f"http://{_address(str(self._server.hostname), otlp_port)}"
        return otlp.Collector(url, self._experiment, _NAMESPACE)

    def _call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = f"{self._server.geturl()}/api/v1/{route}"
        request = urllib.request.Request(url, data, {"content-type": "application/json"})
        with urllib.request.urlopen(request, timeout=10) as reply:
            return json.load(reply)


def _spans(episode: EpisodeRecord, turns: list[Turn]) -> Iterator[Span]:
    outcome = episode.outcome
    started, ended = time_range(episode)
    scored = episode.status == "finished"
    ending: Attributes = {"status": "success" if scored else "failure", "finished": scored}

    session: Attributes = {"monitor.trace_source": "session", "runner_name": _PROJECT, "num_trajectories": 1}
    yield Span("agent_session", started, ended, episode.id, attributes=ending | session)

    task: Attributes = {"monitor.trace_source": "task", "task_name": episode.settings.task or ""}
    if outcome.reward is None:
        task["error"] = outcome.fault or episode.status
    else:
        task["reward"] = outcome.reward
    yield Span("agent_task", started, ended, parent=episode.id, attributes=ending | task)

    for turn in turns:
        tools = [call["function"]["name"] for call in turn.reply.as_chat().get("tool_calls", ())]
        generation: Attributes = {
            "turn": turn.number,
            "type": "tool" if tools else "llm",
            "tools": json.dumps(tools),
            "prompt_tokens": turn.prompt_length,
            "completion_tokens": len(turn.logprobs),
            "finish_reason": turn.finish_reason,
        }
        yield Span("generation", turn.started, turn.ended, parent=episode.id, attributes=generation)


def _regex_safe(name: str) -> str:
    """Replace the characters that would break the dashboard, which puts names into regular expressions as they are."""
    return re.sub(r"[^\w.-]", "_", name)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
