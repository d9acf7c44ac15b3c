"""Strings and JSON. Hive's `substr` would cut an emoji in half, so regular expressions count the characters."""

from __future__ import annotations

import re
from functools import partial

from bq2hive.core.sql.hiveql import literal
from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules import patterns
from bq2hive.core.views.rules.rule import Rule
from bq2hive.core.views.typed import INT64, STRING, Value

_WHITE_SPACE = r"\p{IsWhite_Space}"
_LIKE_A_COLUMN = (
    # Each plain character is quoted, and then the wildcards that are left are replaced.
    r"(#0 RLIKE concat('(?s)\\A', regexp_replace(regexp_replace(regexp_replace(#1, '(?s)\\\\(.)|([^%_])',"
    r" '\\\\Q$1$2\\\\E'), '%(?!\\\\E)', '.*'), '_(?!\\\\E)', '.'), '\\z'))"
)


def _substring(rows: Rows, text: Value, start: Value, length: Value | None = None) -> str:
    whole = rows.short(text)
    if (start.constant or 0) > 0:
        skipped = str(min(start.constant - 1, 2**31 - 1))
    else:
        skipped = rows.fill(
            "if(#0 > 0, least(#0 - 1, 2147483647L), if(#0 = 0, 0L, greatest(length(#1) + #0, 0L)))", start, whole
        )
    taken = rows.fill("if(#0 < 0, NULL, least(#0, 2147483647L))", length) if length else "''"
    if skipped.isdigit() and (not length or 0 <= (length.constant or -1) < 2**31):
        pattern = literal(rf"(?s)\A.{{0,{skipped}}}(.{{0,{length.constant if length else ''}}})")
    else:
        pattern = rf"concat('(?s)\\A.{{0,', CAST({skipped} AS string), '}}(.{{0,', CAST({taken} AS string), '}})')"
    return f"regexp_extract({whole}, {pattern}, 1)"


def _right(rows: Rows, text: Value, length: Value) -> str:
    start = rows.fill("if(#1 < 0, NULL, greatest(length(#0) - #1, 0L) + 1)", text, length)
    return _substring(rows, text, Value(start, INT64))


def _trim(left: bool, right: bool, rows: Rows, text: Value, characters: Value | None = None) -> str:
    if characters and not characters.constant:
        return str(text)
    one = f"[{patterns.exactly(characters.constant)}]" if characters else _WHITE_SPACE
    ends = [rf"\A{one}+"] * left + [rf"(?<!{one}){one}+\z"] * right
    return f"regexp_replace({text}, {literal('|'.join(ends))}, '')"


def _pad(on_the_left: bool, rows: Rows, text: Value, length: Value, padding: Value | None = None) -> str:
    filler, whole = padding or typed.constant(" "), Value(rows.short(text), STRING)
    missing = Value(rows.short(f"greatest({length} - length({whole}), 0L)"), INT64)
    fill = _substring(rows, Value(f"repeat({filler}, CAST({missing} AS int))", STRING), typed.constant(1), missing)
    padded = f"concat({fill}, {whole})" if on_the_left else f"concat({whole}, {fill})"
    return _substring(rows, Value(padded, STRING), typed.constant(1), length)


def _like(rows: Rows, text: Value, pattern: Value) -> str:
    if re.fullmatch(r"%?[A-Za-z0-9 ]+%?", pattern.constant):
        return f"({text} LIKE {pattern})"
    return f"({text} RLIKE {literal(patterns.from_like(pattern.constant))})"


def _contains(rows: Rows, text: Value, pattern: Value) -> str:
    return f"({text} RLIKE {literal(patterns.from_re2(pattern.constant).java)})"


def _extract(rows: Rows, text: Value, pattern: Value) -> str:
    java, groups = patterns.from_re2(pattern.constant)
    return rows.fill(f"if(#0 RLIKE #1, regexp_extract(#0, #1, {min(groups, 1)}), NULL)", text, literal(java))


def _replace_matches(rows: Rows, text: Value, pattern: Value, by: Value) -> str:
    # RE2 takes no empty match where the match before it ended, nor one in the middle of an emoji.
    java = rf"(?![\uDC00-\uDFFF])(?>{patterns.from_re2(pattern.constant).java})(?:(?!\G)|\A)"
    return f"regexp_replace({text}, {literal(java)}, {literal(patterns.replacement(by.constant))})"


def _split(rows: Rows, text: Value, delimiter: Value | None = None) -> str:
    between = patterns.exactly(delimiter.constant if delimiter else ",") or r"(?s)(?<=.)(?=[^\uDC00-\uDFFF])"
    return f"split({text}, {literal(between)})"


def _join(rows: Rows, texts: Value, delimiter: Value) -> str:
    return rows.fill("if(coalesce(size(#0), -1) < 0, NULL, concat_ws(#1, #0))", texts, delimiter)


