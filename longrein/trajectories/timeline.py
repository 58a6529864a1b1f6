"""Where an episode's time went: the spans that its rollout worker sent, and those that follow from its turns."""

from collections.abc import Iterable, Iterator, Sequence

from longrein.types.episodes import EpisodeRecord
from longrein.types.spans import Attributes, Span
from longrein.types.turns import Turn


def episode_spans(episode: EpisodeRecord, turns: Sequence[Turn]) -> list[Span]:
    """List an episode's spans by their start.

    The built-in names are sandbox, queue, agent, generation, tools, grading and cleanup.
    """
    spans = list(episode.outcome.spans)
    agent_id = next((span.id for span in spans if span.name == "agent" and not span.parent), "")
    for turn in turns:
        attributes = _generation_attributes(turn)
        spans.append(
            Span("generation", turn.started, turn.ended, parent=agent_id, process="gateway", attributes=attributes)
        )
    for turn, next_call in _pauses(turns):
        attributes = _tool_attributes(turn)
        spans.append(Span("tools", turn.ended, next_call, parent=agent_id, process="harness", attributes=attributes))
    return sorted(spans, key=lambda span: span.started)


def _pauses(turns: Iterable[Turn]) -> Iterator[tuple[Turn, float]]:
    """Yield each turn after which no call was under way, with the time at which the next began.

    The harness is not ours to look into, so these pauses are taken for its tools' time.
    """
    last: Turn | None = None
    for turn in sorted(turns, key=lambda turn: turn.started):
        if last is not None and turn.started > last.ended:
            yield last, turn.started
        if last is None or turn.ended > last.ended:
            last = turn


def _tool_attributes(turn: Turn) -> Attributes:
    attributes: Attributes = {"longrein.turn": turn.number}
    tool_names = ", ".join(call.name for call in turn.reply.calls)
    if tool_names:
        attributes["gen_ai.operation.name"] = "execute_tool"
        attributes["gen_ai.tool.name"] = tool_names
    return attributes


def _generation_attributes(turn: Turn) -> Attributes:
    """Describe a turn with the names of OpenTelemetry's GenAI conventions, where those have one."""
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
    if len(turn.versions):
        attributes["longrein.policy.version"] = int(turn.versions[-1])
    return attributes
