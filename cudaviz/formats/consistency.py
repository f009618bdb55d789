"""What must hold across the rows of a trace, beyond what its file's syntax guarantees."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.formats.file_errors import corrupt
from cudaviz.trace.columns import Mask, with_columns
from cudaviz.trace.schema import FRAMES, LABEL, LARGEST, STACK, Column
from cudaviz.trace.tables import Tables


def checked(tables: Tables, name: str) -> Tables:
    """`tables`, if the analysis can rely on them. `name` is for errors."""
    try:
        _check_info(tables)
        for frame, table in tables.filled.items():
            for column, facts in FRAMES[frame].facts.items():
                _check_values(f"{frame}.{column}", table[column], facts)
        _check_stacks(tables.stored("stacks"))
        return _with_known_stacks(tables)
    except ValueError as error:
        raise corrupt(name, error) from None


def _check_info(tables: Tables) -> None:
    info = tables.info
    for time in (info.start_ns, info.end_ns, info.dropped.until_ns):
        if time is not None and abs(time) > LARGEST:
            raise ValueError("its start or end is not a time")
    if info.start_ns is not None and info.end_ns is not None and info.end_ns < info.start_ns:
        raise ValueError("it ends before it starts")


def _check_values(column: str, values: pa.ChunkedArray, facts: Column) -> None:
    for labels in (chunk.dictionary for chunk in values.chunks) if facts.type == LABEL else ():
        if labels.null_count or len(labels.unique()) < len(labels):
            raise ValueError(f"the labels of {column} are not distinct")
    for label in values.unique().to_pylist() if facts.labels else ():
        if label not in facts.labels:
            raise ValueError(f"{column} has the unknown value {label!r}")
    if facts.limits:
        for value in pc.min_max(values).as_py().values():
            if value is not None and not facts.limits[0] <= value <= facts.limits[1]:
                raise ValueError(f"{column} has the impossible value {value}")


def _check_stacks(stacks: pa.Table) -> None:
    ids = stacks["id"].combine_chunks()
    if ids.null_count or len(ids.unique()) < len(ids):
        raise ValueError("its stacks do not have distinct ids")
    for column in ("parent", "site"):
        if _dangling(stacks[column], ids).any():
            raise ValueError(f"a stack's {column} is missing")
    # Doubling the steps towards the root reaches it from any depth, unless there is a loop.
    root = len(ids)
    ancestors = np.append(pc.index_in(stacks["parent"], ids).fill_null(root), [root])
    for _ in range(root.bit_length()):
        ancestors = ancestors[ancestors]
    if (ancestors != root).any():
        raise ValueError("a stack is its own caller")


def _with_known_stacks(tables: Tables) -> Tables:
    ids = tables.stored("stacks")["id"].combine_chunks()
    for frame in tables.filled:
        for column in FRAMES[frame].having(STACK.role):
            table = tables.stored(frame)
            dangling = _dangling(table[column], ids)
            if not dangling.any():
                continue
            if tables.info.complete:
                raise ValueError(f"{frame}.{column} names a stack that is not in the file")
            # The process died between writing an event and writing its stack.
            known = pc.if_else(dangling, None, table[column])
            tables = tables.replace(**{frame: with_columns(table, **{column: known})})
    return tables


def _dangling(references: pa.ChunkedArray, ids: pa.Array) -> Mask:
    return np.asarray(pc.and_not(references.is_valid(), pc.is_in(references, ids)), dtype=bool)
