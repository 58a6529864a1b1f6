"""A model's Jinja chat template, rendered as transformers renders it but at a fraction of the cost."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from longrein.tokenizer_alignment.vocabulary import restore_marks
from longrein.types.errors import LongreinError, RequestError

Chat = dict[str, Any]
"""A message as templates take it."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_plain_json = json.JSONEncoder(ensure_ascii=False).encode
_HARMLESS_METHODS = {
    str: frozenset(name for name in dir(str) if name[0] != "_" and not name.startswith("format")),
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
}


class _Environment(ImmutableSandboxedEnvironment):
    """Skips the sandbox's checks where their answer is known. They take three quarters of a rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_METHODS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute in (values := _namespace_values(obj)):
            return values[attribute]
        return super().getattr(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(__obj, "__self__", None) if type(__obj) is type(len) else None
        if __obj.__name__ in _HARMLESS_METHODS.get(type(owner), ()) if owner is not None else False:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return __obj(*args, **kwargs)
        return super().call(__context, __obj, *args, **kwargs)


class _Namespace(Namespace):
    """Holds no name with a leading underscore, which could stand in for one of Python's own attributes."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        Namespace.__init__(args[0])
        for name, value in dict(*args[1:], **kwargs).items():
            args[0][name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


def _namespace_values(namespace: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = object.__getattribute__(namespace, "_Namespace__attrs")
    return values


class _GenerationBlocks(Extension):
    """`{% generation %}` only labels text for transformers' assistant masks."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    if not (ensure_ascii or sort_keys) and indent is separators is None:
        return _plain_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def clock_at(moment: float) -> Callable[[str], str]:
    """A template's `strftime_now`, stopped, so that midnight does not change an episode's prompt."""
    return lambda pattern: datetime.fromtimestamp(moment).strftime(pattern)


def with_tool_use(default: str, tool_use: str) -> str:
    """A model's two named templates as one, which chooses between them as transformers does."""
    # Jinja drops the newline that ends a template and the one after a tag. The plus keeps the spaces before a tag.
    tool_use, default = (source.removesuffix("\n").removesuffix("\r") for source in (tool_use, default))
    return f"{{% if tools is defined and tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self.special_tokens = special_tokens
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols])
        environment.filters["tojson"] = _tojson
        environment.globals.update(raise_exception=_refuse, namespace=_Namespace)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LongreinError(f"The chat template is not valid Jinja: line {error.lineno}: {error}") from error

    def syntax_tree(self) -> jinja2.nodes.Template:
        return self._template.environment.parse(self.source)

    def render(self, messages: list[Chat], variables: dict[str, Any], *, prompting: bool = True) -> str:
        """`prompting` opens the next reply. `variables` has the tools, the clock and the request's own."""
        context = {"tools": None, "documents": None, **self.special_tokens, **variables}
        try:
            return restore_marks(self._template.render(context, messages=messages, add_generation_prompt=prompting))
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            RecursionError,
        ) as error:
            raise RequestError(f"The model's chat template refused this request: {error}", param="messages") from error
