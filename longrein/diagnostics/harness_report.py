"""What one episode shows about its harness."""

from dataclasses import dataclass

from longrein.diagnostics.branches import BranchPoint, branches_of
from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord


@dataclass(frozen=True, kw_only=True)
class HarnessReport:
    """What a harness did in one episode. Its fields are the keys of `longrein harness check --json`."""

    routes: dict[str, int]
    """How often it called each of the gateway's routes."""
    turns: int
    side_calls: int
    cut_short: int
    """The number of replies that the harness's own limit on tokens ended."""
    tools_called: list[str]
    tool_ran: bool
    """Whether the scripted model's tool call had its effect."""
    sequences: int
    branches: list[BranchPoint]
    problems: list[str]
    logs: dict[str, str]

    @property
    def passed(self) -> bool:
        """Whether the harness ran the tool, and nothing went wrong."""
        return self.tool_ran and not self.problems


def harness_report(
    model: ChatModel, episode: EpisodeRecord, tree: TokenTree, routes: dict[str, int], history: HistoryMode, prompt: str
) -> HarnessReport:
    """Describe an episode in which the harness was given `prompt` as its task."""
    problems = []
    if episode.outcome.fault:
        problems.append(episode.outcome.fault)
    messages = (message for turn in tree.turns for message in tree.conversation(turn).messages)
    if tree.turns and not any(prompt in message.text for message in messages):
        problems.append("The task's prompt is in none of its requests.")
    if history == "sent":
        problems += [f"Turn {turn.number}: {text}" for turn, text in wrong_prompts(model, episode, tree)]
    return HarnessReport(
        routes=routes,
        turns=len(tree.turns),
        side_calls=sum(turn.side for turn in tree.turns),
        cut_short=sum(turn.finish_reason == "length" for turn in tree.turns),
        tools_called=[call.name for turn in tree.turns for call in turn.reply.calls],
        tool_ran=episode.outcome.reward == 1,
        sequences=len(tree.branches()),
        branches=list(branches_of(model, tree, History(history))),
        problems=problems,
        logs=episode.outcome.logs,
    )
