"""`longrein tasks show` and `longrein tasks check`."""

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longrein.cli.options import AsJson, ConfigFile, Overrides
from longrein.cli.output import print_json
from longrein.cli.signals import run_interruptibly
from longrein.redaction.masking import masked
from longrein.telemetry.console import say
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    from longrein.diagnostics.check_tasks import TaskVerdict
    from longrein.orchestrator.config import RunConfig

app = typer.Typer(no_args_is_help=True, help="Show and check a config's tasks.")
ExcludeFile = Annotated[
    Path | None,
    typer.Option("--write-exclude", metavar="FILE", help='Write the unsound tasks\' ids, for exclude = "@FILE".'),
]
_SHOWN_LINES = 12
_SHOWN_ITEMS = 8
_SHOWN_CHARACTERS = 200
_SHOWN_FAILURES = 3


@app.command()
def show(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Print how each task was understood. It needs no sandbox and no model."""
    from longrein.diagnostics.check_tasks import all_tasks
    from longrein.diagnostics.show_tasks import describe_task

    loaded = _load(config, overrides)
    tasks = [task for task, _ in all_tasks(loaded)]
    if as_json:
        print_json({"tasks": [describe_task(loaded, task) for task in tasks]})
        return
    for task in tasks:
        described = describe_task(loaded, task)
        print("\n".join([described.pop("id"), *_outline(described, "  "), ""]))
    print(f"Tasks: {len(tasks):,}. Long values are cut short here, and whole with --json.")


@app.command()
def check(
    config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False, exclude_file: ExcludeFile = None
) -> None:
    """Run each task's solution, an agent that does nothing, and agents that cheat. Exits with 1 if one is unsound."""
    from longrein.diagnostics.check_tasks import check_tasks

    def progress(verdict: "TaskVerdict") -> None:
        say(f"{verdict.task}: {verdict.status}")

    if exclude_file is not None and (exclude_file.is_dir() or not exclude_file.parent.is_dir()):
        raise LongreinError(f"--write-exclude needs a file in a folder that exists, and {exclude_file} is not one.")
    verdicts = run_interruptibly(check_tasks(_load(config, overrides), progress))
    unsound = [verdict.task for verdict in verdicts if verdict.status == "unsound"]
    if as_json:
        print_json({"passed": not unsound, "tasks": list(map(dataclasses.asdict, verdicts))})
    else:
        print(_verdicts_text(verdicts))
    if exclude_file is not None:
        _add_ids(exclude_file, unsound)
    raise typer.Exit(1 if unsound else 0)


def _load(config: Path, overrides: Sequence[str] | None) -> "RunConfig":
    """Load a config that may leave out the run folder and the model, which these commands do not use."""
    from longrein.config.loading import load_config, read_table
    from longrein.orchestrator.config import RunConfig

    table = read_table(config)
    stand_ins = [f"{key}=unused" for key in ("run_dir", "model") if key not in table]
    return load_config(config, [*stand_ins, *(overrides or ())], RunConfig)


def _add_ids(path: Path, ids: Sequence[str]) -> None:
    """Add ids to a file. Those that it has stay, since tasks that it already excludes were not checked again."""
    from longrein.runtime.files import atomically, read_text

    earlier = read_text(path, "file of ids").splitlines() if path.exists() else []
    lines = list(dict.fromkeys(filter(None, [*earlier, *ids])))
    with atomically(path) as draft:
        draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    say(f'{path} has {len(lines):,} ids. Leave those tasks out with exclude = "@{path.resolve()}".')


def _verdicts_text(verdicts: Sequence["TaskVerdict"]) -> str:
    lines = []
    for verdict in verdicts:
        if verdict.problem:
            lines.append(f"{verdict.task}: {verdict.problem}")
            lines += [f"    {_shortened(line)}" for line in verdict.log.strip().splitlines()[-5:]]
    for reason, count in Counter(verdict.unchecked for verdict in verdicts if verdict.unchecked).items():
        lines.append(f"{count:,} not checked: {reason}.")
    unchecked = [verdict for verdict in verdicts if verdict.unchecked and verdict.log.strip()]
    for verdict in unchecked[:_SHOWN_FAILURES]:
        lines.append(f"    Doing nothing on {verdict.task} fails with: {verdict.log.strip().splitlines()[-1]}")
    counts = Counter(verdict.status for verdict in verdicts)
    summary = f"{counts['sound']:,} sound, {counts['unsound']:,} unsound, {counts['not checked']:,} not checked."
    return "\n".join([*lines, summary])


def _outline(table: dict[str, Any], indent: str) -> Iterator[str]:
    """Format a JSON object as indented lines, without what is empty."""
    for key, value in table.items():
        if value is None or value is False or value in ("", [], {}, ()):
            continue
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _outline(value, f"{indent}  ")
        elif isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value):
            yield from _outline({key: {str(place): item for place, item in enumerate(value, 1)}}, indent)
        else:
            lines = _lines_of(value)
            if len(lines) == 1:
                yield f"{indent}{key}: {lines[0]}"
            else:
                yield f"{indent}{key}:"
                yield textwrap.indent("\n".join(lines), f"{indent}  | ", lambda _: True)


def _lines_of(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        more = f", and {len(value) - _SHOWN_ITEMS:,} more" if len(value) > _SHOWN_ITEMS else ""
        value = ", ".join(map(str, value[:_SHOWN_ITEMS])) + more
    text = f"{value:g}" if isinstance(value, float) else str(value)
    lines = [_shortened(line) for line in text.strip("\n").splitlines()] or [""]
    if len(lines) > _SHOWN_LINES:
        lines[_SHOWN_LINES:] = [f"... and {len(lines) - _SHOWN_LINES:,} more lines"]
    return lines


def _shortened(line: str) -> str:
    line = masked(line)  # The start of a key would no longer be recognized.
    return f"{line[:_SHOWN_CHARACTERS]}..." if len(line) > _SHOWN_CHARACTERS else line
