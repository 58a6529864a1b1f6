"""The public surface is what `tests/public_api.txt` records, and the manual's reference says what all of it means."""

import re
from dataclasses import make_dataclass
from xml.etree import ElementTree

import markdown
import pytest
from mkdocs.config import load_config

import longrein
from scripts.manual import commands, config, hooks, python_api, routes, snapshot
from tests.support.commands import REPOSITORY


def test_the_public_surface_is_what_the_snapshot_records():
    recorded = set(snapshot.SNAPSHOT_FILE.read_text().splitlines())
    current = set(snapshot.surface())
    record = "run `python -m scripts.manual.snapshot`"
    assert sorted(recorded - current) == [], f"This breaks programs. Undo it, or give the upgrade step and {record}."
    assert sorted(current - recorded) == [], f"These are new. If they are meant to be public, {record}."


def test_each_exported_name_has_its_public_members_listed():
    assert set(python_api.public_members()) == set(longrein.__all__)


def describe(value, members=()):
    return list(python_api.describe_name("name", value, members))


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param(lambda model, port=1, host="a": None, id="a changed default"),
        pytest.param(lambda model, host="a", port=0: None, id="reordered"),
        pytest.param(lambda model, port, host="a": None, id="newly required"),
        pytest.param(lambda model, *, port=0, host="a": None, id="only by keyword"),
        pytest.param(lambda path, port=0, host="a": None, id="renamed"),
    ],
)
def test_the_snapshot_sees_a_change_that_breaks_a_call(changed):
    assert describe(lambda model, port=0, host="a": None) == ["name(model, port=0, host='a')"]
    assert describe(changed) != ["name(model, port=0, host='a')"]


def test_the_snapshot_sees_a_records_fields_reordered_or_gone():
    record = make_dataclass("Record", ["id", "prompt"])
    assert describe(record, ["__init__", "id"]) == ["class name", "name(id, prompt)", "name.id"]
    assert "name(prompt, id)" in describe(make_dataclass("Record", ["prompt", "id"]), ["__init__"])
    with pytest.raises(LookupError, match="reward"):
        describe(record, ["reward"])


def test_each_key_flag_and_route_has_a_meaning():
    meanings = {}
    for table in config.config_tables():
        meanings[table.name] = table.description
        meanings |= {f"{table.name}: {key}": config.meaning_of(table.config_class, key) for key in table.fields}
    for words, command in commands.commands().items():
        meanings[words] = command.help
        meanings |= {f"{words} {parameter.name}": parameter.help for parameter in command.params}
    for server, server_routes in routes.routes_by_server().items():
        meanings |= {f"{server}: {route.method} {route.path}": route.meaning for route in server_routes}
    assert [name for name, meaning in meanings.items() if not meaning] == [], "Give each of these a docstring."


def test_the_reference_has_each_environment_variable():
    page = (REPOSITORY / "docs/reference/variables.md").read_text()
    assert set(re.findall(r"(?m)^\| `(\w+)`", page)) == snapshot.environment_variables()


def render(text):
    site = load_config(str(REPOSITORY / "mkdocs.yml"))
    content = markdown.markdown(text, extensions=site.markdown_extensions, extension_configs=site.mdx_configs)
    return ElementTree.fromstring(f"<page>{hooks.on_page_content(content)}</page>")


def test_the_build_draws_formulas_and_diagrams():
    diagram = 'digraph { gateway -> "a & b" [label=ids]; engine [label=SGLang] }'
    page = render("If $a < b$:\n\n$$\n\\frac{a}{b}\n$$\n\n```dot\n" + diagram + "\n```\n")
    inline, block = page.findall(".//{*}math")
    assert "".join(inline.itertext()) == "a<b"
    assert [part.text for part in block.findall(".//{*}mfrac//{*}mi")] == ["a", "b"]
    assert {text.text for text in page.findall(".//{*}svg//{*}text")} == {"gateway", "a & b", "ids", "SGLang"}


def test_each_link_in_the_readme_and_the_changelog_leads_somewhere():
    """The site's build checks the links of its own pages, and these two are not among them."""
    text = (REPOSITORY / "README.md").read_text() + (REPOSITORY / "CHANGELOG.md").read_text()
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)#?([^)\s]*)\)", text)
    assert links
    for path, anchor in links:
        assert (REPOSITORY / path).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (REPOSITORY / path).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
