"""The exported names, and the members of each class that `python_api.toml` says are public."""

import dis
import inspect
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import longrein

CHOICE_FILE = Path(__file__).with_suffix(".toml")
CONSTRUCTOR = "__init__"


def sections() -> dict[str, dict[str, list[str]]]:
    """Return the public members of each exported name, by the title of its section in the reference."""
    return tomllib.loads(CHOICE_FILE.read_text(encoding="utf-8"))


def public_members() -> dict[str, list[str]]:
    """Return the public members of each exported name."""
    return {name: members for section in sections().values() for name, members in section.items()}


def signature_of(function: Any) -> str:
    """Return how a function is called: its parameters' names, order, kinds and defaults, without their types."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def describe_name(name: str, value: Any, members: list[str]) -> Iterator[str]:
    """Yield a line for an exported name and for each of its public members, with all that a program relies on."""
    if inspect.isfunction(value):
        yield _describe_function(name, value)
        return
    if not inspect.isclass(value):
        yield name
        return
    exported_bases = [base.__name__ for base in value.__mro__[1:] if _is_exported(base)]
    yield f"class {name}({', '.join(exported_bases)})" if exported_bases else f"class {name}"
    for member in members:
        if member == CONSTRUCTOR:
            yield f"{name}{signature_of(value)}"
        elif inspect.isroutine(getattr(value, member, None)):
            yield _describe_function(f"{name}.{member}", getattr(value, member))
        elif _has_attribute(value, member):
            yield f"{name}.{member}"
        else:
            raise LookupError(f"{CHOICE_FILE.name} lists {name}.{member}, which does not exist.")


def _has_attribute(owner: type, attribute: str) -> bool:
    """Return whether a class has the attribute, declares it as a field, or sets it on its instances."""
    if hasattr(owner, attribute) or any(attribute in inspect.get_annotations(base) for base in owner.__mro__):
        return True
    methods = (method for _, method in inspect.getmembers(owner, inspect.isfunction))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return any(step.opname == "STORE_ATTR" and step.argval == attribute for step in steps)


def _describe_function(name: str, function: Any) -> str:
    line = f"{name}{signature_of(function)}"
    if inspect.iscoroutinefunction(function):
        line += " async"
    if getattr(function, "__isabstractmethod__", False):
        line += " abstract"
    return line


def _is_exported(base: type) -> bool:
    return base.__name__ in longrein.__all__ and getattr(longrein, base.__name__) is base


def python_page() -> str:
    """Return a mkdocstrings directive for each exported name."""
    parts = []
    for title, names in sections().items():
        parts.append(f"## {title}")
        for name, members in names.items():
            shown = [member for member in members if member != CONSTRUCTOR]
            options = {
                "members": shown or False,
                "inherited_members": bool(shown),  # With no list to choose from, every inherited member is shown.
                "merge_init_into_class": CONSTRUCTOR in members,
            }
            parts.append(f"::: longrein.{name}\n    options: {options}")
    return "\n\n".join(parts)
