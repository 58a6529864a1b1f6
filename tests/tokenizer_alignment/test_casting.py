"""Arguments that a template writes with no types get theirs from the tool's whole JSON Schema."""

import openai
import pydantic
import pytest

from tests.support.gateway import gateway_rig, user
from tests.support.materials import Family
from tests.support.writer import Writer
from tests.tokenizer_alignment.replies import exact, load, read


class Lines(pydantic.BaseModel):
    start: int


class View(pydantic.BaseModel):
    lines: Lines
    more: Lines | None
    version: str | None
    sizes: list[int]


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_8", "glm4moe"])
async def test_a_nested_pydantic_model_comes_back_through_the_official_client(name, tmp_path):
    family = Family.named(name)
    view = View(lines=Lines(start=1), more=None, version="1.10", sizes=[2])
    tool = openai.pydantic_function_tool(View)
    assert tool["function"]["parameters"]["properties"]["lines"] == {"$ref": "#/$defs/Lines"}
    async with gateway_rig(family.write(tmp_path / "model"), tmp_path / "run") as rig:
        writer = Writer(family, tmp_path / "model", rig.policy.model.traits)
        rig.replies.append(rig.encode("".join(writer.write("Hm.", "", [("View", view.model_dump())]))))
        client = rig.client(await rig.open())
        completion = await client.chat.completions.parse(model="x", messages=[user("go")], tools=[tool])
    [call] = completion.choices[0].message.tool_calls
    assert call.function.parsed_arguments == view


@pytest.fixture(scope="module")
def cast(tmp_path_factory):
    """Gives the value that a harness gets, when Qwen3-Coder writes some text for an argument with some schema."""
    model, _, prompt = load("qwen3_coder", tmp_path_factory.mktemp("coder"))

    def read_value(schema, written, definitions=None):
        parameters = {"type": "object", "properties": {"x": schema}, "$defs": definitions or {}}
        tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
        reply = f"<tool_call>\n<function=run>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
        ids = model.vocabulary.encode(reply).tolist()
        [(_, arguments)] = read(model, prompt, ids, len(ids), tools=tools)[2]
        return arguments["x"]

    return read_value


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/a~1b"}, "42", "42"),
        ({"$ref": "#text"}, "42", "42"),
        ({"$ref": "text.json"}, "42", "42"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [{"type": "integer", "maximum": 9}, {"type": "string"}]}, "42", "42"),
        ({"anyOf": [{"type": "string", "pattern": "^v"}, {"type": "integer"}]}, " 42", 42),
        ({"oneOf": [{"type": "object", "required": ["b"]}, {"type": "string"}]}, '{"a": 1}', '{"a": 1}'),
        ({"if": {"type": "integer"}, "then": {"minimum": 50}}, "42", "42"),
        ({"not": {"type": "number"}}, "42", "42"),
        ({"enum": ["1", True]}, "1", "1"),
        ({"type": ["string", "null"]}, "007", "007"),
        ({"type": "INTEGER", "nullable": True}, "null", None),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "array"}, "['a', None]", ["a", None]),
    ],
)
def test_the_schema_chooses_what_a_value_means(cast, schema, written, value):
    definitions = {"a/b": {"type": "string", "$anchor": "text", "$id": "text.json"}}
    assert exact(cast(schema, written, definitions)) == exact(value)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [({"type": "integer"}, "many", "many"), ({"type": "integer"}, "1.5", 1.5), ({"type": "object"}, "{a", "{a")],
)
def test_a_value_that_breaks_the_schema_is_left_for_the_harness_to_refuse(cast, schema, written, value):
    assert exact(cast(schema, written)) == exact(value)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/x"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/$defs/doubled0"},
        {"$ref": 7, "anyOf": "no list", "enum": 3, "minimum": "low", "pattern": "("},
        True,
        "integer",
    ],
)
def test_a_schema_that_is_invalid_or_has_no_end_loses_no_call(cast, schema):
    doubled = {f"doubled{i}": {"anyOf": [{"$ref": f"#/$defs/doubled{i + 1}"} for _ in range(2)]} for i in range(40)}
    assert cast(schema, "42", doubled) == 42


def test_a_long_argument_does_not_cost_a_later_one_its_type(tmp_path):
    model, writer, prompt = load("glm4moe", tmp_path)
    arguments = {"rows": [f"v{i}" for i in range(12_000)], "version": "2"}
    row = {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^v"}]}
    parameters = {"properties": {"rows": {"type": "array", "items": row}, "version": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
    ids = model.vocabulary.encode(writer.write("", "", [("run", arguments)])[0]).tolist()
    assert read(model, prompt, ids, len(ids), tools=tools)[2] == [("run", arguments)]
