"""Finding the parts of a setting's text that could be keys.

The setting's `KeyContext` decides how far to look. A name such as `api_key` can mark more, and never clears anything.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from longrein.redaction.random_text import could_be_random, is_random

HIDDEN = "<not stored>"


class KeyContext(Enum):
    """The kind of text that is searched, which decides how much of it may be a key. Each counts more than the last."""

    PLAIN = auto()
    """A path, an id or an address that Longrein itself reads. Only a URL's credentials count."""
    NAMED = auto()
    """Text in which random words are common, such as source code. What follows a key's name counts too."""
    FREE = auto()
    """Text for another program, such as a command or a written file. Any random word counts too."""
    VARIABLE = auto()
    """The value of an environment variable or a header. All of it counts, unless it is plainly something else."""
    SECRET = auto()
    """A value that is declared to be a key."""


class Reach(Enum):
    """The places in which a key is replaced. The likelier that it is an ordinary word too, the fewer they are."""

    EVERYWHERE = auto()
    BY_ITS_NAME = auto()
    """It is replaced in the stored config, and elsewhere after its name, as in `PGPASSWORD=postgres`."""
    CONFIG = auto()
    """It is replaced only in the stored config, as for `NODE_ENV=production`."""


@dataclass(frozen=True, kw_only=True)
class KeySpan:
    """A stretch of a text that could be a key."""

    start: int
    end: int
    reach: Reach
    certain: bool = False
    """Whether its surroundings say that it is a key, and not only its looks or its context."""
    before: str = ""
    """The text before it that names it, such as `PGPASSWORD=`."""
    after: str = ""
    """The text after it that marks its end, such as the `@` in a URL."""


_USUAL_KEY_LENGTH = 20
_SHORTEST_DISTINCT = 8
_SHORTEST_DOUBTFUL = 6
# The names that only a key has.
_SURE_NAME = (
    r"(?:(?:[A-Z0-9_]*_)?(?:PAT|PASS|PW|CREDENTIALS?)|[A-Z0-9_]*_PWD"
    r"|(?i:[\w-]*(?:api[_-]?(?:key|token)|secret|passw(?:or)?d|passphrase|authorization"
    r"|(?:access|auth|bearer|hf|license|private|refresh|secret|session|subscription)[_-]?(?:key|token))))"
)
_KEY_NAME = rf"(?:{_SURE_NAME}|[A-Z0-9_]*(?:KEY|TOKEN)|(?:[A-Z0-9_]*_)?AUTH|token|(?i:[\w-]*cookie))"
"""All the names that a key may have, with those that name other things too, such as `SORT_KEY` and `EOS_TOKEN`."""
_KEY_FLAG = rf"--(?:key|{_KEY_NAME})"
_SCHEME = r"(?i:bearer|basic|token) +"
_AFTER_KEY_NAME = re.compile(
    rf"""(?<![\w-])(?=[\w-]{{2,64}}(?![\w-]))"""
    rf"""(?P<before>(?:{_KEY_FLAG}[= ]|{_KEY_NAME}\\?["']? ?[=:] ?|Bearer )(?P<quote>\\?["'])?(?:{_SCHEME})?)"""
    r"""(?P<value>(?(quote)[^"'\\\n]+|[^\s"'`\\&,;]+))"""
)
_REFERENCE = re.compile(r"\{\w+\}|\$[{(]|^\$([A-Z_][A-Z0-9_]*\b|[a-z_]+$)|<not\b|^(os|process)\.env")
"""What is filled in later, by us, a shell or the program."""
_STAND_IN = re.compile(
    rf"^.{{,3}}$|{_REFERENCE.pattern}"
    r"|(?i:^(true|false|null|bearer ?)$"
    r"|^(sk-)?(not.?needed|no.key|your.api.key|dummy|empty|none|unused|placeholder)\b\D{,16}$)"
)
_CODE = re.compile(r"[A-Za-z_.]+[(\[{].*|([a-z_]+(\.\w+)+|\w*(key|token|secret|password))[)}]*|\w+\)+:?|[\[{(].*")
"""What a program assigns to `api_key` without quotes is an expression."""
_URL = re.compile(
    r"""(?<=\w)://(?:(?P<user>[^\s/:@"']*)(?::(?P<password>[^\s/"']*))?@)?[^\s/?#"']*"""
    r"""(?P<path>[^\s?"']*)(?P<query>\?[^\s"']*)?"""
)
_QUERY_VALUE = re.compile(r"[?&](?P<name>[\w.-]+)=(?P<value>[^&#]+)")
_WORD = re.compile(r"[A-Za-z0-9_+/.~-]+(?:={1,2}(?![\w=/\"'{$]))?")
_RUN = re.compile(r"[A-Za-z0-9]+")
_MORE_WORDS = re.compile(r"[,;]? \w")
_DIGEST = re.compile(r"sha\d+[:=-]$")
_NUMBERS = re.compile(r"[-+]?[\d.]{1,12}(e[-+]?\d+)?([,: ]+[\d.]{1,12})*")
_MODEL = re.compile(
    r"(?i)([\w-]+[./:]){,4}(claude|codestral|command|deepseek|devstral|gemini|gemma|glm|gpt|granite|grok|kimi|llama"
    r"|meta-llama|minimax|mi[sx]tral|nemotron|o\d|olmo|phi|qwen|smollm|text-embedding)([\d.-][\w.:@-]*)?"
)


