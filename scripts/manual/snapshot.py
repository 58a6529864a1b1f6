"""The public surface as lines of text. `python -m scripts.manual.snapshot` writes them to `tests/public_api.txt`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import longrein
from longrein.config.overrides import alternatives
from longrein.config.plugins import Plugin
from scripts.manual import commands, config, metrics, python_api, routes

SNAPSHOT_FILE = Path(__file__).parents[2] / "tests/public_api.txt"


def surface() -> list[str]:
    """Return one line for each thing that a user's program, script or config can rely on."""
    lines = [*_python_lines(), *_command_lines(), *_config_lines()]
    for server, server_routes in routes.routes_by_server().items():
        lines += [f"route of {server.lower()}: {route.path} {route.method}" for route in server_routes]
    lines += [f"metric: {key}" for section in metrics.metrics_by_section().values() for key in section]
    lines += [f"variable: {name}" for name in environment_variables()]
    return sorted(lines)


def environment_variables() -> set[str]:
    """Return the name of each variable of Longrein's own that the package spells out."""
    sources = (path.read_text(encoding="utf-8") for path in Path(longrein.__file__).parent.rglob("*.py"))
    return {name for source in sources for name in re.findall(r'"(LONGREIN_[A-Z_]+)"', source)}


def _python_lines() -> Iterator[str]:
    for name, members in python_api.public_members().items():
        for line in python_api.describe_name(name, getattr(longrein, name), members):
            yield f"python: {line}"


def _command_lines() -> Iterator[str]:
    for words, command in commands.commands().items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield " ".join(["command:", words, *map(commands.spelling_of, arguments)])
        for parameter in command.params:
            if parameter not in arguments or commands.default_of(parameter) not in ("", "required"):
                name = f"command: {words} {commands.spelling_of(parameter)}"
                yield _setting_line(name, commands.default_of(parameter), commands.choices_of(parameter))


def _config_lines() -> Iterator[str]:
    for table in config.config_tables():
        yield f"config: {table.name}"
        if issubclass(table.config_class, Plugin) and table.config_class.is_extension_point():
            yield f"entry point group: {table.config_class.entry_points}"
        for name, info in table.fields.items():
            literals = [member for member in alternatives(info.annotation) if get_origin(member) is Literal]
            choices = [str(choice) for literal in literals for choice in get_args(literal)]
            yield _setting_line(f"config: {table.name}: {name}", config.default_of(table, name), choices)
    for name in config.preset_names():
        yield f"preset: {name}"


def _setting_line(name: str, default: str, choices: list[str]) -> str:
    line = f"{name} = {default}" if default else name
    return f"{line} (one of {', '.join(choices)})" if choices else line


if __name__ == "__main__":
    SNAPSHOT_FILE.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
