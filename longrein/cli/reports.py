"""Reports as text."""

from longrein.reports.audit import Audit

_SHOWN = 10


def audit_text(report: Audit) -> str:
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
    lines += [f"  {problem}" for problem in report.problems[:_SHOWN]]
    if len(report.problems) > _SHOWN:
        lines.append(f"  and {len(report.problems) - _SHOWN} more, which --json lists")
    return "\n".join([*lines, "The audit passed." if report.passed else "The audit FAILED."])
