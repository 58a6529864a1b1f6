"""Walks an SDK's request type, sends a value for everything in it, and says what became of each."""

import enum
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import get_args, get_origin

import typing_extensions
from typing_extensions import is_typeddict

HONOURED = "honoured"
REFUSED = "refused"
NO_EFFECT = "no effect"
NOT_SENT = "not sent by the SDK"
AS_ABOVE = "as above"
_ABSENT = object()
_WRAPPERS = (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired)
_SCHEMAS = [{"type": "object", "properties": {name: {"type": "string"}}} for name in ("alpha", "beta")]
_SAMPLES = {str: ["alpha", "beta"], int: [3, 5], float: [0.5, 0.25], bool: [True, False], bytes: [b"left", b"here"]}


@dataclass(frozen=True)
class _Option:
    """One value that a field can have, or one TypedDict that it can be."""

    value: object
    label: str = ""
    in_list: bool = False

    def wrapped(self, value):
        return [value] if self.in_list else value

    def under(self, path):
        return path + ("[]" if self.in_list else "") + _tag(self.value)


@dataclass
class Walk:
    observe: Callable
    """Sends a request. Gives REFUSED, NOT_SENT, or all that the request led to, as text."""
    base: dict
    """A request that is accepted. What is tried goes in after the first item of a list that this has."""
    samples: dict
    """Values for the fields that must name something, under a pattern for the end of their path."""
    skipped: Sequence[str] = ()
    descends: bool = True
    _walked: set = field(default_factory=set)
    """A type that comes up again is sent in its new place, but its fields are not gone through again."""

    async def verdicts(self, request_type, only=None):
        """For each path in the type, whether it is honoured, is refused or has no effect."""
        hints = _fields(request_type)
        found = {}
        for name in only or sorted(hints.keys() - set(self.skipped), key=lambda name: (name != "tools", name)):
            found |= await self._field(name, hints[name][0], self._placer(name), True)
        return found

    def _placer(self, name):
        def place(value):
            usual = self.base.get(name)
            if isinstance(value, list) and isinstance(usual, list):
                value = [*usual[:1], *value, *usual[1:]]
            return self.base if value is _ABSENT else {**self.base, name: value}

        return place

    async def _field(self, path, hint, place, optional):
        options = self._options(path, hint)
        plain = [option for option in options if not is_typeddict(option.value)]
        without = await self.observe(place(_ABSENT)) if optional else None
        found = {}
        if len(plain) > 1 or (plain and optional):
            found |= await self._values(path, plain, place, without)
        for option in options:
            if is_typeddict(option.value):
                name = option.under(path)
                if any(key == name or key.startswith(name + ".") for key in found):
                    name += f"({option.value.__name__})"
                empty = await self.observe(place([])) if option.in_list else without
                found |= await self._object(name, option, place, empty)
        return found

    async def _values(self, path, options, place, without):
        outcomes = [(option, await self.observe(place(option.wrapped(option.value)))) for option in options]
        turned_down = {outcome for _, outcome in outcomes} & {REFUSED, NOT_SENT}
        accepted = ", ".join(o.label for o, outcome in outcomes if o.label and outcome not in turned_down)
        if len({without, *(outcome for _, outcome in outcomes)} - {None, REFUSED, NOT_SENT}) < 2:
            if turned_down and any(o.value and outcome not in turned_down for o, outcome in outcomes):
                return {path: f"{max(turned_down)}, but for {accepted or 'some values'}"}
            return {path: max(turned_down, default=NO_EFFECT)}
        named = {f"{path}={o.label}": outcome for o, outcome in outcomes if o.label and outcome in turned_down}
        return {path: f"{HONOURED} ({accepted})" if accepted else HONOURED, **named}

    async def _object(self, path, option, place, without):
        for least in self._smallest(path, option.value):
            if (outcome := await self.observe(place(option.wrapped(least)))) not in (REFUSED, NOT_SENT):
                break
        else:
            return {path: outcome}
        says_nothing = not least and outcome == without  # Only its fields can show whether it is honoured.
        if not self.descends or (option.value in self._walked and not says_nothing):
            return {path: AS_ABOVE if without is None else NO_EFFECT if outcome == without else HONOURED}
        self._walked.add(option.value)
        walked = set(self._walked)
        found = {}
        for name, (hint, required) in _fields(option.value).items():

            def place_field(value, name=name):
                fields = {key: item for key, item in {**least, name: value}.items() if item is not _ABSENT}
                return place(option.wrapped(fields))

            optional = not required and name not in least
            found |= await self._field(f"{path}.{name}", hint, place_field, optional)
        if without is not None and outcome != without:
            return {path: HONOURED, **found}
        matters = any(verdict.startswith((HONOURED, AS_ABOVE)) for verdict in found.values())
        if matters or (without is None and not found):
            return found
        self._walked = walked  # The types inside this one may have an effect in another place.
        return {path: NO_EFFECT} | {key: verdict for key, verdict in found.items() if verdict != NO_EFFECT}

    def _smallest(self, path, kind):
        """Values of a TypedDict with only the fields that it needs: one, and then others that differ in one field."""
        given = self._sample(f"{path}!") or {}
        needed = [(name, hint) for name, (hint, required) in _fields(kind).items() if required and name not in given]
        choices = {name: self._smallest_of_each(f"{path}.{name}", hint) for name, hint in needed}
        yield (first := given | {name: next(values) for name, values in choices.items()})
        for name, values in choices.items():
            yield from (first | {name: value} for value in values)

    def _smallest_of_each(self, path, hint):
        for option in self._options(path, hint):
            if is_typeddict(option.value):
                yield option.wrapped(next(self._smallest(option.under(path), option.value)))
            else:
                yield option.wrapped(option.value)

    def _sample(self, path):
        return next((value for pattern, value in self.samples.items() if re.search(f"(?:{pattern})$", path)), None)

    def _options(self, path, hint):
        options = _ordered(hint)
        if (given := self._sample(path)) is None:
            return options
        return [*map(_Option, given), *(option for option in options if is_typeddict(option.value))]


