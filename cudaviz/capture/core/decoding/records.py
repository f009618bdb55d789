"""Native records, and Arrow tables of them made with the GIL held. native/decoding says why."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.capture import _native
from cudaviz.trace.schema import FRAMES, LABEL

Records: TypeAlias = NDArray[np.void]

NO_WORK: Records = np.zeros(0, _native.WORK)


def joined(*parts: Records) -> Records:
    # NumPy copies structured arrays field by field. As plain bytes they move many times quicker.
    raw = np.dtype((np.void, parts[0].itemsize))
    return np.concatenate([part.view(raw) for part in parts]).view(parts[0].dtype)


def where(
    records: Records, field: NDArray[np.generic], low: int, high: int | None = None
) -> Records:
    """The records whose `field` is `low`, or lies from `low` to `high`."""
    _native.yield_gil()
    return _native.rows_between(records, field, low, low if high is None else high)


class Numbers(NamedTuple):
    field: NDArray[Any]
    blank: int | None = _native.UNKNOWN


class Labels(NamedTuple):
    field: NDArray[Any]
    text_of: Callable[[int], str | None]


# A plain integer is the same in every row.
Column = Numbers | Labels | int


def table(frame: str, length: int, **columns: Column) -> pa.Table:
    """Columns left out are null."""
    spec = FRAMES[frame]
    arrays = [_array(columns.get(name), kind, length) for name, kind in spec.columns.items()]
    return pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, schema=spec.arrow)])


def _array(column: Column | None, kind: pa.DataType, length: int) -> pa.Array:
    _native.yield_gil()
    if column is None:
        return _nulls(kind, length)
    if isinstance(column, int):
        values = column.to_bytes(kind.byte_width, sys.byteorder, signed=True) * length
        return pa.Array.from_buffers(kind, length, [None, pa.py_buffer(values)], 0)
    if isinstance(column, Numbers):
        *parts, nulls = _native.column(column.field, kind.bit_width, column.blank)
        return pa.Array.from_buffers(kind, length, _buffers(parts), nulls)
    # Two symbols can demangle to the same name.
    texts = {value: column.text_of(value) for value in _native.distinct(column.field)}
    places = {text: at for at, text in enumerate(dict.fromkeys(texts.values()).keys() - {None})}
    codes = {value: places.get(text, -1) for value, text in texts.items()}
    *parts, nulls = _native.recoded(column.field, codes)
    return pa.DictionaryArray.from_buffers(
        kind, length, _buffers(parts), _texts(tuple(places)), nulls
    )


def _buffers(parts: list[Any]) -> list[pa.Buffer | None]:
    return [None if part is None else pa.py_buffer(part) for part in parts]


def _nulls(kind: pa.DataType, length: int) -> pa.Array:
    zeros = pa.py_buffer(bytes(max(1, kind.bit_width // 8) * length))
    buffers = [zeros.slice(0, -(-length // 8)), zeros]
    if kind == LABEL:
        return pa.DictionaryArray.from_buffers(kind, length, buffers, _texts(()), length)
    return pa.Array.from_buffers(kind, length, buffers, length)


@lru_cache(maxsize=64)
def _texts(texts: tuple[str, ...]) -> pa.Array:
    return pa.array(texts, pa.string())
