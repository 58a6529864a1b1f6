"""The results of audits, evaluations and harness checks, as text for people."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping

from longrein.cli.output import counted
from longrein.diagnostics.audit import Audit
from longrein.diagnostics.branches import BranchPoint
from longrein.diagnostics.harness_report import HarnessReport
from longrein.telemetry.console import by_policy
from longrein.telemetry.metrics import Metrics, by_owner

_SHOWN = 10
_SHOWN_BRANCHES = 3


def audit_text(report: Audit) -> str:
    """Format the audit of one policy, with its verdict last."""
    lines = [
        f"Episodes: {report.episodes:,}. Turns: {report.turns:,}, of which {report.turns_across_updates:,} span a "
        f"weight update. Sampled tokens: {report.sampled_tokens:,}.",
        f"Checked the hashes of {report.turns:,} turns, and the text of {report.prompts_checked:,} prompts.",
    ]
    if report.max_logprob_difference is not None:
        lines += [
            f"Re-scored {report.rescored_tokens:,} tokens ({report.rescored_tokens / report.sampled_tokens:.1%}) "
            f"of {report.rescored_turns} turns, under {len(report.rescored_versions)} of the weight versions.",
            f"Largest logprob difference: {report.max_logprob_difference:.2e} (tolerance {report.tolerance:g}).",
        ]
    lines += _version_lines(report)
    lines += _branch_lines(report.branches)
    if report.problems:
        lines.append("Problems:")
    lines += [f"  {problem}" for problem in report.problems[:_SHOWN]]
    if len(report.problems) > _SHOWN:
        lines.append(f"  and {len(report.problems) - _SHOWN} more, which --json lists")
    return "\n".join([*lines, "The audit passed." if report.passed else "The audit FAILED."])


def _version_lines(report: Audit) -> list[str]:
    if not report.compared_versions:
        return []
    lines = [
        f"The mean difference is {report.mean_logprob_difference:.2e}, so the tokens of "
        f"{counted(len(report.compared_versions), 'version')} were scored under other versions too."
    ]
    pairs = [
        f"{version} from {' or '.join(map(str, others))}" for version, others in report.indistinct_versions.items()
    ]
    if pairs:
        more = f", and {len(pairs) - _SHOWN} more that --json lists" if len(pairs) > _SHOWN else ""
        lines.append(f"  Too close to tell apart: {'; '.join(pairs[:_SHOWN])}{more}. A larger --sample tells more.")
    return lines


def audits_text(reports: Mapping[str, Audit]) -> str:
    """Format the audits of a run's `[policies]`, with the verdict on them all last."""
    parts = [f"Policy {name}\n{textwrap.indent(audit_text(report), '  ')}" for name, report in reports.items()]
    failed = ", ".join(name for name, report in reports.items() if not report.passed)
    return "\n".join([*parts, f"The audit FAILED for {failed}." if failed else "The audit passed for each policy."])


def evaluation_text(model: str, metrics: Metrics) -> str:
    """Format an evaluation's scores: overall, for each held-out set, and without any faults."""
    lines = _score_lines(model, metrics)
    for name, source_metrics in by_owner(metrics, "source").items():
        lines += ["", *_score_lines(name, source_metrics)]
    faults = metrics["eval/faults"]
    if faults:
        episodes = faults + metrics["eval/episodes"]
        lines += [
            "",
            f"Faults took {faults:,.0f} of the {episodes:,.0f} episodes, which count as the lowest score.",
            f"Without them the reward is {metrics['eval/reward_scored']:.3f}. The same command tries them again.",
        ]
    return "\n".join(lines)


def _score_lines(title: str, metrics: Metrics) -> list[str]:
    faults = metrics["eval/faults"]
    reward = f"{metrics['eval/reward']:.3f}{by_policy(metrics, 'eval/reward')}"
    counts = f"{counted(metrics['eval/episodes'] + faults, 'episode')} of {counted(metrics['eval/tasks'], 'task')}"
    if faults:
        counts += f", with {counted(faults, 'fault')}"
    lines = [f"{title}: reward {reward} over {counts}."]
    passes = [key for key in metrics if re.fullmatch(r"eval/pass@\d+", key)]
    for key in sorted(passes, key=lambda key: int(key.partition("@")[2])):
        low = metrics[f"{key}_low"]
        high = metrics[f"{key}_high"]
        lines.append(f"  {key.removeprefix('eval/'):<8} {metrics[key]:6.1%}  (95% interval {low:.1%} to {high:.1%})")
    shown: list[str] = [key for key in ("eval/turns", "eval/hit_limit") if key in metrics]
    if metrics.get("eval/broke_verifier"):
        shown.append("eval/broke_verifier")
    shown += [key for key in metrics if key.startswith("eval/verifier/")]
    if shown:
        lines.append("  " + ", ".join(f"{key.removeprefix('eval/')} {metrics[key]:.3g}" for key in shown))
    return lines


def harness_text(report: HarnessReport) -> str:
    """Format what a harness did with the scripted model, and if it failed, the end of its logs."""

    def listed(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none"

    side = f", of which {report.side_calls} are side calls" if report.side_calls else ""
    lines = [
        f"Routes called: {listed(report.routes)}.",
        f"Turns: {report.turns}{side}. Sequences: {report.sequences}.",
        f"Tools that the model called: {listed(Counter(report.tools_called))}.",
        "The harness carried out the model's command."
        if report.tool_ran
        else "The model's command was NOT carried out.",
        *_branch_lines(report.branches),
        *report.problems,
    ]
    if report.passed:
        return "\n".join([*lines, "The check passed."])
    for name in ("stdout", "stderr"):
        end = report.logs.get(name, "").strip().splitlines()[-_SHOWN:]
        if end:
            lines += [f"The end of its {name}:", *(f"  {line[:300]}" for line in end)]
    if report.cut_short:
        lines.append("Its max_tokens cut a reply short. This model's tokens are bytes, so it needs a few hundred.")
    elif report.turns and not report.tools_called:
        lines.append("The model called no tool. If the harness reads commands from text, give its syntax with --reply.")
    return "\n".join([*lines, "The check FAILED."])


def _branch_lines(branches: list[BranchPoint]) -> list[str]:
    by_cause = defaultdict(list)
    for branch in branches:
        by_cause[branch.cause].append(branch)
    lines = [f"Branches: {len(branches):,}."]
    for cause, cause_branches in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        lines.append(f"  {len(cause_branches):,} because {cause}")
        for branch in cause_branches[:_SHOWN_BRANCHES]:
            lines.append(f"    episode {branch.episode}, turn {branch.turn}, after {branch.shared_tokens:,} tokens")
            lines += [f"      was {branch.was!r}", f"      now {branch.now!r}"]
        if len(cause_branches) > _SHOWN_BRANCHES:
            lines.append(f"    and {len(cause_branches) - _SHOWN_BRANCHES:,} more, which --json lists")
    return lines