@cache
def _fields(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return {name: (hint, get_origin(hint) is typing_extensions.Required) for name, hint in hints.items()}


def _ordered(hint):
    """`typing` caches equal unions and literals as one, so their own order depends on what was imported first."""

    def order(option):
        is_object = is_typeddict(option.value)
        name = f"{option.value.__name__} {option.value.__module__}" if is_object else repr(option.value)
        return is_object, option.in_list, not isinstance(option.value, str), name

    return [option for _, option in sorted({order(option): option for option in _options(hint)}.items())]


def _options(hint):
    origin = get_origin(hint)
    arguments = get_args(hint)
    if isinstance(hint, typing_extensions.TypeAliasType):
        yield from _options(hint.__value__)
    elif origin in _WRAPPERS:
        yield from _options(arguments[0])
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _options(argument)
    elif origin in (typing.Literal, typing_extensions.Literal):
        yield from (_Option(value, str(value)) for value in arguments)
    elif origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        for option in _options(arguments[0]):
            nested = [option.value] if option.in_list else option.value
            if not (option.in_list and is_typeddict(option.value)):
                yield _Option(nested, option.label, in_list=True)
    elif origin in (dict, Mapping) and arguments[1] is str:
        yield from (_Option({"alpha": word}) for word in _SAMPLES[str])
    elif origin in (dict, Mapping) or hint in (object, typing.Any, dict):
        yield from map(_Option, _SCHEMAS)
    elif is_typeddict(hint):
        yield _Option(hint)
    elif isinstance(hint, enum.EnumMeta):
        yield from (_Option(member.value, member.value) for member in hint)
    elif hint in _SAMPLES:
        yield from map(_Option, _SAMPLES[hint])
    else:  # None, or a class that stands for one of the TypedDicts, such as a reply's block or a Python function.
        assert isinstance(origin or hint, type), f"The walk does not know the type {hint}."


def _tag(kind):
    for name in ("type", "role"):
        options = _ordered(_fields(kind)[name][0]) if name in _fields(kind) else []
        if options and options[0].label and not options[0].label.isupper() and (name == "type" or len(options) == 1):
            return f"<{options[0].label}>"
    return ""
