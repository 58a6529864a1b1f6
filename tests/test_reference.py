"""docs/reference.md lists the public surface, and pins it: `--write-docs` adds to it, and takes nothing away."""

import inspect
import json
import re
import typing
from importlib.metadata import entry_points

import typer.main
from prometheus_client import CollectorRegistry
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import longrein
from longrein.cli.main import app
from longrein.config.base import Config
from longrein.config.plugins import Plugin
from longrein.gateway.app import create_app
from longrein.orchestrator.commands.replay import ReplayConfig
from longrein.orchestrator.commands.supervised import SupervisedConfig
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.monitoring.control_routes import control_app
from longrein.tinker.serve import TinkerConfig
from tests.support.commands import REPOSITORY, assert_page_has

PAGE = REPOSITORY / "docs/reference.md"


def parameters(function):
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    own = (p for p in inspect.signature(function).parameters.values() if p.name != "self" and p.name[0] != "_")
    return [marks.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in own]


def python():
    for name in sorted(longrein.__all__):
        value = getattr(longrein, name)
        is_class = inspect.isclass(value)
        if is_class and issubclass(value, BaseModel):
            yield name, [f"{field}=" for field in value.model_fields]
        else:
            plain = inspect.isfunction(value) or (is_class and not issubclass(value, Exception))
            yield name, parameters(value) if plain else []
        for owner in (each for each in value.__mro__ if each.__module__.startswith("longrein")) if is_class else ():
            for member, found in vars(owner).items() if owner not in (Plugin, Config) else ():
                if member == "__call__" or not member.startswith(("_", "model_")):
                    if inspect.isfunction(found):
                        yield f"{name}.{member}()", parameters(found)
                    elif isinstance(found, property):
                        yield f"{name}.{member}", []


def commands(command, words):
    for name, each in getattr(command, "commands", {}).items():
        if not hasattr(each, "commands"):
            yield (
                f"{words} {name}",
                [
                    word
                    for p in each.params
                    for word in (p.opts + p.secondary_opts if p.param_type_name == "option" else [p.name.upper()])
                ],
            )
        yield from commands(each, f"{words} {name}")


def tables_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, Config):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from tables_in(argument)


def keys(table, name, seen, inherited=()):
    """A table that turns up in several places is listed at the first."""
    if table in seen:
        return
    seen.add(table)
    table.model_rebuild()
    own, inner = [], []
    for key, field in table.model_fields.items():
        if key not in inherited:
            inner += (tables := [(each, key) for each in tables_in(field.annotation)])
            bare = tables or field.is_required() or field.default is None or key == "kind"
            own.append(key if bare else f"{key}={json.dumps(to_jsonable_python(field.default), separators=',:')}")
    yield name, own
    if "entry_points" in vars(table):
        for point in sorted(entry_points(group=table.entry_points)):
            kind = table.class_for(point.name, point.load())
            yield from (
                keys(kind, f"{name} {point.name}", seen, table.model_fields)
                if kind not in seen
                else [(f"{name} {point.name}", [])]
            )
    for each, key in inner:
        yield from keys(each, f"{name.partition(' ')[0]}.{key}".removeprefix("train."), seen)


def routes(application):
    def walk(router):
        for route in router.routes:
            inside = getattr(route, "original_router", None)
            yield from walk(inside) if inside else [(route.path, sorted(route.methods - {"HEAD"}))]

    return (route for route in walk(application) if not route[0].startswith("/e/"))


async def test_the_reference_is_current_and_nothing_has_left_it(rig, request):
    source, seen = "".join(path.read_text() for path in (REPOSITORY / "longrein").rglob("*.py")), set()
    shapes = {"train": RunConfig, "sft": SupervisedConfig, "replay": ReplayConfig, "tinker": TinkerConfig}
    sections = {
        "Python: `import longrein`": python(),
        "Commands": commands(typer.main.get_command(app), "longrein"),
        "Config": (row for name, shape in shapes.items() for row in keys(shape, name, seen)),
        "Presets": [("trainer.preset", sorted(entry_points(group="longrein.presets").names))],
        "The gateway's routes": routes(create_app(rig.gateway, admin_key="key")),
        "A live run's routes": routes(control_app(rig.run, RunHandle(), CollectorRegistry())),
        "Environment variables": [(name, []) for name in sorted(set(re.findall(r'"(LONGREIN_[A-Z_]+)"', source)))],
    }
    lines = []
    for title, rows in sections.items():
        lines += ["", f"### {title}", "", "| | |", "|---|---|"]
        lines += [f"| `{head}` | {' '.join(f'`{part}`' for part in parts)} |" for head, parts in dict(rows).items()]

    def items(text):
        rows = [re.findall("`(.*?)`", line) for line in text if line.startswith("| `")]
        return {(head, part.partition("=")[0]) for head, *parts in rows for part in ["", *parts]}

    assert items(PAGE.read_text().splitlines()) - items(lines) == set(), "Programs that use these would break."
    assert_page_has(PAGE, "<!-- Generated: pytest tests/test_reference.py --write-docs -->", lines, request)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages, broken = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")], []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert [page.name for page in pages[1:] if f"docs/{page.name}" not in pages[0].read_text()] == []
