"""Where an episode's time went: the spans that its player sent, and those that follow from its turns."""

from collections.abc import Iterable, Sequence

from longrein.types.episodes import EpisodeRecord
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn


def episode_spans(episode: EpisodeRecord, turns: Sequence[Turn]) -> list[Span]:
    """By their start. The built-in names are sandbox, queue, agent, generation, tools, grading and cleanup."""
    agent = next((span for span in episode.outcome.spans if span.name == "agent" and not span.parent), None)
    parent, spans = agent.id if agent else "", list(episode.outcome.spans)
    spans += [Span("generation", t.started, t.ended, "", parent, "gateway", _attributes(t)) for t in turns]
    for started, ended, turn in _between_calls(turns):
        called = ", ".join(call["function"]["name"] for call in turn.reply.as_chat().get("tool_calls", ()))
        names: Attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": called} if called else {}
        spans.append(Span("tools", started, ended, "", parent, "harness", {"longrein.turn": turn.number} | names))
    return sorted(spans, key=lambda span: span.started)


def _between_calls(turns: Iterable[Turn]) -> Iterable[tuple[float, float, Turn]]:
    """The harness is not ours to look into, so its tools' time is the time with no call under way."""
    last: Turn | None = None
    for turn in sorted(turns, key=lambda turn: turn.started):
        if last is not None and turn.started > last.ended:
            yield last.ended, turn.started, last
        if last is None or turn.ended > last.ended:
            last = turn


def _attributes(turn: Turn) -> Attributes:
    """Named as in OpenTelemetry's GenAI conventions, where those have a name."""
    attributes: Attributes = {
        "gen_ai.operation.name": "text_completion" if turn.request.raw else "chat",
        "gen_ai.response.id": turn.call,
        "gen_ai.request.temperature": turn.sampling.temperature,
        "longrein.finish_reason": turn.finish_reason,
        "longrein.turn": turn.number,
        "longrein.policy": turn.policy,
    }
    if not turn.hosted:  # A hosted model's tokens are not recorded.
        attributes["gen_ai.usage.input_tokens"] = turn.prompt_length
        attributes["gen_ai.usage.output_tokens"] = len(turn.logprobs)
    return attributes | ({"longrein.policy.version": int(turn.versions[-1])} if len(turn.versions) else {})
