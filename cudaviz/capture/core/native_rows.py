"""Tells the native recorder the schema, and takes its rows as Arrow tables without a copy."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.capture import _native
from cudaviz.trace.columns import Row
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.schema import FLAG, FRAMES, INT, INTS, LABEL, SMALL, TEXT
from cudaviz.trace.tables import Tables

# The structs of native/core/records.h.
Records: TypeAlias = NDArray[np.void]

# In the order of ColumnType.
_TYPES = (INT, SMALL, FLAG, TEXT, LABEL, INTS)


def tables_of(rows: _native.Rows, info: TraceInfo | None = None) -> Tables:
    frames = {}
    for name, columns in rows.arrays().items():
        spec = FRAMES[name]
        arrays = list(map(_array, spec.columns.values(), columns))
        frames[name] = pa.Table.from_arrays(arrays, schema=spec.arrow)
    return Tables(frames, info)


def launch_rows(decoder: _native.Decoder, kernels: Records) -> list[Row]:
    rows: list[Row] = tables_of(decoder.launches(kernels)).stored("launches").to_pylist()
    return rows


def _array(kind: pa.DataType, parts: tuple[int, int, list[Any], Any]) -> pa.Array:
    length, nulls, buffers, child = parts
    buffers = [None if each is None else pa.py_buffer(each) for each in buffers]
    if child is None:
        return pa.Array.from_buffers(kind, length, buffers, nulls)
    items = _array(kind.value_type, child)
    if kind == LABEL:
        return pa.DictionaryArray.from_buffers(kind, length, buffers, items, nulls)
    return pa.Array.from_buffers(kind, length, buffers, nulls, children=[items])


_native.describe_frames(
    [
        (
            name,
            [(column, _TYPES.index(c.type), c.labels) for column, c in spec.facts.items()],
            spec.times,
            spec.key,
            spec.bounded,
            spec.arrow.with_metadata({"frame": name}).serialize().to_pybytes(),
        )
        for name, spec in FRAMES.items()
    ]
)
