"""Every command of the CLI, with its arguments and flags."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import typer.main

from longrein.cli.main import app
from longrein.config.overrides import alternatives
from scripts.manual import markdown


def commands() -> dict[str, Any]:
    """Return each click command by the words that run it, such as "longrein tasks check"."""
    return dict(_under(typer.main.get_command(app), "longrein"))


def _under(group: Any, words: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _under(command, f"{words} {name}")
        elif not command.hidden:
            yield f"{words} {name}", command


def spelling_of(parameter: Any) -> str:
    """Return a parameter as a usage line has it: `--port`, `RUN_DIR` or `[OVERRIDES]...`."""
    if parameter.param_type_name == "option":
        return ", ".join(parameter.opts + parameter.secondary_opts)
    name = parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
    return f"{name}..." if parameter.nargs == -1 else name


def default_of(parameter: Any) -> str:
    """Return a parameter's default, or "required", or nothing if it is unset or off."""
    if parameter.required:
        return "required"
    return "" if parameter.default is None or parameter.default is False else str(parameter.default)


def choices_of(parameter: Any) -> list[str]:
    """Return the values that a parameter takes, if it takes only some."""
    members = alternatives(parameter.type_descriptor.annotation)
    return [str(choice) for member in members if get_origin(member) is Literal for choice in get_args(member)]


def commands_page() -> str:
    """Return the reference of every command."""
    parts = []
    for words, command in commands().items():
        arguments = [spelling_of(parameter) for parameter in command.params if parameter.param_type_name == "argument"]
        has_options = len(arguments) < len(command.params)
        usage = " ".join([words, "[OPTIONS]", *arguments] if has_options else [words, *arguments])
        parts += [f"## `{words}`", f"```text\n{usage}\n```", _help_text(command.help)]
        if command.params:
            parts.append(markdown.table(["argument", "default", "meaning"], map(_row, command.params)))
    return "\n\n".join(parts)


def _row(parameter: Any) -> list[str]:
    default = default_of(parameter)
    if default not in ("", "required"):
        default = f"`{default}`"
    if isinstance(parameter.show_default, str):
        default = parameter.show_default
    meaning = _help_text(parameter.help)
    choices = choices_of(parameter)
    if choices:
        meaning += f" It is one of {', '.join(f'`{choice}`' for choice in choices)}."
    if parameter.multiple:
        meaning += " It may be given several times."
    return [f"`{spelling_of(parameter)}`", default, meaning]


def _help_text(text: str | None) -> str:
    return inspect.cleandoc(text or "").replace("\\[", "[")  # rich needs that escape.
