"""A trace for each episode. It is made from the store once the episode has ended, so a model call pays nothing."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from longrein.runtime.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.timeline import episode_spans
from longrein.types.episodes import EpisodeRecord
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn


class TraceExporter:
    """Sends a run's episodes and its own spans to an OpenTelemetry collector."""

    def __init__(self, url: str, run: RunFolder, run_name: str) -> None:
        from longrein.telemetry.exporters.otlp import Collector

        self._collector = Collector(url, run_name)
        self._run = run
        self._run_name = run_name
        self._model = run.record().model

    def send(self, items: list[str | tuple[str, Span]]) -> None:
        """Send episodes, given by their ids, and the run's own spans, each given with its trace's id.

        An episode's id is its trace's id too.
        """
        episode_ids = [item for item in items if isinstance(item, str)]
        spans = [item for item in items if not isinstance(item, str)]
        for episode, turns in read_ended(self._run, episode_ids):
            spans.append((episode.id, self._root_span(episode, turns)))
            for span in episode_spans(episode, turns):
                spans.append((episode.id, self._child_span(episode, span)))
        self._collector.send(spans)

    def _root_span(self, episode: EpisodeRecord, turns: Sequence[Turn]) -> Span:
        settings = episode.settings
        outcome = episode.outcome
        versions = []
        for turn in turns:
            if len(turn.versions):
                versions += [int(turn.versions[0]), int(turn.versions[-1])]
        facts = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.conversation.id": episode.id,
            "gen_ai.request.model": self._model,
            "longrein.run": self._run_name,
            "longrein.task": settings.task,
            "longrein.group": settings.group,
            "longrein.evaluation": settings.evaluation,
            "longrein.status": episode.status,
            "longrein.turns": len(turns),
            "longrein.reward": outcome.reward,
            "longrein.policy.version": max(versions, default=None),
            "longrein.policy.first_version": min(versions, default=None),
            "error.type": (outcome.fault_stage or "other") if outcome.fault else None,
            **{f"longrein.metric.{key}": value for key, value in outcome.metrics.items()},
        }
        attributes: Attributes = {key: value for key, value in facts.items() if value is not None}
        started, ended = time_range(episode)
        return Span("episode", started, ended, episode.id, "", "controller", attributes, outcome.fault)

    def _child_span(self, episode: EpisodeRecord, span: Span) -> Span:
        model: Attributes = {"gen_ai.request.model": self._model} if span.name == "generation" else {}
        return replace(span, parent=span.parent or episode.id, attributes=model | span.attributes)


def read_ended(run: RunFolder, episode_ids: Iterable[str]) -> Iterator[tuple[EpisodeRecord, list[Turn]]]:
    """Read episodes with their turns, leaving out those that retention has deleted since they ended."""
    with Trajectories.in_folder(run.trajectories) as stored:
        for episode_id in episode_ids:
            episode = stored.episode(episode_id)
            if episode is not None:
                yield episode, stored.tree(episode_id).turns


def time_range(episode: EpisodeRecord) -> tuple[float, float]:
    """Return when an episode started and ended. It starts with its sandbox, before it is opened at the gateway."""
    started = min([episode.opened, *(span.started for span in episode.outcome.spans)])
    return started, episode.ended or episode.opened
