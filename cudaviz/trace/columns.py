"""Moving columns between Arrow, NumPy and pandas without losing nulls."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.trace.schema import FRAMES, INT, INTS, LABEL, SMALL

Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Row: TypeAlias = dict[str, Any]
# An Arrow table, a pandas frame, columns by name, or a list of rows.
Rows: TypeAlias = "pa.Table | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]"

# Up to so many, looking for each is quicker than counting all.
_FEW_LABELS = 16
_NULLABLE = {
    pa.bool_(): pd.BooleanDtype(),
    pa.string(): pd.StringDtype(),
}


def conform(name: str, rows: Rows) -> pa.Table:
    """`rows` in the schema of the frame `name`. Columns left out are null."""
    spec = FRAMES[name]
    if isinstance(rows, pa.Table):
        if rows.schema.equals(spec.arrow):
            return rows
        given = dict(zip(rows.column_names, rows.columns, strict=True))
    elif isinstance(rows, pd.DataFrame | Mapping):
        given = dict(rows.items())
    else:
        given = {column: [row.get(column) for row in rows] for column in set().union(*rows)}
    if unknown := given.keys() - spec.columns.keys():
        raise KeyError(f"The frame {name!r} has no column {sorted(unknown)[0]!r}.")
    length = len(next(iter(given.values()), ()))
    if length == 0:
        return spec.empty
    columns = [
        _as_arrow(given[column], kind) if column in given else pa.nulls(length, kind)
        for column, kind in spec.columns.items()
    ]
    return pa.Table.from_arrays(columns, schema=spec.arrow)


def _as_arrow(values: Any, kind: pa.DataType) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values, from_pandas=True)
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if kind == LABEL and not pa.types.is_dictionary(values.type):
        return values.cast(pa.string()).dictionary_encode()
    return values.cast(kind)


def reordered(table: pa.Table, order: Ints) -> pa.Table:
    """Column by column, so that a table in many pieces is never held whole twice."""
    columns = [column.combine_chunks().take(order) for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


def to_pandas(table: pa.Table, *, takes_memory: bool = False) -> pd.DataFrame:
    """Nullable integers, categoricals for labels, and tuples for lists.

    With `takes_memory`, changing the frame would change `table`, so nobody else may have that.
    """
    integers = {
        field.name: table[field.name] for field in table.schema if field.type in (INT, SMALL)
    }
    values = _viewed(integers) if takes_memory else _copied(integers)
    # Only the pages of a column with nulls are ever touched.
    masks = np.zeros((len(integers), table.num_rows), bool)
    columns = {}
    for (name, column), is_null in zip(integers.items(), masks, strict=True):
        if column.null_count:
            is_null[:] = True if column.null_count == len(column) else np.asarray(column.is_null())
        columns[name] = pd.arrays.IntegerArray(values[name], is_null)
    ordered = {
        name: columns[name] if name in columns else _other_column(table[name])
        for name in table.column_names
    }
    return pd.DataFrame(ordered, pd.RangeIndex(table.num_rows), copy=False)


def _viewed(columns: dict[str, pa.ChunkedArray]) -> dict[str, NDArray[Any]]:
    whole = pa.table(columns).combine_chunks()
    return {name: _values(whole[name].chunk(0)) for name in columns}


def _copied(columns: dict[str, pa.ChunkedArray]) -> dict[str, NDArray[Any]]:
    # One allocation, which is large enough for huge pages where a column's is not.
    sizes = [len(column) * column.type.byte_width for column in columns.values()]
    memory = np.zeros(sum(sizes) + 8 * len(sizes), np.uint8)
    copies, start = {}, 0
    for (name, column), size in zip(columns.items(), sizes, strict=True):
        copies[name] = memory[start : start + size].view(f"i{column.type.byte_width}")
        if column.null_count < len(column):
            np.concatenate([_values(each) for each in column.chunks if len(each)], out=copies[name])
        start += size + -size % 8
    return copies


def _values(array: pa.Array) -> NDArray[Any]:
    """A null has any value."""
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)


def _other_column(column: pa.ChunkedArray) -> Any:
    if column.type == LABEL:
        return _categorical(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    if column.type == INTS:
        tuples = [None if row is None else tuple(row) for row in column.to_pylist()]
        return pd.Series(tuples, dtype=object)
    # Arrays made on Arrow's threads have no stack, so a recording would take them for the user's.
    return pa.table([column], ["it"]).to_pandas(types_mapper=_NULLABLE.get, use_threads=False)["it"]


def _categorical(labels: pa.DictionaryArray) -> Any:
    """With the labels that are used, sorted."""
    texts = pd.Index(labels.dictionary.to_pandas())
    codes = np.asarray(labels.indices.fill_null(-1) if labels.null_count else labels.indices)
    codes = codes.astype(np.min_scalar_type(-len(texts) - 2))
    if len(texts) <= _FEW_LABELS:
        is_used = np.array([(codes == code).any() for code in range(len(texts))], bool)
    else:
        is_used = np.bincount(codes + 1, minlength=len(texts) + 1)[1:] > 0
    if not (is_used.all() and texts.is_monotonic_increasing):
        earlier, texts = texts, texts[is_used].sort_values()
        codes = np.append(texts.get_indexer(earlier), -1).astype(codes.dtype)[codes]
    return pd.Categorical.from_codes(codes, texts, validate=False)


def ints(table: pa.Table, column: str, null: int = 0) -> Ints:
    """An integer or boolean column as a plain array, with `null` for what is unknown."""
    values = table[column]
    values = values.cast(pa.int8()) if values.type == pa.bool_() else values
    return np.asarray(values.fill_null(null) if values.null_count else values, dtype=np.int64)


def known(table: pa.Table, column: str) -> Mask:
    """Which rows have a value in `column`."""
    return np.asarray(table[column].is_valid(), dtype=bool)


def label_codes(table: pa.Table, column: str) -> tuple[Ints, list[str]]:
    """A label column as indices into its distinct labels, with -1 for null."""
    labels = table[column].combine_chunks()
    return np.asarray(labels.indices.fill_null(-1), dtype=np.int64), labels.dictionary.to_pylist()


def value_codes(values: pa.ChunkedArray) -> NDArray[Any]:
    """A small number for each distinct value, with -1 for null."""
    indices = [chunk.indices for chunk in values.dictionary_encode().unify_dictionaries().chunks]
    return np.asarray(pa.chunked_array(indices, pa.int32()).fill_null(-1))


def map_labels(
    table: pa.Table, column: str, values: Mapping[str, int], default: int = 0, dtype: Any = np.int64
) -> NDArray[Any]:
    """The number that `values` gives to each row's label."""
    parts = [np.empty(0, dtype)]
    for chunk in table[column].chunks:
        labels = chunk.dictionary.to_pylist()
        lookup = pa.array(np.array([values.get(label, default) for label in labels], dtype))
        mapped = lookup.take(chunk.indices)
        parts.append(np.asarray(mapped.fill_null(default) if mapped.null_count else mapped))
    return np.concatenate(parts)


def is_label(table: pa.Table, column: str, *labels: str) -> Mask:
    """Which rows have one of `labels`."""
    return map_labels(table, column, dict.fromkeys(labels, 1), dtype=np.int8).view(bool)


def labels_from(codes: NDArray[np.integer], labels: Sequence[str]) -> pa.Array:
    """A label column from indices into `labels`, where a negative index is null."""
    indices = pa.array(codes.astype(np.int32), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array(labels, pa.string()))


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """`table` with some columns replaced, keeping their types."""
    for name, values in columns.items():
        index = table.schema.get_field_index(name)
        table = table.set_column(index, name, _as_arrow(values, table.schema.field(index).type))
    return table
