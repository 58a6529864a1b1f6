"""A policy's reply as the turn that is stored and trained."""

import time

import numpy as np
from msgspec.structs import replace

from longrein.gateway.policies import PolicyReply
from longrein.gateway.prompting import Prompt
from longrein.gateway.sessions import LiveEpisode
from longrein.tokenizer_alignment.history import History
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.turns import Ids, RecordedRequest, Turn, as_ids, hash_arrays


def new_turn(
    *,
    episode: LiveEpisode,
    history: History,
    prompt: Prompt,
    reply: PolicyReply,
    call_id: str,
    choice: int,
    side: bool,
    started: float,
) -> Turn:
    """Make an episode's next turn. It holds only the ids and messages that no earlier turn has."""
    generation = reply.result.generation
    sampled = as_ids(generation.ids)
    logprobs = np.asarray(generation.logprobs, "<f8")
    versions = as_ids(generation.versions)
    _check_versions(episode, reply.policy_id, versions, started)
    model_input = ModelInput(prompt.ids)
    parent, shared = episode.tree.locate(model_input, reply.policy_id)
    return Turn(
        episode=episode.record.id,
        number=len(episode.tree.turns),
        call=call_id,
        choice=choice,
        policy=reply.policy_id,
        side=side,
        parent=parent,
        shared=shared,
        run=prompt.new_ids(shared, sampled),
        prompt_hash=model_input.digest(),
        prefill=prompt.ids[len(prompt.ids) - prompt.prefill_length :].copy(),
        logprobs=logprobs,
        versions=versions,
        sampled_hash=hash_arrays(sampled, logprobs, versions),
        request=history.request_at(prompt.node) if prompt.node else RecordedRequest((), raw=True),
        reply=reply.result.reply,
        trimmed=reply.trimmed,
        sampling=reply.sampling,
        finish_reason=reply.result.finish_reason,
        started=started,
        ended=time.time(),
    )


def with_routed_experts(turn: Turn, reply: PolicyReply) -> Turn:
    """Add a reply's routed experts to a turn, for the store. An open episode does not hold them, as they are large."""
    routed_experts = reply.result.generation.routed_experts
    start = reply.routed_experts_from
    if routed_experts is None or start is None:
        return turn
    positions = turn.length - 1 - start
    if len(routed_experts) % positions != 0:
        raise Fault(f"The engine gave {len(routed_experts)} experts for {positions} positions.")
    first_new = max(turn.shared - 1, 0) - start
    return replace(turn, routed_experts=routed_experts.reshape(positions, -1)[first_new:])


def _check_versions(episode: LiveEpisode, policy_id: str, versions: Ids, started: float) -> None:
    """Raise a fault if an episode's weight version goes down, or changes at all in an evaluation."""
    # Calls that overlap can end in any order, so only those that ended before this one began set a floor.
    for turn in reversed(episode.tree.turns):
        if turn.policy == policy_id and turn.ended <= started:
            versions = np.concatenate([turn.versions[-1:], versions])
            break
    if (versions[1:] < versions[:-1]).any():
        raise Fault(f"The engine's weight version went down, from {versions.max()} to {versions[-1]}.")
    if episode.record.settings.evaluation and len(versions) > 0 and versions[0] != versions[-1]:
        raise Fault(f"The weights changed from version {versions[0]} to {versions[-1]} during an evaluation episode.")
