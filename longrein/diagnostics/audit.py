"""`longrein audit`: checking a stored run against three of Longrein's promises.

Promise 1 is that what is trained is what was sampled. Promise 2 is that the model saw what the harness sent.
Promise 6 is that an engine which reports a weight version holds it. Every turn's hashes and prompt are checked, and
a sample of turns is scored again with plain transformers.
"""

import heapq
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from longrein.diagnostics.branches import BranchPoint, branches_of
from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.diagnostics.version_fit import Comparison, Logprobs
from longrein.engines.failed_proof import failed_proof
from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.run_folder import PolicyFolder, RunFolder, RunRecord
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import LongreinError
from longrein.types.turns import Ids, Turn, hash_arrays
from longrein.weights.store import SCHEME, WeightStore

FP32_TOLERANCE = 1e-3
"""How far one token's logprob may be from transformers', on an engine that computes in fp32."""
HALF_TOLERANCE = 0.5
"""The same bound for a 16-bit engine. SGLang in bf16 differs by up to about 0.2 on a healthy run."""
_EXACT_FIT = 1e-4
"""A version that gives every logprob within this, which is fp32's rounding, leaves nothing for another to explain."""


@dataclass(kw_only=True)
class Audit:
    """What an audit of one policy covered and found. Its fields are the keys of `longrein audit --json`."""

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
    """The versions whose tokens do not fit exactly, and so were scored under other versions too."""
    indistinct_versions: dict[int, list[int]] = field(default_factory=dict)
    """For each of those, the others that its tokens fit about as well. The audit cannot say which the engine held."""
    branches: list[BranchPoint] = field(default_factory=list)
    """Where episodes branch. That costs training time, and breaks no promise."""
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether the audit found no problem."""
        return not self.problems

    def add_problem(self, turn: Turn, problem: str) -> None:
        """Record a problem with one turn."""
        self.problems.append(f"episode {turn.episode}, turn {turn.number}: {problem}")


def audit(policy: PolicyFolder, sample: int) -> Audit:
    """Check the hashes and the prompt of each of a policy's turns, and then score up to `sample` turns again."""
    if not policy.tokenizer.exists():
        subject = f"The policy {policy.id}" if policy.named else "This run's policy"
        raise LongreinError(f"{subject} is a hosted model, which has no tokens to check.")
    record = policy.record()
    model = ChatModel.load(ModelFiles(policy.tokenizer))
    fp32_engines = set(record.engine_dtypes) <= {"float32"}
    report = Audit(tolerance=FP32_TOLERANCE if fp32_engines else HALF_TOLERANCE)

    store = WeightStore.of(policy)
    failure = failed_proof(store)
    if failure is not None:
        first_sentence = failure.cause.partition(". ")[0]
        report.problems.append(f"{first_sentence} (promise 6)")

    # A run with no weights of its own has the model that it was given, which engines call version 0.
    kept_versions = store.kept() if store.numbers() else {0}
    reservoir = _TurnReservoir(sample)
    with Trajectories.in_folder(policy.run.trajectories) as stored:
        for episode in stored.episodes():
            report.episodes += 1
            for turn in _check_episode(report, policy, record, model, stored, episode):
                versions = set(turn.versions.tolist())
                spans_update = len(versions) > 1
                if spans_update:
                    report.turns_across_updates += 1
                available = WeightStore(policy.run.weights, turn.policy).kept() if _is_tinker(turn) else kept_versions
                if versions and versions <= available and _can_be_rescored(record, episode, turn):
                    # Turns that span an update are the likeliest to be wrong, so up to half are drawn from those.
                    preferred = spans_update and report.turns_across_updates <= (sample + 1) // 2
                    reservoir.offer(episode.id, turn.number, preferred=preferred)
        turns = reservoir.load(stored)

    if not turns:
        report.problems.append("no turn could be re-scored: the run has none, or its weights are not kept")
        return report
    try:
        require_torch("Re-scoring, without which an audit cannot pass,")
        _check_logprobs(report, policy, turns, fp32=fp32_engines)
    except LongreinError as error:
        report.problems.append(f"re-scoring failed: {error}")
    return report


