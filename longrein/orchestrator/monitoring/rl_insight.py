"""What RL-Insight's agent-loop dashboard looks for. Its sample is our task, and its session our episode."""

import ipaddress
import json
import re
import socket
import urllib.request
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from longrein.orchestrator.monitoring.traces import extent, read_ended
from longrein.runtime.http import is_loopback
from longrein.runtime.run_folder import RunFolder
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import Fault, LongreinError
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn

if TYPE_CHECKING:
    from longrein.telemetry.exporters import otlp

_NAMESPACE, _PROJECT = "rl_insight_monitor", "longrein"
_SHOWN = 2000
"""The latest episodes that have gauges. The dashboard looks back over time, so each need only be scraped once."""


class Insight(Collector):
    def __init__(self, url: str, run: RunFolder, name: str, listener: socket.socket) -> None:
        self._server, self._run, self._name = urlsplit(url), run, _plain(name)
        self._host, self._port = listener.getsockname()[:2]
        if is_loopback(listener) and self._server.hostname not in ("localhost", "127.0.0.1", "::1"):
            raise LongreinError(f'RL-Insight cannot scrape this run on {self._host}. Set telemetry.host = "0.0.0.0".')
        self._collector: otlp.Collector | None = None
        self._sessions: deque[tuple[str, str, str, str, float, float]] = deque(maxlen=_SHOWN)

    def send(self, items: list[tuple[str, int] | None]) -> None:
        """Episodes' ids, each with the steps taken when it ended. None only registers the run."""
        self._collector = self._collector or self._register()
        steps, spans = dict(filter(None, items)), list[tuple[str, Span]]()
        for episode, turns in read_ended(self._run, steps):
            step, sample = steps[episode.id], _plain(episode.settings.task or "none")
            title = f"Trajectory #0 · reward {episode.outcome.reward or 0:g} · {len(turns)} turns"
            self._sessions.append((str(step), sample, episode.id, title, *extent(episode)))
            lane = f"experiment={self._name}/sample={sample}/session={episode.id}/traj=0"
            identity: Attributes = {"project": _PROJECT, "experiment_name": self._name, "global_steps": step}
            identity |= {"sample": sample, "session": episode.id, "session_id": episode.id, "traj": "0"}
            identity |= {"uid": episode.settings.group or "", "state_lane_id": lane}
            spans += [(episode.id, replace(s, attributes=identity | s.attributes)) for s in _spans(episode, turns)]
        self._collector.send(spans)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        values: dict[tuple[str, tuple[tuple[str, str], ...]], float] = {}

        def put(gauge: str, value: float = 1, keep: Any = max, **labels: str) -> None:
            key = gauge, tuple(labels.items())
            values[key] = keep(value, values.get(key, value))

        for step, sample, session, title, started, ended in tuple(self._sessions):
            put("run_info", global_steps=step, title=f"Experiment · {self._name}")
            put("sample_info", global_steps=step, sample=sample, title=f"Sample {sample}")
            own = {"global_steps": step, "sample": sample, "session": session}
            key = f"sample={sample}/session={session}"
            put("session_info", 1, max, **own, sess_key=key, title=f"Session {session}")
            put("traj_info", 1, max, **own, traj="0", leaf=f"{key}/traj=0", title=title)
            put("first_turn_unixtime", started, min, global_steps=step)
            put("last_turn_unixtime", ended, global_steps=step)
        families = {
            gauge: GaugeMetricFamily(f"{_NAMESPACE}_agent_loop_{gauge}", "For RL-Insight") for gauge, _ in values
        }
        for (gauge, labels), value in values.items():
            families[gauge].add_sample(families[gauge].name, dict(labels), value)
        return families.values()

    def _register(self) -> "otlp.Collector":
        from longrein.telemetry.exporters import otlp

        server, host = self._server, self._host
        if ipaddress.ip_address(host).is_unspecified:
            with socket.create_connection((server.hostname, server.port or 80), 10) as probe:
                host = probe.getsockname()[0]
        labels = {"project": _PROJECT, "experiment_name": self._name}
        self._call("prometheus/targets", {"targets": [_address(host, self._port)], "labels": labels})
        if (port := self._call("services").get("otlp_port")) is None:
            raise Fault("It has its tracing turned off, so it gets only the run's metrics.")
        return otlp.Collector(f"http://{_address(str(server.hostname), port)}", self._name, _NAMESPACE)

    def _call(self, route: str, body: object = None) -> Any:
        data, headers = None if body is None else json.dumps(body).encode(), {"content-type": "application/json"}
        request = urllib.request.Request(f"{self._server.geturl()}/api/v1/{route}", data, headers)
        with urllib.request.urlopen(request, timeout=10) as reply:
            return json.load(reply)


def _spans(episode: EpisodeRecord, turns: list[Turn]) -> Iterator[Span]:
    outcome, scored = episode.outcome, episode.status == "finished"
    ending: Attributes = {"status": "success" if scored else "failure", "finished": scored}
    session: Attributes = {"monitor.trace_source": "session", "runner_name": _PROJECT, "num_trajectories": 1}
    yield Span("agent_session", *extent(episode), episode.id, attributes=ending | session)
    task: Attributes = {"monitor.trace_source": "task", "task_name": episode.settings.task or ""}
    task |= {"error": outcome.fault or episode.status} if outcome.reward is None else {"reward": outcome.reward}
    yield Span("agent_task", *extent(episode), parent=episode.id, attributes=ending | task)
    for turn in turns:
        tools = [call["function"]["name"] for call in turn.reply.as_chat().get("tool_calls", ())]
        facts: Attributes = {"turn": turn.number, "type": "tool" if tools else "llm", "tools": json.dumps(tools)}
        facts |= {"prompt_tokens": turn.prompt_length, "completion_tokens": len(turn.logprobs)}
        facts["finish_reason"] = turn.finish_reason
        yield Span("generation", turn.started, turn.ended, parent=episode.id, attributes=facts)


def _plain(name: str) -> str:
    """The dashboard puts names into regular expressions as they are."""
    return re.sub(r"[^\w.-]", "_", name)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
