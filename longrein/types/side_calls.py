"""Rules that pick out a harness's side calls, such as titles and loop checks, which are not trained."""

import re
from collections.abc import Iterable, Mapping

from longrein.types.errors import suggest
from longrein.types.messages import Conversation

SideRule = dict[str, str]
"""Regular expressions, all of which must be found, each under the name of the text to search."""
_TEXTS = ["system", "last", "model", "header"]


def check_rule(rule: SideRule) -> SideRule:
    """Return a rule as it is, or raise ValueError if it has no pattern, an unknown key or an invalid pattern."""
    if not rule:
        raise ValueError(f"a side-call rule needs a pattern for one of {', '.join(_TEXTS)}")
    for name, pattern in rule.items():
        if name not in _TEXTS:
            raise ValueError(f"a side-call rule has the unknown key {name!r}. {suggest(name, _TEXTS)}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
    return rule


def is_side_call(rules: Iterable[SideRule], conversation: Conversation, model: str, headers: Mapping[str, str]) -> bool:
    """Check whether any rule matches a request, given its conversation, the model that it names and its headers."""
    texts = {
        "system": [message.text for message in conversation.messages if message.role in ("system", "developer")],
        "last": [conversation.messages[-1].text],
        "model": [model],
        "header": [f"{name}: {value}" for name, value in headers.items()],
    }
    return any(_matches(rule, texts) for rule in rules)


def _matches(rule: SideRule, texts: dict[str, list[str]]) -> bool:
    return all(any(re.search(pattern, text) for text in texts[name]) for name, pattern in rule.items())
