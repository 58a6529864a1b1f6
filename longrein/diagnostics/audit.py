"""`longrein audit`: whether a run kept promises 1, 2 and 6."""

import heapq
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from longrein.diagnostics.branches import Branch, branches_of
from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.diagnostics.version_fit import Comparison, Logprobs
from longrein.engines.failed_proof import failed_proof
from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.run_folder import PolicyFolder, RunFolder, RunRecord
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import LongreinError
from longrein.types.turns import Ids, Turn, hash_arrays
from longrein.weights.store import SCHEME, WeightStore

FP32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.5
"""For one token of a 16-bit engine. SGLang in bf16 differs from transformers by up to about 0.2 on a healthy run."""
_EXACT_FIT = 1e-4
"""A version that gives every logprob within fp32's rounding leaves nothing for another to explain."""
_RIVALS = ("the oldest that is kept", "the one before each", "the one after each")
"""What an engine holds if it ignores its updates, if it takes them late, or if it takes their numbers late."""


@dataclass
class Audit:
    tolerance: float
    episodes: int = 0
    turns: int = 0
    sampled_tokens: int = 0
    prompts_checked: int = 0
    turns_across_updates: int = 0
    rescored_turns: int = 0
    rescored_tokens: int = 0
    rescored_versions: list[int] = field(default_factory=list)
    max_logprob_difference: float | None = None
    mean_logprob_difference: float | None = None
    compared_versions: list[int] = field(default_factory=list)
    """Those whose tokens were scored under other versions too, as they do not fit exactly."""
    indistinct_versions: dict[int, list[int]] = field(default_factory=dict)
    """For each of those, the others that its tokens fit about as well. The audit cannot say which the engine held."""
    branches: list[Branch] = field(default_factory=list)
    """These cost training time, and break no promise."""
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.problems

    def blame(self, turn: Turn, problem: str) -> None:
        self.problems.append(f"episode {turn.episode}, turn {turn.number}: {problem}")


def audit(policy: PolicyFolder, sample: int) -> Audit:
    """Checks every turn's hashes and text, then re-scores `sample` turns. It is of one policy."""
    run = policy.run
    if not policy.tokenizer.exists():
        raise LongreinError(f"The policy {policy.id} is a hosted model, which has no tokens to check.")
    record, model = policy.record(), ChatModel.load(ModelFiles(policy.tokenizer))
    exact = set(record.engine_dtypes) <= {"float32"}
    report = Audit(FP32_TOLERANCE if exact else HALF_TOLERANCE)
    # A run with no weights of its own has the model that it was given, which engines call version 0.
    store, rng = WeightStore.of(policy), random.Random(0)
    kept = store.kept() if store.numbers() else {0}
    if failure := failed_proof(store):
        report.problems.append(f"{failure.cause.partition('. ')[0]} (promise 6)")
    chosen: list[tuple[float, str, int]] = []
    with Trajectories.in_folder(run.trajectories) as stored:
        for episode in stored.episodes():
            report.episodes += 1
            for turn in _sound_turns(report, model, episode, stored, record.history, policy.turn_filter):
                versions = set(turn.versions.tolist())
                report.turns_across_updates += len(versions) > 1
                held = WeightStore(run.weights, turn.policy).kept() if turn.policy.startswith(SCHEME) else kept
                if versions and versions <= held and _can_be_rescored(record, episode, turn):
                    # Turns that span an update are the likeliest to be wrong, so up to half are drawn from those.
                    first = len(versions) > 1 and report.turns_across_updates <= (sample + 1) // 2
                    push = heapq.heappush if len(chosen) < sample else heapq.heappushpop
                    push(chosen, (first + rng.random(), episode.id, turn.number))
        _rescore(report, policy, [(stored.tree(episode_id), number) for _, episode_id, number in chosen], exact)
    return report


def audit_each(run: RunFolder, sample: int) -> dict[str, Audit]:
    """For a run with `[policies]`. A hosted one has no tokens to check."""
    policies = run.policies()
    reports = {name: audit(own, sample) for name, own in policies.items() if own.tokenizer.exists()}
    with Trajectories.in_folder(run.trajectories) as stored, suppress(LongreinError):  # Each audit has told of that.
        for turn in (turn for episode in stored.episodes() for turn in stored.tree(episode.id).turns):
            for report in reports.values() if not (turn.hosted or turn.policy in reports) else ():
                report.blame(turn, f"it is stored under {turn.policy!r}, which is no policy of this run (promise 1)")
    return reports


def _can_be_rescored(record: RunRecord, episode: EpisodeRecord, turn: Turn) -> bool:
    """Whether a plain forward pass should give its logprobs, or those from before a schema bound it."""
    old_cache = record.kv_kept and not episode.settings.evaluation and turn.versions.any()
    cut = record.logprobs_truncated and not turn.sampling.greedy and (turn.sampling.top_k or turn.sampling.top_p < 1)
    return turn.free_length > 0 and not (old_cache or cut)


