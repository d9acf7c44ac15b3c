"""Values as text, in the forms that BigQuery prints. Whole arrays at a time, with no loop over values."""

from __future__ import annotations

import base64
import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.schema import Field
from bq2hive.core.values.arrays import as_lists, is_collection, with_elements

_SAFE_JSON_INTEGER = 2**53


def concat(*parts: pa.Array | str) -> pa.Array:
    """NULL wherever a part is NULL."""
    return pc.binary_join_element_wise(*parts, "")


def to_text(values: pa.Array, field: Field) -> pa.Array:
    """What CAST(value AS STRING) gives, except that BYTES are base64."""
    kind = values.type
    if pa.types.is_string(kind):
        return values
    if field.type == "RANGE":
        start, end = (to_text(v, f).fill_null("UNBOUNDED") for v, f in zip(values.flatten(), field.fields, strict=True))
        return null_where(values, concat("[", start, ", ", end, ")"))
    if pa.types.is_decimal(kind):
        return decimal_text(values)
    if pa.types.is_binary(kind):
        return base64_text(values)
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        text = _clock_text(values)
        return concat(text, "+00") if field.type == "TIMESTAMP" else text
    return values.cast(pa.string())


def unscaled_digits(values: pa.Array) -> pa.Array:
    """A decimal with all its places and a digit before them, but no point."""
    unscaled = values.view(pa.decimal256(76, 0) if pa.types.is_decimal256(values.type) else pa.decimal128(38, 0))
    text = unscaled.cast(pa.string())
    digits = pc.ascii_lpad(pc.ascii_ltrim(text, "-"), values.type.scale + 1, "0")
    return concat(pc.if_else(pc.starts_with(text, "-"), "-", ""), digits)


def decimal_text(values: pa.Array) -> pa.Array:
    """Plain digits with no trailing zeros. Arrow's own cast would use an exponent for small values."""
    digits, scale = unscaled_digits(values), values.type.scale
    if not scale:
        return digits
    return pc.ascii_rtrim(pc.ascii_rtrim(pc.binary_replace_slice(digits, -scale, -scale, "."), "0"), ".")


def base64_text(values: pa.Array) -> pa.Array:
    # Padded to whole groups of three bytes, all values can be encoded in one call.
    missing = pa.array(-np.asarray(pc.binary_length(values).fill_null(0)) % 3)
    offsets, data = raw_bytes(pc.binary_join_element_wise(values.fill_null(b""), pc.binary_repeat(b"\0", missing), b""))
    ends, characters = offsets // 3 * 4, np.frombuffer(bytearray(base64.b64encode(data)), np.uint8)
    for padding in (1, 2):
        characters[ends[1:][np.asarray(missing) >= padding] - padding] = ord("=")
    return null_where(values, from_raw_bytes(ends, characters))


def hex_text(values: pa.Array) -> pa.Array:
    offsets, data = raw_bytes(values)
    return null_where(values, from_raw_bytes(offsets * 2, data.hex().encode()))


def raw_bytes(values: pa.Array) -> tuple[np.ndarray, memoryview]:
    """A string or binary array's offsets, from zero, and its bytes."""
    _, offsets_buffer, data = values.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32)[values.offset : values.offset + len(values) + 1]
    return offsets - offsets[0], memoryview(data or b"")[offsets[0] : offsets[-1]]


def from_raw_bytes(offsets: np.ndarray, data: object) -> pa.Array:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data))


def null_where(original: pa.Array, text: pa.Array) -> pa.Array:
    return pc.if_else(original.is_valid(), text, None) if original.null_count else text


def to_json(values: pa.Array, field: Field) -> pa.Array:
    """An array or struct as TO_JSON_STRING writes it, and NULL for NULL. A map is an array of its entries."""
    if is_collection(values.type):
        lists = as_lists(values)
        elements = to_json(lists.flatten(), field.fields[0] if field.type == "ARRAY" else field).fill_null("null")
        return concat("[", pc.binary_join(with_elements(lists, elements), ","), "]")
    if pa.types.is_struct(values.type):
        children = dict(zip(map(str.lower, values.type.names), values.flatten(), strict=True))
        parts: list[pa.Array | str] = []
        for child in field.fields:
            if child.name.lower() in children:
                key = f"{',' if parts else '{'}{json.dumps(child.name, ensure_ascii=False)}:"
                parts += [key, to_json(children[child.name.lower()], child).fill_null("null")]
        return null_where(values, concat(*parts, "}") if parts else pa.repeat("{}", len(values)))
    return _scalar_json(values, field)


def _scalar_json(values: pa.Array, field: Field) -> pa.Array:
    text = to_text(values, field)
    if field.type in ("BOOL", "JSON"):
        return text
    if field.type == "FLOAT64":
        for special, name in ((pc.is_nan(values), "NaN"), (pc.equal(values, math.inf), "Infinity")):
            text = pc.if_else(special, f'"{name}"', text)
        return pc.if_else(pc.equal(values, -math.inf), '"-Infinity"', text)
    if field.type in ("DATETIME", "TIMESTAMP"):
        text = pc.replace_substring(pc.replace_substring(text, " ", "T"), "+00", "Z")
    elif field.type in ("STRING", "GEOGRAPHY"):
        text = _escape_json(text)
    quoted = concat('"', text, '"')
    if field.type not in ("INT64", "NUMERIC", "BIGNUMERIC"):
        return quoted
    # A reader that parses numbers as doubles must not lose a digit.
    short = pc.and_(pc.less_equal(pc.binary_length(text), 17), pc.invert(pc.match_substring(text, ".")))
    magnitude = pc.abs(pc.if_else(short, text, "0").cast(pa.int64()))
    return pc.if_else(pc.and_(short, pc.less_equal(magnitude, _SAFE_JSON_INTEGER)), text, quoted)


def replace_characters(text: pa.Array, replacements: dict[str, str]) -> pa.Array:
    """Applies, in order, the replacements of those ASCII characters that occur at all."""
    present = np.bincount(np.frombuffer(raw_bytes(text)[1], np.uint8), minlength=128)
    for character, replacement in replacements.items():
        if present[ord(character)]:
            text = pc.replace_substring(text, character, replacement)
    return text


_JSON_ESCAPES = {character: json.dumps(character)[1:-1] for character in ("\\", '"', *map(chr, range(32)))}


def _escape_json(text: pa.Array) -> pa.Array:
    return replace_characters(text, _JSON_ESCAPES)


def _clock_text(values: pa.Array) -> pa.Array:
    """The fraction has no, three, six or nine digits."""
    ticks, unit = np.asarray(values.view(pa.int64()).fill_null(0)), values.type.unit
    text = (values.view(pa.timestamp(unit)) if pa.types.is_timestamp(values.type) else values).cast(pa.string())
    cuts = (3, 3, 4) if unit == "ns" else (3, 4)  # the last takes the point too
    for power, characters in enumerate(cuts, 1):
        if (whole := ticks % 1000**power == 0).any():
            text = pc.if_else(whole, pc.binary_replace_slice(text, -characters, 99, ""), text)
    return text


def shown(value: object) -> str:
    """One value for an error message on the terminal."""
    return re.sub(r"[\x00-\x1f\x7f]", "?", str(value))[:80]