def keys_in(text: str, context: KeyContext, name: str = "") -> list[KeySpan]:
    """Return the parts of a text that could be keys, in order and not overlapping.

    `name` is the name of its setting, or the flag before it.
    """
    keys: list[KeySpan] = []
    for key in sorted(_candidates(text, context, name), key=lambda key: (key.start, -key.end, key.reach.value)):
        if not keys or key.start >= keys[-1].end:
            keys.append(key)
    return keys


def cut_out(text: str, keys: list[KeySpan]) -> str:
    """Return the text with `<not stored>` in place of each of these keys."""
    for key in reversed(keys):
        text = text[: key.start] + HIDDEN + text[key.end :]
    return text


def cleaned(text: str, context: KeyContext) -> str:
    """Return the text with `<not stored>` in place of all that could be a key."""
    return cut_out(text, keys_in(text, context))


def _candidates(text: str, context: KeyContext, name: str) -> Iterator[KeySpan]:
    """Yield every stretch that some rule takes for a key. They may overlap."""
    if context is KeyContext.SECRET:
        if text:
            reach = Reach.EVERYWHERE if len(text) >= _SHORTEST_DOUBTFUL else Reach.BY_ITS_NAME
            yield KeySpan(start=0, end=len(text), reach=reach, certain=True, before=f"{name}=")
        return

    urls = list(_URL.finditer(text)) if "://" in text else []
    for url in urls:
        yield from _in_url(url, context)
    if context is KeyContext.PLAIN:
        return

    has_key_name = re.fullmatch(f"{_KEY_FLAG}|{_KEY_NAME}", name) is not None
    if has_key_name and not (urls or _is_path(text) or _STAND_IN.search(text)):
        scheme = re.match(_SCHEME, text)
        key = _named_key(text, scheme.end() if scheme else 0, len(text), before=f"{name}=")
        yield replace(key, before=scheme[0]) if scheme else key
        return

    inner_keys = list(_after_key_names(text))
    if context is not KeyContext.NAMED:
        inner_keys += _random_words(text, urls)
    if context is KeyContext.VARIABLE and not urls and not _is_ordinary(text):
        yield from _whole_variable(text, name, inner_keys)
    yield from inner_keys


def _whole_variable(value: str, name: str, inner_keys: list[KeySpan]) -> Iterator[KeySpan]:
    """Yield a variable's whole value as a key, unless its key is clearly one of the parts in `inner_keys`."""
    is_generated = could_be_random(value) if len(value) >= _USUAL_KEY_LENGTH else is_random(value)
    if " " not in value and (is_generated or _is_strong_password(value)):
        yield KeySpan(start=0, end=len(value), reach=Reach.EVERYWHERE)
    elif not any(key.certain or key.reach is Reach.EVERYWHERE for key in inner_keys):
        reach = Reach.BY_ITS_NAME if _is_password(value) else Reach.CONFIG
        yield KeySpan(start=0, end=len(value), reach=reach, before=f"{name}=")


def _named_key(text: str, start: int, end: int, before: str) -> KeySpan:
    """Judge the value that follows a key's name. A password may be words or a number, but a token or a key is not."""
    if _is_wordlike(text[start:end]) and not re.search(rf"{_SURE_NAME}\b", before):
        return KeySpan(start=start, end=end, reach=Reach.CONFIG)
    return _certain_key(text, start, end, before)


def _certain_key(text: str, start: int, end: int, before: str, after: str = "") -> KeySpan:
    """Mark a value that is surely a key. One such as `postgres` is a word elsewhere too, so it reaches less far."""
    value = text[start:end]
    is_common = len(value) < _SHORTEST_DISTINCT or (len(value) <= 12 and _is_wordlike(value))
    reach = Reach.BY_ITS_NAME if is_common else Reach.EVERYWHERE
    return KeySpan(start=start, end=end, reach=reach, certain=True, before=before, after=after)