def audit_each(run: RunFolder, sample: int) -> dict[str, Audit]:
    """Audit each of a run's `[policies]` but the hosted ones, and check that every turn belongs to one."""
    reports = {name: audit(policy, sample) for name, policy in run.policies().items() if policy.tokenizer.exists()}
    # An episode that cannot be read is already a problem in each report.
    with Trajectories.in_folder(run.trajectories) as stored, suppress(LongreinError):
        for episode in stored.episodes():
            for turn in stored.tree(episode.id).turns:
                if turn.hosted or turn.policy in reports:
                    continue
                problem = f"it is stored under {turn.policy!r}, which is no policy of this run (promise 1)"
                for report in reports.values():
                    report.add_problem(turn, problem)
    return reports


class _TurnReservoir:
    """A seeded random sample of turns, of a fixed size. A preferred turn displaces any that is not."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._random = random.Random(0)
        self._heap: list[tuple[float, str, int]] = []

    def offer(self, episode_id: str, turn_number: int, *, preferred: bool) -> None:
        priority = self._random.random()
        if preferred:
            priority += 1
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, (priority, episode_id, turn_number))
        else:
            heapq.heappushpop(self._heap, (priority, episode_id, turn_number))

    def load(self, stored: Trajectories) -> list[tuple[Turn, Ids]]:
        """Return the part of each chosen turn that was sampled freely, with all of its token ids."""
        turns = []
        for _, episode_id, turn_number in self._heap:
            tree = stored.tree(episode_id)
            turn = tree.turns[turn_number].free_part()
            turns.append((turn, tree.ids(turn)))
        return turns


def _is_tinker(turn: Turn) -> bool:
    """Say whether a turn came from a Tinker sampler, which has a weight store of its own with one version."""
    return turn.policy.startswith(SCHEME)


def _can_be_rescored(record: RunRecord, episode: EpisodeRecord, turn: Turn) -> bool:
    """Say whether a plain forward pass should give the logprobs of the tokens that a turn sampled freely."""
    if record.kv_kept and not episode.settings.evaluation and turn.versions.any():
        return False  # Its cache may have been made with older weights.
    sampling = turn.sampling
    if record.logprobs_truncated and not sampling.greedy and (sampling.top_k or sampling.top_p < 1):
        return False  # The engine gave logprobs of the truncated distribution.
    return turn.free_length > 0


def _check_episode(
    report: Audit,
    policy: PolicyFolder,
    record: RunRecord,
    model: ChatModel,
    stored: Trajectories,
    episode: EpisodeRecord,
) -> list[Turn]:
    """Check an episode's hashes and prompts. Return the turns whose ids are those that the engine saw and gave."""
    try:
        tree = stored.tree(episode.id)
        turns = tree.turns_of(policy.turn_filter)
        intact = _check_hashes(report, tree, turns)
    except LongreinError as error:
        report.problems.append(f"episode {episode.id}: {error}")
        return []
    if len(intact) < len(turns):
        return intact
    report.branches += branches_of(model, tree, History(record.history), policy.turn_filter)
    if record.history == "sent":  # With "sampled", prompts differ from the requests by design.
        report.prompts_checked += sum(not (turn.request.raw or turn.hosted) for turn in intact)
        for turn, difference in wrong_prompts(model, episode, tree, policy.turn_filter):
            report.add_problem(turn, f"{difference} (promise 2)")
    return intact


def _check_hashes(report: Audit, tree: TokenTree, turns: list[Turn]) -> list[Turn]:
    prompt_hashes = [tree.prompt_input(turn).digest() for turn in turns]
    intact = []
    for turn, prompt_hash in zip(turns, prompt_hashes, strict=True):
        report.turns += 1
        report.sampled_tokens += len(turn.sampled)
        if prompt_hash != turn.prompt_hash:
            report.add_problem(turn, "the stored prompt is not the one that went to the engine (promise 1)")
        elif hash_arrays(turn.sampled, turn.logprobs, turn.versions) != turn.sampled_hash:
            report.add_problem(turn, "the stored ids, logprobs or versions are not the engine's (promise 1)")
        else:
            intact.append(turn)
    return intact


