"""An episode's turns as a tree of token runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein.types.episodes import EpisodeRecord, Outcome
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput, PrefixKeys, concatenate_inputs
from longrein.types.messages import Conversation, Message, TemplateArgs
from longrein.types.turns import DEFAULT_POLICY, Ids, RoutedExperts, Turn, common_prefix


@dataclass(frozen=True, kw_only=True)
class TokenSequence:
    """One branch from root to leaf, as four lists of one length.

    Where no turn of the branch sampled the token, the logprob is 0 and the version is -1.
    """

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    policy: str = DEFAULT_POLICY

    def summary(self) -> dict[str, Any]:
        """Describe the sequence as the episode routes and exports give it. The default policy is not named."""
        fields = dict(vars(self))
        if self.policy == DEFAULT_POLICY:
            del fields["policy"]
        return fields


class TokenTree:
    """The turns of one episode, each of which keeps only the tokens that its parent does not have.

    A harness that only appends to its conversation makes a chain. One that edits its history, retries a call or starts
    a sub-agent makes a branch at the longest common prefix. Turns of different policies never share tokens.
    """

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self.turns: list[Turn] = []
        for turn in turns:
            self.add(turn)

    def add(self, turn: Turn) -> None:
        """Append the episode's next turn."""
        has_valid_parent = turn.parent is None or 0 <= turn.parent < turn.number
        if turn.number != len(self.turns) or not has_valid_parent:
            raise Fault(f"Turn {turn.number} does not follow from the stored turns before it.")
        self.turns.append(turn)

    def turns_of(self, policy: str | None) -> list[Turn]:
        """Return one policy's turns, or all turns if `policy` is None."""
        return [turn for turn in self.turns if policy in (None, turn.policy)]

    def outcome_for(self, policy: str, outcome: Outcome) -> Outcome:
        """Return the part of the episode's outcome that concerns one policy."""
        return outcome.for_policy(policy, {turn.number for turn in self.turns_of(policy)})

    def locate(self, prompt: ModelInput, policy: str) -> tuple[int | None, int]:
        """Find the policy's turn that shares the longest prefix with a prompt. Of several, it is the latest.

        Returns the turn's number, or None if no turn shares anything, and the length of the prefix.
        """
        parent = None
        longest = 0
        for number, shared in enumerate(self.shared_with(prompt, policy)):
            if shared and shared >= longest:
                parent = number
                longest = shared
        return parent, longest

    def shared_with(self, model_input: ModelInput, policy: str) -> list[int]:
        """Count, for each turn, the leading positions that its prompt and reply have in common with an input."""
        keys = model_input.prefix_keys()
        shared: list[int] = []
        for turn in self.turns:
            inherited = 0 if turn.parent is None else shared[turn.parent]
            if inherited < turn.shared or turn.policy != policy:
                shared.append(inherited)
            else:
                shared.append(turn.shared + common_prefix(_run_keys(turn), keys[turn.shared :]))
        return shared

    def model_input(self, turn: Turn) -> ModelInput:
        """Put together the turn's whole prompt, followed by what it sampled."""
        pieces = []
        end = turn.length
        while True:
            pieces.append(ModelInput(turn.run, turn.media).between(0, max(0, end - turn.shared)))
            if turn.parent is None:
                return concatenate_inputs(pieces[::-1])
            end = min(end, turn.shared)
            turn = self.turns[turn.parent]

    def prompt_input(self, turn: Turn) -> ModelInput:
        """Put together the turn's whole prompt, as it went to the engine."""
        return self.model_input(turn).between(0, turn.prompt_length)

    def ids(self, turn: Turn) -> Ids:
        """Return the ids of the turn's prompt and reply, for a reader that takes only text. Media is refused."""
        return self.model_input(turn).text_ids("This reader of the token tree")

    def prompt(self, turn: Turn) -> Ids:
        """Return the ids of the turn's prompt, for a reader that takes only text. Media is refused."""
        return self.ids(turn)[: turn.prompt_length]

    def routed_experts(self, turns: list[Turn], width: int) -> RoutedExperts:
        """Collect the experts for every position but the last of a branch that ends with these turns.

        Each of `turns` gives the experts of its own run. Any other position has those of the turn that first ran it.
        Where a turn has no record of its experts, they are -1.
        """
        ancestors = [turns[-1]]
        while ancestors[-1].parent is not None:
            ancestors.append(self.turns[ancestors[-1].parent])
        runs = []
        for turn in (*reversed(ancestors), *turns):
            first = max(turn.shared - 1, 0)
            experts = turn.routed_experts
            if not len(experts):
                experts = np.broadcast_to(np.int16(-1), (turn.length - 1 - first, width))
            runs.append((first, experts))
        return RoutedExperts(runs)

    def conversation(self, turn: Turn) -> Conversation:
        """Put together the whole request that the turn answered."""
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
        """Part the turns into lists, in each of which the last turn's prompt holds all that the others sampled.

        Two identical retries cannot take the same positions of one list, so one of them gets its own. Hosted turns have
        no tokens, and are in none.
        """
        branches = []
        placed = {turn.number for turn in self.turns if turn.hosted}
        for leaf in reversed(self.turns):
            if leaf.number in placed:
                continue
            branch = self._branch_ending_at(leaf, placed)
            placed.update(turn.number for turn in branch)
            branches.append(branch)
        return branches[::-1]

    def sequences(self, *, trained: bool = True) -> list[TokenSequence]:
        """Flatten each branch. A trained token has mask 1 in exactly one sequence. With `trained` off, none has."""
        sequences = []
        for branch in self.branches():
            ids = self.ids(branch[-1])
            mask = np.zeros(len(ids), int)
            logprobs = np.zeros(len(ids))
            versions = np.full(len(ids), -1)
            for turn in branch:
                start = turn.prompt_length
                if trained and turn.trainable:
                    mask[start : start + turn.free_length] = 1
                logprobs[start : turn.length] = turn.logprobs
                versions[start : turn.length] = turn.versions
            sequence = TokenSequence(
                token_ids=ids.tolist(),
                loss_mask=mask.tolist(),
                logprobs=logprobs.tolist(),
                versions=versions.tolist(),
                policy=branch[0].policy,
            )
            sequences.append(sequence)
        return sequences

    def describe(self, episode: EpisodeRecord) -> dict[str, Any]:
        """Describe the turns and sequences as the episode routes and exports give them."""
        sequences = self.sequences(trained=not episode.settings.evaluation)
        return {
            "turns": [turn.summary() for turn in self.turns],
            "sequences": [sequence.summary() for sequence in sequences],
        }

    def _branch_ending_at(self, leaf: Turn, placed: set[int]) -> list[Turn]:
        """Collect the earlier turns that lie whole in the leaf's prompt, but for those that are `placed` already."""
        shared = self.shared_with(self.prompt_input(leaf), leaf.policy)
        contained = []
        for turn in self.turns[: leaf.number]:
            if turn.number not in placed and shared[turn.number] == turn.length:
                contained.append(turn)
        # Of identical retries, the one that was delivered is the one that the harness went on from.
        contained.sort(key=lambda turn: (turn.length, turn.delivered, turn.number), reverse=True)
        branch = [leaf]
        for turn in contained:
            if turn.length <= branch[-1].prompt_length:
                branch.append(turn)
        return branch[::-1]


def _run_keys(turn: Turn) -> PrefixKeys:
    if not turn.media:  # Every call asks this of every earlier turn, so text is spared making the record.
        return turn.run
    return ModelInput(turn.run, turn.media).prefix_keys()