def _in_url(url: re.Match[str], context: KeyContext) -> Iterator[KeySpan]:
    text = url.string
    user = url["user"] or ""
    password = url["password"]
    if password and not _REFERENCE.search(password):
        yield _certain_key(text, *url.span("password"), before=f"{user}:", after="@")
    if is_random(user) or (len(user) >= 16 and not password and not _STAND_IN.search(user)):
        yield _certain_key(text, *url.span("user"), before="://")
    if url["query"]:
        for item in _QUERY_VALUE.finditer(text, *url.span("query")):
            has_key_name = re.fullmatch(f"key|sig|{_KEY_NAME}", item["name"]) and not _STAND_IN.search(item["value"])
            if has_key_name or is_random(item["value"]):
                yield _named_key(text, *item.span("value"), before=f"{item['name']}=")
    if context in (KeyContext.FREE, KeyContext.VARIABLE):
        # A webhook has its key in its path. A repository has a commit there, which is no key.
        for run in _RUN.finditer(text, *url.span("path")):
            if len(run[0]) >= 20 and is_random(run[0]) and not re.fullmatch(r"[\da-f]{40}|[\da-f]{64}", run[0]):
                yield KeySpan(start=run.start(), end=run.end(), reach=Reach.EVERYWHERE)


def _after_key_names(text: str) -> Iterator[KeySpan]:
    for match in _AFTER_KEY_NAME.finditer(text):
        value = match["value"]
        is_bare = not match["quote"]
        is_code = is_bare and _CODE.fullmatch(value)
        is_prose = match["before"].endswith((": ", "Bearer ")) and _MORE_WORDS.match(text, match.end())
        if is_code or (is_prose and _is_wordlike(value)):
            continue
        if not ("://" in value or _is_path(value) or _STAND_IN.search(value)):
            yield _named_key(text, *match.span("value"), before=match["before"])


def _random_words(text: str, urls: list[re.Match[str]]) -> Iterator[KeySpan]:
    for word in _WORD.finditer(text):
        start = word.start()
        value = word[0].rstrip(".")
        if not could_be_random(value) or _is_path(value) or _MODEL.fullmatch(value):
            continue
        if _DIGEST.search(text, max(start - 8, 0), start):
            continue
        if not any(url.start() <= start < url.end() for url in urls):
            reach = Reach.EVERYWHERE if is_random(value) else Reach.CONFIG
            yield KeySpan(start=start, end=start + len(value), reach=reach)


def _is_wordlike(value: str) -> bool:
    """Return whether a value is words or a number, and no mix of the two."""
    return not (re.search(r"\d", value) and re.search(r"[A-Za-z]", value)) and not could_be_random(value)


def _is_path(text: str) -> bool:
    """Return whether a text is a file's path. A key in base64 can begin with a slash too."""
    if re.fullmatch(r"/[A-Za-z0-9+/]{15,}=*", text):
        return re.match(r"/[A-Z]?[a-z]{2,}\d*/", text) is not None or text.islower()
    return re.fullmatch(r"(~|\.{1,2}|\$\w+|\$?\{\w+\})?/\S*", text) is not None


def _is_ordinary(value: str) -> bool:
    """Return whether a variable's value is plainly no key: a switch, number, path, model's name or stand-in."""
    if len(value) < _SHORTEST_DOUBTFUL or _NUMBERS.fullmatch(value) or _STAND_IN.search(value) or _is_path(value):
        return True
    return bool(_MODEL.fullmatch(value) or re.fullmatch(r"[\w.-]+(/[\w.:-]+)+", value)) and not is_random(value)


def _is_strong_password(value: str) -> bool:
    has_each_kind = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d", "[!#$%&*?@^]"))
    is_address = re.fullmatch(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", value)
    return has_each_kind and not is_address and len(value) >= _SHORTEST_DISTINCT


def _is_password(value: str) -> bool:
    """Return whether a variable's value could be one that a person chose to be hard to guess."""
    if _is_wordlike(value) or len(value) < _SHORTEST_DISTINCT or re.search(r"[\s.,:]", value):
        return False
    # Names such as `xterm-256color` and `x86_64-unknown-linux-gnu` end in a word or a version.
    return not re.fullmatch(r"[\w-]+[_-](\d*[A-Za-z]+|[A-Za-z]?\d{1,2})", value)
