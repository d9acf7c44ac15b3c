"""RE2's regular expressions and LIKE's patterns, as Java's regular expressions."""

from __future__ import annotations

import re
from typing import NamedTuple

from bq2hive.core.views.refusal import Untranslatable

_PIECE = re.compile(
    r"(?s)\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\\[pP](?:\{\w+\}|\w)|\\x(?:\{\w+\}|\w\w)|\\.|\(\?P?<\w+>"
    r"|\(\?[a-zA-Z-]*[:)]|\{\d+(?:,\d*)?\}|."
)
_IN_A_CLASS = re.compile(r"(?s)\[:\^?\w+:\]|\\[pP](?:\{\w+\}|\w)|\\x(?:\{\w+\}|\w\w)|\\.|.")
_SPACE, _WORD = r"\t\n\f\r ", "[0-9A-Za-z_]"
_OUTSIDE = {
    "$": r"\z",
    "{": r"\{",
    r"\s": f"[{_SPACE}]",
    r"\S": f"[^{_SPACE}]",
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\A": r"\A",
    r"\z": r"\z",
}
_INSIDE = {
    "[": r"\[",
    "]": r"\]",
    "&": r"\&",
    r"\s": _SPACE,
    r"\S": r"\x00-\x08\x0b\x0e-\x1f\x21-\x{10ffff}",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:alnum:]": "0-9A-Za-z",
    "[:upper:]": "A-Z",
    "[:lower:]": "a-z",
    "[:space:]": r"\t-\r ",
    "[:punct:]": r"\p{Punct}",
}
_THE_SAME = re.compile(r"(?s)[^\\]|\\[\W_dDwWtnrf]|\\x.+|\\[pP](?:[A-Z]|\{[A-Z][a-z]?\})|\(\?:|\{.+\}")


class Pattern(NamedTuple):
    java: str
    groups: int


def from_re2(pattern: str) -> Pattern:
    pieces = _PIECE.findall(pattern)
    groups = sum(piece == "(" or (piece.endswith(">") and piece.startswith("(?")) for piece in pieces)
    return Pattern("(?d)" + "".join(map(_piece, pieces)), groups)  # so only \n ends a line


def _piece(piece: str) -> str:
    if piece.startswith("[") and len(piece) > 1:
        start = 2 if piece.startswith("[^") else 1
        inside = (_INSIDE.get(part) or _unchanged(part) for part in _IN_A_CLASS.findall(piece[start:-1]))
        return f"{piece[:start]}{''.join(inside)}]"
    if re.fullmatch(r"\(\?[is]+[:)]", piece):
        return piece.replace("i", "iu")
    return "(" if re.fullmatch(r"\(\?P?<\w+>", piece) else _OUTSIDE.get(piece) or _unchanged(piece)


def _unchanged(piece: str) -> str:
    if not _THE_SAME.fullmatch(piece):
        raise Untranslatable(f"`{piece}` in a regular expression")
    return piece


def replacement(text: str) -> str:
    def piece(found: re.Match[str]) -> str:
        return f"${found[1]}" if found[1] else f"\\{found[0][-1]}"

    return re.sub(r"\\(\d)|\\\\|[$\d]", piece, text)


def exactly(text: str) -> str:
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)


def from_like(pattern: str) -> str:
    wild = {"%": ".*", "_": "."}
    pieces = (wild.get(piece) or exactly(piece[-1]) for piece in re.findall(r"(?s)\\.|.", pattern))
    return r"(?s)\A" + "".join(pieces) + r"\z"