def _json_scalar(rows: Rows, document: Value, path: Value | None = None) -> str:
    """Hive gives an object or an array as its text, and spells a fraction anew. The document tells them apart."""
    steps = re.sub(r"""\[(['"])([\w-]+)\1\]|\."([\w-]+)\"""", r".\2\3", path.constant if path else "$")
    if not (found := re.fullmatch(r"(\$(?:\.[\w-]+(?:\[\d+\])*)*)\.([\w-]+)", steps, re.ASCII)):
        raise Untranslatable(f"the JSON path {steps}, which must be plain names and indexes, and end in a name")
    whole, parent, key = rows.short(document), literal(found[1]), found[2]
    value = f"get_json_object({whole}, {literal(steps)})"
    spelling = f"regexp_extract({whole}, {literal(_NUMBER_UNDER.format(key=key))}, 1)"
    is_container = f"instr(get_json_object({whole}, {parent}), concat('\"{key}\":', #0)) > 0"
    in_an_array = f"get_json_object({whole}, {parent}) LIKE '[%'"
    return rows.fill(
        rf"CASE WHEN #0 RLIKE '\\A[\\[{{]' AND ({is_container} OR {in_an_array}) THEN NULL"
        r" WHEN #0 RLIKE '\\A-?\\d+\\.\\d+(E-?\\d+)?\\z'"
        " AND CAST(if(#1 = '', NULL, #1) AS double) = CAST(#0 AS double) THEN #1"
        " ELSE #0 END",
        value,
        spelling,
    )


_NUMBER_UNDER = r'"{key}"\s*:\s*(-?\d+[.eE][\d.eE+-]*)'

RULES = (
    Rule("CONCAT STRING... -> STRING", lambda rows, *texts: f"concat({', '.join(map(str, texts))})"),
    Rule("LOWER STRING -> STRING", "lower(#0)"),
    Rule("UPPER STRING -> STRING", "upper(#0)"),
    Rule("LENGTH|CHAR_LENGTH|CHARACTER_LENGTH STRING -> INT64", "CAST(length(#0) AS bigint)"),
    Rule("LENGTH|BYTE_LENGTH|OCTET_LENGTH BYTES -> INT64", "CAST(length(hex(#0)) DIV 2 AS bigint)"),
    Rule("BYTE_LENGTH|OCTET_LENGTH STRING -> INT64", "CAST(length(hex(#0)) DIV 2 AS bigint)"),
    Rule("SUBSTR|SUBSTRING STRING INT64 -> STRING", _substring),
    Rule("SUBSTR|SUBSTRING STRING INT64 INT64 -> STRING", _substring),
    Rule("LEFT STRING INT64 -> STRING", lambda rows, text, length: _substring(rows, text, typed.constant(1), length)),
    Rule("RIGHT STRING INT64 -> STRING", _right),
    *(
        Rule(f"{name} {arguments} -> STRING", partial(_trim, name != "RTRIM", name != "LTRIM"))
        for name in ("TRIM", "LTRIM", "RTRIM")
        for arguments in ("STRING", "STRING 'STRING'")
    ),
    *(
        Rule(f"{name} {arguments} -> STRING", partial(_pad, name == "LPAD"))
        for name in ("LPAD", "RPAD")
        for arguments in ("STRING INT64", "STRING INT64 'STRING'")
    ),
    Rule("REPLACE STRING STRING STRING -> STRING", "if(#1 = '' AND #2 IS NOT NULL, #0, replace(#0, #1, #2))"),
    Rule("REVERSE STRING -> STRING", "reverse(#0)"),
    Rule("STRPOS|INSTR STRING STRING -> INT64", "CAST(if(#1 = '', length(#0) * 0 + 1, instr(#0, #1)) AS bigint)"),
    Rule("STARTS_WITH STRING STRING -> BOOL", "(instr(concat(' ', #0), concat(' ', #1)) = 1)"),
    Rule("ENDS_WITH STRING STRING -> BOOL", "(instr(reverse(concat(#0, ' ')), reverse(concat(#1, ' '))) = 1)"),
    Rule("LIKE STRING 'STRING' -> BOOL", _like),
    Rule("LIKE STRING STRING -> BOOL", _LIKE_A_COLUMN),
    Rule("REGEXP_CONTAINS STRING 'STRING' -> BOOL", _contains),
    Rule("REGEXP_EXTRACT|REGEXP_SUBSTR STRING 'STRING' -> STRING", _extract),
    Rule("REGEXP_REPLACE STRING 'STRING' 'STRING' -> STRING", _replace_matches),
    Rule("SPLIT STRING -> [STRING]", _split),
    Rule("SPLIT STRING 'STRING' -> [STRING]", _split),
    Rule("ARRAY_TO_STRING [STRING] STRING -> STRING", _join),
    Rule("TO_HEX BYTES -> STRING", "lower(hex(#0))"),
    *(Rule(f"MD5 {kind} -> BYTES", "unhex(md5(#0))") for kind in ("STRING", "BYTES")),
    *(Rule(f"SHA256 {kind} -> BYTES", "unhex(sha2(#0, 256))") for kind in ("STRING", "BYTES")),
    *(Rule(f"JSON_VALUE|JSON_EXTRACT_SCALAR {kind} 'STRING' -> STRING", _json_scalar) for kind in ("STRING", "JSON")),
)
