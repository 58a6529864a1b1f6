"""What one episode shows about its harness."""

from dataclasses import dataclass

from longrein.diagnostics.branches import Branch, branches_of
from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord


@dataclass(frozen=True)
class HarnessReport:
    routes: dict[str, int]
    turns: int
    side_calls: int
    cut_short: int
    """Replies that the harness's own limit on tokens ended."""
    tools_called: list[str]
    tool_ran: bool
    sequences: int
    branches: list[Branch]
    problems: list[str]
    logs: dict[str, str]

    @property
    def passed(self) -> bool:
        return self.tool_ran and not self.problems


def harness_report(
    model: ChatModel, episode: EpisodeRecord, tree: TokenTree, routes: dict[str, int], history: HistoryMode, prompt: str
) -> HarnessReport:
    wrong = wrong_prompts(model, episode, tree) if history == "sent" else ()
    told = not tree.turns or any(prompt in m.text for turn in tree.turns for m in tree.conversation(turn).messages)
    problems = [episode.outcome.fault, None if told else "The task's prompt is in none of its requests."]
    return HarnessReport(
        routes,
        turns=len(tree.turns),
        side_calls=sum(turn.side for turn in tree.turns),
        cut_short=sum(turn.finish_reason == "length" for turn in tree.turns),
        tools_called=[call.name for turn in tree.turns for call in turn.reply.calls],
        tool_ran=episode.outcome.reward == 1,
        sequences=len(tree.branches()),
        branches=list(branches_of(model, tree, History(history))),
        problems=[*filter(None, problems), *(f"Turn {turn.number}: {text}" for turn, text in wrong)],
        logs=episode.outcome.logs,
    )
