"""Empty values for the optional parts of a tool, for the templates that cannot do without them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from longrein.types.messages import FunctionTool

_OPTIONAL = ("description", "parameters")
_SPARSE_FUNCTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"parameters": {}},
    {"parameters": {"type": "object", "properties": {"probe_key": {"type": "string"}}}},
)
_SPARSE_TOOLS = [{"type": "function", "function": {"name": "probe_tool", **parts}} for parts in _SPARSE_FUNCTIONS]


@dataclass(frozen=True, kw_only=True)
class ToolDefaults:
    """The parts of a tool that a template needs. Without one it would fail, print "None", or leave the tool out."""

    description: bool = True
    parameters: bool = True
    required: bool = True
    parameter_descriptions: bool = True

    @classmethod
    def probe(cls, render: Callable[[list[FunctionTool]], str]) -> Self:
        """Find the parts that a template needs. `render` gives a prompt with some tools, or "" if it refuses them."""

        def flaws(defaults: Self) -> tuple[bool, int, int]:
            prompt = render(list(map(defaults.fill, _SPARSE_TOOLS)))
            return not prompt, prompt.count("probe_tool"), prompt.count("None") + prompt.count("null")

        needed = cls()
        unavoidable = flaws(needed)
        for part in fields(cls):
            fewer = replace(needed, **{part.name: False})
            if flaws(fewer) == unavoidable:
                needed = fewer
        return needed

    def may_change(self, tools: str) -> bool:
        """Check tools as compact JSON for anything to fill, which spares most requests the work of `fill`."""
        return any(vars(self).values()) or '"description":null' in tools or '"parameters":null' in tools

    def fill(self, tool: FunctionTool) -> FunctionTool:
        """Add the parts that the template needs. A part that is null counts as left out."""
        function = {key: value for key, value in tool["function"].items() if value is not None or key not in _OPTIONAL}
        if self.description:
            function.setdefault("description", "")
        if self.parameters:
            function.setdefault("parameters", {})
        if isinstance(function.get("parameters"), dict):
            function["parameters"] = self._fill_schema(function["parameters"])
        return {**tool, "function": function}

    def _fill_schema(self, given: dict[str, Any]) -> dict[str, Any]:
        schema = dict(given)
        if self.parameters:
            schema.setdefault("type", "object")
            schema.setdefault("properties", {})
        if self.required:
            schema.setdefault("required", [])
        properties = schema.get("properties")
        if self.parameter_descriptions and isinstance(properties, dict):
            schema["properties"] = {name: _with_description(parameter) for name, parameter in properties.items()}
        return schema


def _with_description(parameter: Any) -> Any:
    if not isinstance(parameter, dict):
        return parameter
    return {**parameter, "description": parameter.get("description") or ""}
