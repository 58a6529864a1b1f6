"""Telling a generated key from the words, names and versions that people write."""

import re
from itertools import pairwise

_FOLLOWERS = (
    "a:bcdgiklmnprstuvwxy b:aceilorsuy c:acehiklmorstu d:adeilorsu e:abcdefgilmnopqrstvwxy f:aefilorsu g:aehilnorsu "
    "h:aeiort i:abcdefglmnoprstvxz k:eis l:adeilostuy m:abeimopsu n:acdefgiklnopstuv o:bcdfgiklmnoprstuvw "
    "p:aeiloprstuy q:u r:acdefgiklmnoprstuy s:acehiklmopstuy t:acdefhilmoprstuy u:abceilmnprst v:aei w:aeinor x:eipt "
    "y:npst z:e"
)
_USUAL_PAIRS = {group[0] + letter for group in _FOLLOWERS.split() for letter in group[2:]}
"""The 260 commonest of the 676 pairs of letters, which make up 93% of those in the words of Python's own library."""
_HEX = re.compile(r"(?i)(?<![a-z\d])(?:[a-f\d]{16,}|[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12})(?![a-z\d])")
_RUN = re.compile(r"[A-Za-z0-9]{5,}")
"""A stretch of letters and digits. Names are full of shorter ones that are no words, such as `8x7B`."""
_SURELY_RANDOM = 7
_PERHAPS_RANDOM = 5


def is_random(text: str) -> bool:
    """Return whether a text holds a long hexadecimal number, a UUID, or characters that no name would have."""
    is_hex = any(sum(map(_is_odd, pairwise(number))) >= 3 for number in _HEX.findall(text))
    return is_hex or _oddness(text) >= _SURELY_RANDOM


def could_be_random(text: str) -> bool:
    """Return whether a text might be generated. Unlike `is_random`, it catches most short keys, and a few names."""
    if is_random(text):
        return True
    return _oddness(text) >= _PERHAPS_RANDOM and re.search(r"[A-Za-z0-9]{10}|\S{20}", text) is not None


def _oddness(text: str) -> float:
    """Return the score of a text's oddest stretch, where an odd pair of characters adds 1 and a usual one takes 0.5."""
    score = 0.0
    highest = 0.0
    for run in _RUN.findall(text):
        for pair in pairwise(run):
            if not "".join(pair).isdecimal():
                score = score + 1 if _is_odd(pair) else max(score - 0.5, 0)
                highest = max(highest, score)
    return highest


def _is_odd(pair: tuple[str, str]) -> bool:
    first, second = pair
    if (first + second).isdecimal() or "-" in pair or ord(second) == ord(first) + 1:  # The last is an alphabet.
        return False
    return (first.islower() and second.isupper()) or (first + second).lower() not in _USUAL_PAIRS
