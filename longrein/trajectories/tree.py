"""An episode's turns as a tree of token runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein.types.episodes import EpisodeRecord, Outcome
from longrein.types.errors import Fault
from longrein.types.messages import Conversation, Message, TemplateArgs
from longrein.types.turns import DEFAULT_POLICY, Ids, RoutedExperts, Turn, common_prefix


@dataclass(frozen=True)
class Sequence:
    """One branch, root to leaf. Where no turn of this sequence sampled, the logprob is 0 and the version -1."""

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    policy: str = DEFAULT_POLICY

    def summary(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if (key, value) != ("policy", DEFAULT_POLICY)}


class TokenTree:
    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self.turns: list[Turn] = []
        for turn in turns:
            self.add(turn)

    def add(self, turn: Turn) -> None:
        if turn.number != len(self.turns) or not (turn.parent is None or 0 <= turn.parent < turn.number):
            raise Fault(f"Turn {turn.number} does not follow from the stored turns before it.")
        self.turns.append(turn)

    def turns_of(self, policy: str | None) -> list[Turn]:
        """With none, everyone's."""
        return [turn for turn in self.turns if policy in (None, turn.policy)]

    def outcome_for(self, policy: str, outcome: Outcome) -> Outcome:
        return outcome.for_policy(policy, {turn.number for turn in self.turns_of(policy)})

    def locate(self, prompt: Ids, policy: str) -> tuple[int | None, int]:
        """The policy's turn that shares the longest token prefix with a prompt, and that prefix's length."""
        shared, number = max(((n, i) for i, n in enumerate(self.shared_with(prompt, policy))), default=(0, 0))
        return (number, shared) if shared else (None, 0)

    def shared_with(self, ids: Ids, policy: str) -> list[int]:
        """For each turn, how many leading ids its prompt and reply have in common with these. Policies share none."""
        shared: list[int] = []
        for turn in self.turns:
            inherited = 0 if turn.parent is None else shared[turn.parent]
            if inherited < turn.shared or turn.policy != policy:
                shared.append(inherited)
            else:
                shared.append(turn.shared + common_prefix(turn.run, ids[turn.shared :]))
        return shared

    def ids(self, turn: Turn) -> Ids:
        """The turn's prompt, then what it sampled."""
        runs, end = [], turn.length
        while True:
            runs.append(turn.run[: max(0, end - turn.shared)])
            if turn.parent is None:
                return np.concatenate(runs[::-1])
            end, turn = min(end, turn.shared), self.turns[turn.parent]

    def routes(self, turns: list[Turn], width: int) -> RoutedExperts:
        """For each of the last turn's ids but one, the experts of the turn that first ran it, or -1.

        Each of these turns, which are on one branch, has its own.
        """
        line, runs = [turns[-1]], []
        while line[-1].parent is not None:
            line.append(self.turns[line[-1].parent])
        for turn in (*reversed(line), *turns):
            unknown = np.broadcast_to(np.int16(-1), (turn.length - 1 - (first := max(turn.shared - 1, 0)), width))
            runs.append((first, turn.routes if len(turn.routes) else unknown))
        return RoutedExperts(runs)

    def prompt(self, turn: Turn) -> Ids:
        return self.ids(turn)[: turn.prompt_length]

    def conversation(self, turn: Turn) -> Conversation:
        """The whole request that the turn answered."""
        chain = [turn.request]
        while chain[-1].base is not None:
            chain.append(self.turns[chain[-1].base].request)
        messages: list[Message] = []
        template_args = TemplateArgs()
        for request in reversed(chain):
            messages[request.kept :] = request.messages
            template_args = request.template_args or template_args
        return Conversation(tuple(messages), template_args)

    def branches(self) -> list[list[Turn]]:
        """The turns, parted into lists in which the last turn's prompt holds all that the others sampled.

        Two identical retries cannot take the same positions of one list, so one of them gets its own.
        """
        branches, placed = [], {turn.number for turn in self.turns if turn.hosted}
        for leaf in reversed(self.turns):
            if leaf.number in placed:
                continue
            branch, shared = [leaf], self.shared_with(self.prompt(leaf), leaf.policy)
            earlier = [t for t in self.turns[: leaf.number] if t.number not in placed and shared[t.number] == t.length]
            for turn in sorted(earlier, key=lambda t: (t.length, t.delivered, t.number), reverse=True):
                if turn.length <= branch[-1].prompt_length:
                    branch.append(turn)
            placed.update(turn.number for turn in branch)
            branches.append(branch[::-1])
        return branches[::-1]

    def sequences(self, *, trained: bool = True) -> list[Sequence]:
        """Each trained token has mask 1 in exactly one of these. With `trained` off, none has."""
        sequences = []
        for branch in self.branches():
            ids = self.ids(branch[-1])
            mask, logprobs, versions = np.zeros(len(ids), int), np.zeros(len(ids)), np.full(len(ids), -1)
            for turn in branch:
                span = slice(turn.prompt_length, turn.length)
                mask[span][: turn.free_length] = trained and turn.trainable
                logprobs[span] = turn.logprobs
                versions[span] = turn.versions
            sequences.append(
                Sequence(ids.tolist(), mask.tolist(), logprobs.tolist(), versions.tolist(), branch[0].policy)
            )
        return sequences

    def describe(self, episode: EpisodeRecord) -> dict[str, Any]:
        """The turns and sequences, as the episode routes and exports give them."""
        sequences = self.sequences(trained=not episode.settings.evaluation)
        return {"turns": [turn.summary() for turn in self.turns], "sequences": [s.summary() for s in sequences]}