def _sound_turns(
    report: Audit, model: ChatModel, episode: EpisodeRecord, stored: Trajectories, mode: HistoryMode, policy: str | None
) -> list[Turn]:
    """The episode's turns whose ids are the ones that the engine saw and gave."""
    try:
        tree = stored.tree(episode.id)
        turns = tree.turns_of(policy)
        prompts = [tree.prompt_input(turn).digest() for turn in turns]
    except LongreinError as error:
        report.problems.append(f"episode {episode.id}: {error}")
        return []
    sound = []
    for turn, prompt_hash in zip(turns, prompts, strict=True):
        report.turns += 1
        report.sampled_tokens += len(turn.sampled)
        if prompt_hash != turn.prompt_hash:
            report.blame(turn, "the stored prompt is not the one that went to the engine (promise 1)")
        elif hash_arrays(turn.sampled, turn.logprobs, turn.versions) != turn.sampled_hash:
            report.blame(turn, "the stored ids, logprobs or versions are not the engine's (promise 1)")
        else:
            sound.append(turn)
    if len(sound) < len(turns):
        return sound
    report.branches += branches_of(model, tree, History(mode), policy)
    if mode == "sent":  # The other mode gives up promise 2.
        report.prompts_checked += sum(not (turn.request.raw or turn.hosted) for turn in sound)
        for turn, difference in wrong_prompts(model, episode, tree, policy):
            report.blame(turn, f"{difference} (promise 2)")
    return sound


def _rescore(report: Audit, policy: PolicyFolder, chosen: list[tuple[TokenTree, int]], exact: bool) -> None:
    if not chosen:
        report.problems.append("no turn could be re-scored: the run has none, or its weights are not kept")
        return
    try:
        require_torch("Re-scoring, without which an audit cannot pass,")
        _compare(report, policy, chosen, exact)
    except LongreinError as error:
        report.problems.append(f"re-scoring failed: {error}")


def _compare(report: Audit, policy: PolicyFolder, chosen: list[tuple[TokenTree, int]], exact: bool) -> None:
    from longrein.diagnostics.rescoring import rescore

    free_parts = [(tree, tree.turns[number].free_part()) for tree, number in chosen]
    turns = [(turn, tree.ids(turn)) for tree, turn in free_parts]
    scores = rescore(policy, turns, [set(turn.versions.tolist()) for turn, _ in turns], exact)
    differences, inexact = [], set[int]()
    for (turn, _), by_version in zip(turns, scores, strict=True):
        for version, logprobs in by_version.items():
            differences.append(np.nan_to_num(np.abs(logprobs - turn.logprobs), nan=np.inf)[turn.versions == version])
            largest = differences[-1].max()
            if largest >= report.tolerance:
                report.blame(turn, f"version {version} gives a logprob {largest:.3g} from the stored one (promise 1)")
            if largest > _EXACT_FIT and not turn.policy.startswith(SCHEME):  # A Tinker sampler has one version.
                inexact.add(version)
    report.rescored_turns = len(turns)
    report.rescored_tokens = sum(map(len, differences))
    report.rescored_versions = sorted(set[int]().union(*scores))
    report.max_logprob_difference = float(np.concatenate(differences).max())
    report.mean_logprob_difference = float(np.concatenate(differences).mean())

    store = WeightStore.of(policy)
    checksums = {number: store.version(number).checksum for number in sorted(store.kept())}
    rivals = {version: found for version in sorted(inexact) if (found := _rivals_of(version, checksums))}
    wanted = [{rival for version in each for rival in rivals.get(version, {}).values()} - set(each) for each in scores]
    for by_version, more in zip(scores, rescore(policy, turns, wanted, exact), strict=True):
        by_version.update(more)
    _compare_versions(report, turns, scores, rivals)


def _rivals_of(version: int, checksums: dict[int, str]) -> dict[str, int]:
    """The versions that an engine is likeliest to have held in place of this one, by how they relate to it."""
    others = [number for number in checksums if checksums[number] != checksums[version]]
    earlier = [number for number in others if number < version]
    later = [number for number in others if number > version]
    choices = zip(_RIVALS, (earlier[:1], earlier[-1:], later[:1]), strict=True)
    return {relation: numbers[0] for relation, numbers in choices if numbers}


def _compare_versions(
    report: Audit, turns: list[tuple[Turn, Ids]], scores: list[dict[int, Logprobs]], rivals: dict[int, dict[str, int]]
) -> None:
    """Test each version against its rivals, and then all versions together, as each alone may have too few tokens."""

    def compare(version: int, rival: int) -> Comparison:
        columns = [
            np.stack([turn.logprobs, by_version[version], by_version[rival]])[:, turn.versions == version]
            for (turn, _), by_version in zip(turns, scores, strict=True)
            if version in turn.versions
        ]
        return Comparison.of(*np.concatenate(columns, axis=1))

    report.compared_versions = list(rivals)
    problems, by_relation = [], defaultdict[str, list[Comparison]](list)
    for version, related in rivals.items():
        comparisons = {rival: compare(version, rival) for rival in sorted(related.values())}
        for relation, rival in related.items():
            by_relation[relation].append(comparisons[rival])
        best = min(comparisons, key=lambda rival: comparisons[rival].other_errors.mean())
        if comparisons[best].verdict == "other":
            problems.append(
                f"the tokens of version {version} fit version {best} better: {comparisons[best].describe()}"
            )
        elif unclear := [rival for rival, comparison in comparisons.items() if comparison.verdict != "recorded"]:
            report.indistinct_versions[version] = unclear
    for relation, parts in by_relation.items():
        if len(parts) > 1 and (together := Comparison.joined(parts)).verdict == "other":
            problems.insert(0, f"taken together, the versions' tokens fit {relation} better: {together.describe()}")
    report.problems[:0] = [f"{problem} (promise 6)" for problem in problems]
