"""Taking nested Arrow arrays apart and putting them together again, without touching single values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def is_collection(kind: pa.DataType) -> bool:
    """A list, or a map, which is handled throughout as a list of structs with a key and a value."""
    return bool(pa.types.is_list(kind) or pa.types.is_map(kind))


def as_lists(array: pa.Array) -> pa.Array:
    if not pa.types.is_map(array.type):
        return array
    # Arrow's own cast loses values that are of the type NULL.
    kind, buffers = pa.list_(array.type.field(0)), array.buffers()[:2]
    return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset, children=[array.values])


def elements_of(array: pa.Array) -> pa.Array:
    return as_lists(array).flatten()


def list_lengths(array: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(as_lists(array)).fill_null(0))


def with_elements(lists: pa.Array, elements: pa.Array) -> pa.Array:
    """`lists` with `elements` in place of its own."""
    offsets = np.zeros(len(lists) + 1, np.int32)
    np.cumsum(list_lengths(lists), out=offsets[1:])
    if pa.types.is_map(lists.type):
        return pa.MapArray.from_arrays(offsets, *elements.flatten(), mask=null_mask(lists))
    return pa.ListArray.from_arrays(offsets, elements, mask=null_mask(lists))


def keys_by_row(maps: pa.Array) -> pa.Table:
    return pa.table({"row": np.repeat(np.arange(len(maps)), list_lengths(maps)), "key": elements_of(maps).field(0)})


def with_fields(structs: pa.Array, fields: Sequence[pa.Array], names: Sequence[str]) -> pa.Array:
    return pa.StructArray.from_arrays(fields, names, mask=null_mask(structs))


def leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    if is_collection(array.type):
        yield from leaf_arrays(elements_of(array))
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from leaf_arrays(child)
    else:
        yield array


def map_leaves(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if is_collection(array.type):
        return with_elements(array, map_leaves(elements_of(array), change))
    if pa.types.is_struct(array.type):
        return with_fields(array, [map_leaves(child, change) for child in array.flatten()], array.type.names)
    return change(array)


def map_table_leaves(rows: pa.Table, change: Callable[[pa.Array], pa.Array], *type_names: str) -> pa.Table:
    """Rebuilds the columns that have one of these Arrow types in them. A NULL struct's fields all become NULL."""
    columns = [
        pa.chunked_array([map_leaves(chunk, change) for chunk in column.chunks])
        if column.num_chunks and any(name in str(column.type) for name in type_names)
        else column
        for column in rows.columns
    ]
    return pa.Table.from_arrays(columns, rows.column_names)


def in_microseconds(rows: pa.Table) -> pa.Table:
    """Cuts off whatever is finer."""

    def cast(leaf: pa.Array) -> pa.Array:
        return leaf.cast(pa.timestamp("us"), safe=False) if pa.types.is_timestamp(leaf.type) else leaf

    return map_table_leaves(rows, cast, "timestamp")


def numbers(array: pa.Array) -> np.ndarray:
    """A date's days, a timestamp's microseconds or a double's bits, with 0 for NULL."""
    return np.asarray(array.view(pa.int32() if pa.types.is_date32(array.type) else pa.int64()).fill_null(0))
