"""JSON through the C half of the `json` package. The Python half imports `re`, which is slow to load."""

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _ScannerOptions:
    strict = True
    object_hook = None
    object_pairs_hook = None
    parse_int = int
    parse_float = float
    parse_constant = float


_scan = _json.make_scanner(_ScannerOptions)  # type: ignore[arg-type]
_encode = _json.make_encoder(
    markers=None,
    default=repr,
    encoder=_json.encode_basestring_ascii,
    indent=None,
    key_separator=":",
    item_separator=",",
    sort_keys=False,
    skipkeys=False,
    allow_nan=False,
)


def loads(text: str) -> "Any":
    """Parse JSON that has no space in front."""
    return _scan(text, 0)[0]


def dumps(value: object) -> str:
    """Write a value as JSON, in ASCII."""
    return "".join(_encode(value, 0))
