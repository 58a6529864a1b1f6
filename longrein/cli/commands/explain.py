"""`longrein explain`."""

import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longrein.cli.options import AsJson, RunDir
from longrein.cli.output import print_json

if TYPE_CHECKING:
    from longrein.diagnostics.explain import Explanation

_BAR_WIDTH = 24
_TEXT_WIDTH = 100
_LIMITS = {
    "sandboxes": "The sandboxes limit the run.",
    "engine": "The engine limits the run.",
    "tools": "The harness and its tools limit the run.",
    "verifier": "The verifier limits the run.",
    "trainer": "The trainer limits the run.",
    "publishing": "Publishing weights limits the run.",
    "checkpoints": "Checkpoints limit the run.",
    "evaluation": "Evaluations limit the run.",
    "weights": "Getting new weights to the engines limits the run.",
    "agents": "The agents, which run elsewhere, limit the run.",
    "episodes": "The episodes limit the run, which has no record of their stages.",
}


def explain(
    run_dir: RunDir,
    last: Annotated[int, Option(min=1, metavar="N", help="How many of the latest steps to look at.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Say where a run's time goes, which stage limits it, what to change, and what keeps it from learning."""
    import msgspec

    from longrein.diagnostics.explain import explain
    from longrein.runtime.run_folder import RunFolder

    explanation = explain(RunFolder.existing(run_dir), last)
    if as_json:
        print_json(msgspec.to_builtins(explanation))
    else:
        print(_explanation_text(explanation))


def _explanation_text(explanation: "Explanation") -> str:
    lines = []
    if explanation.last_step:
        steps = f"step {explanation.last_step}"
        if explanation.first_step < explanation.last_step:
            steps = f"steps {explanation.first_step} to {explanation.last_step}"
        lines += _bar_chart(f"A step ({steps})", explanation.step_seconds)
    lines += _bar_chart("An episode", explanation.episode_seconds)
    lines.append(_LIMITS[explanation.stage])
    for advice in explanation.advice:
        lines.append(_bullet(advice.text))
        if advice.overrides:
            lines.append(f"    {' '.join(advice.overrides)}")
    if explanation.last_step:
        lines += ["", "Trouble with learning:" if explanation.warnings else "Nothing points to trouble with learning."]
    lines += [_bullet(f"{warning.finding} {warning.fix}") for warning in explanation.warnings]
    return "\n".join(lines)


def _bar_chart(title: str, seconds_by_label: dict[str, float]) -> list[str]:
    total = sum(seconds_by_label.values())
    if not total:
        return []
    lines = [f"{title} takes {total:.1f} s:"]
    for label, seconds in seconds_by_label.items():
        share = seconds / total
        if share >= 0.005:
            lines.append(f"  {label:<24}{seconds:8.2f} s {share:4.0%}  {'#' * round(_BAR_WIDTH * share)}".rstrip())
    return [*lines, ""]


def _bullet(text: str) -> str:
    return textwrap.fill(text, _TEXT_WIDTH, initial_indent="- ", subsequent_indent="  ")
