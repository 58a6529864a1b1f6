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
"""Names are full of shorter ones that are no words, such as `8x7B`."""
_SURELY, _PERHAPS = 7, 5


def is_random(text: str) -> bool:
    """Whether it holds a long hexadecimal number, a UUID, or a stretch of characters that no name would have."""
    is_hex = any(sum(map(_is_odd, pairwise(number))) >= 3 for number in _HEX.findall(text))
    return is_hex or _oddness(text) >= _SURELY


def could_be_random(text: str) -> bool:
    """Also true of most short keys, and of a few names."""
    return is_random(text) or (_oddness(text) >= _PERHAPS and re.search(r"[A-Za-z0-9]{10}|\S{20}", text) is not None)


def _oddness(text: str) -> float:
    """The score of its oddest stretch, in which an odd pair of characters counts 1, and a usual pair takes off half."""
    score = highest = 0.0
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
