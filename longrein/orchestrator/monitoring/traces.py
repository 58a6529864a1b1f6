"""A trace for each episode. It is made from the store once the episode has ended, so a model call pays nothing."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from longrein.runtime.run_folder import RunFolder
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.timeline import episode_spans
from longrein.types.episodes import EpisodeRecord
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn


class Tracer:
    def __init__(self, url: str, run: RunFolder, name: str) -> None:
        from longrein.telemetry.exporters.otlp import Collector

        self._collector, self._run, self._name = Collector(url, name), run, name
        self._model = run.record().model

    def send(self, items: list[str | tuple[str, Span]]) -> None:
        """Episodes by their id, which is their trace's too, and the run's own spans with their trace's id."""
        spans = [item for item in items if not isinstance(item, str)]
        for episode, turns in read_ended(self._run, (item for item in items if isinstance(item, str))):
            spans.append((episode.id, self._root(episode, turns)))
            spans += [(episode.id, self._under(episode, span)) for span in episode_spans(episode, turns)]
        self._collector.send(spans)

    def _root(self, episode: EpisodeRecord, turns: Sequence[Turn]) -> Span:
        settings, outcome = episode.settings, episode.outcome
        versions = [int(turn.versions[place]) for turn in turns if len(turn.versions) for place in (0, -1)]
        known = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.conversation.id": episode.id,
            "gen_ai.request.model": self._model,
            "longrein.run": self._name,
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
        attributes: Attributes = {key: value for key, value in known.items() if value is not None}
        return Span("episode", *extent(episode), episode.id, "", "controller", attributes, outcome.fault)

    def _under(self, episode: EpisodeRecord, span: Span) -> Span:
        model: Attributes = {"gen_ai.request.model": self._model} if span.name == "generation" else {}
        return replace(span, parent=span.parent or episode.id, attributes=model | span.attributes)


def read_ended(run: RunFolder, ids: Iterable[str]) -> Iterator[tuple[EpisodeRecord, list[Turn]]]:
    """But for those that retention has deleted since."""
    with Trajectories.in_folder(run.trajectories) as stored:
        for episode in filter(None, map(stored.episode, ids)):
            yield episode, stored.tree(episode.id).turns


def extent(episode: EpisodeRecord) -> tuple[float, float]:
    """Its sandbox starts before it is opened."""
    return min([episode.opened, *(span.started for span in episode.outcome.spans)]), episode.ended or episode.opened