def _check_logprobs(report: Audit, policy: PolicyFolder, turns: list[tuple[Turn, Ids]], *, fp32: bool) -> None:
    """Score turns under their recorded versions. Where the fit is not exact, try other versions too."""
    from longrein.diagnostics.rescoring import rescore  # It imports torch.

    scores = rescore(policy, turns, [set(turn.versions.tolist()) for turn, _ in turns], fp32=fp32)
    inexact_versions = _record_differences(report, turns, scores)

    store = WeightStore.of(policy)
    checksums = {number: store.version(number).checksum for number in sorted(store.kept())}
    alternatives = {}
    for version in sorted(inexact_versions):
        by_relation = _alternatives_to(version, checksums)
        if by_relation:
            alternatives[version] = by_relation

    still_wanted = []
    for by_version in scores:
        wanted = {other for version in by_version for other in alternatives.get(version, {}).values()}
        still_wanted.append(wanted - set(by_version))
    for by_version, more in zip(scores, rescore(policy, turns, still_wanted, fp32=fp32), strict=True):
        by_version.update(more)
    _compare_versions(report, turns, scores, alternatives)


def _record_differences(report: Audit, turns: list[tuple[Turn, Ids]], scores: list[dict[int, Logprobs]]) -> set[int]:
    """Record how far the new scores are from the stored logprobs. Return the versions that do not fit exactly."""
    all_differences = []
    inexact_versions = set()
    for (turn, _), by_version in zip(turns, scores, strict=True):
        for version, logprobs in by_version.items():
            differences = np.nan_to_num(np.abs(logprobs - turn.logprobs), nan=np.inf)[turn.versions == version]
            all_differences.append(differences)
            largest = differences.max()
            if largest >= report.tolerance:
                problem = f"version {version} gives a logprob {largest:.3g} from the stored one (promise 1)"
                report.add_problem(turn, problem)
            if largest > _EXACT_FIT and not _is_tinker(turn):
                inexact_versions.add(version)
    joined = np.concatenate(all_differences)
    report.rescored_turns = len(turns)
    report.rescored_tokens = len(joined)
    report.rescored_versions = sorted({version for by_version in scores for version in by_version})
    report.max_logprob_difference = float(joined.max())
    report.mean_logprob_difference = float(joined.mean())
    return inexact_versions


def _alternatives_to(version: int, checksums: dict[int, str]) -> dict[str, int]:
    """Return the versions that an engine is likeliest to have held in place of this one, by their relation to it."""
    others = [number for number in checksums if checksums[number] != checksums[version]]
    earlier = [number for number in others if number < version]
    later = [number for number in others if number > version]
    alternatives = {}
    if earlier:
        alternatives["the oldest that is kept"] = earlier[0]  # The engine ignores its updates.
        alternatives["the one before each"] = earlier[-1]  # It takes the weights late.
    if later:
        alternatives["the one after each"] = later[0]  # It takes their numbers late.
    return alternatives


def _compare_versions(
    report: Audit,
    turns: list[tuple[Turn, Ids]],
    scores: list[dict[int, Logprobs]],
    alternatives: dict[int, dict[str, int]],
) -> None:
    """Test each version against its alternatives, and then all together, as each alone may have too few tokens."""

    def compare(version: int, other: int) -> Comparison:
        columns = [
            np.stack([turn.logprobs, by_version[version], by_version[other]])[:, turn.versions == version]
            for (turn, _), by_version in zip(turns, scores, strict=True)
            if version in turn.versions
        ]
        stored, under_recorded, under_other = np.concatenate(columns, axis=1)
        return Comparison.of(stored, under_recorded, under_other)

    report.compared_versions = list(alternatives)
    problems = []
    by_relation: defaultdict[str, list[Comparison]] = defaultdict(list)
    for version, related in alternatives.items():
        comparisons = {other: compare(version, other) for other in sorted(related.values())}
        for relation, other in related.items():
            by_relation[relation].append(comparisons[other])
        best = min(comparisons, key=lambda other: comparisons[other].other_errors.mean())
        indistinct = [other for other, comparison in comparisons.items() if comparison.verdict != "recorded"]
        if comparisons[best].verdict == "other":
            figures = comparisons[best].describe()
            problems.append(f"the tokens of version {version} fit version {best} better: {figures}")
        elif indistinct:
            report.indistinct_versions[version] = indistinct

    for relation, parts in by_relation.items():
        together = Comparison.joined(parts)
        if len(parts) > 1 and together.verdict == "other":
            problems.insert(0, f"taken together, the versions' tokens fit {relation} better: {together.describe()}")
    # These come first, since a wrong version is the cause of any differences that were listed.
    report.problems = [f"{problem} (promise 6)" for problem in problems] + report.problems
