"""Time and bytes added up by the user's functions."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from cudaviz.analysis.time.account import TimeAccount
from cudaviz.trace.callers import Callers
from cudaviz.trace.columns import Ints, ints, is_label, known
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.pieces import NONE
from cudaviz.trace.tables import Tables

_FUNCTION = ["file", "function", "line"]


def by_function(tables: Tables, account: TimeAccount) -> pd.DataFrame:
    """One row for each function, the longest with its callees first."""
    work, allocator = [tables.stored(n) for n in ("launches", "copies")], tables.stored("allocator")
    allocations = allocator.select(["stack_id", "bytes"]).filter(
        is_label(allocator, "action", "alloc")
    )
    gpu_times = [
        _by_stack(rows, (ints(rows, "end_ns") - ints(rows, "start_ns")) * known(rows, "end_ns"))
        for rows in work
    ]
    figures = dict(
        duration_ns=account.totals.groupby("stack_id")["duration_ns"].sum(),
        gpu_ns=pd.concat(gpu_times).groupby(level=0).sum(),
        host_ns=account.host_totals.groupby("stack_id")["host_ns"].sum(),
        allocated_bytes=_by_stack(allocations, ints(allocations, "bytes")),
    )
    by_stack = pd.DataFrame({name: each.astype("Int64") for name, each in figures.items()}).fillna(
        0
    )
    members = pd.DataFrame(
        _members(Callers(tables), by_stack.index), columns=["id", "is_own", *_FUNCTION]
    ).astype({"id": int, "is_own": bool, "file": "string", "function": "string", "line": "Int32"})
    rows = members.join(by_stack, on="id")
    for name in figures:
        rows.insert(list(rows).index(name) + 1, f"self_{name}", rows[name] * rows["is_own"])
    table = rows.drop(columns=["id", "is_own"]).groupby(_FUNCTION, dropna=False).sum().reset_index()

    info = tables.info
    is_unknown = dict(
        gpu_ns=info.is_unknown(GPU_ACTIVITY),
        host_ns=not account.is_sampled,
        allocated_bytes=info.is_unknown(DEVICE_MEMORY) and info.is_unknown(HOST_MEMORY),
    )
    for name in filter(is_unknown.get, figures):
        table.loc[:, [name, f"self_{name}"]] = pd.NA
    return table.astype({"file": "category", "function": "category"}).sort_values(
        ["duration_ns", "self_duration_ns", "allocated_bytes"], ascending=False, ignore_index=True
    )


def _by_stack(rows: pa.Table, values: Ints) -> "pd.Series[int]":
    return pd.Series(values).groupby(ints(rows, "stack_id", NONE)).sum()


def _members(callers: Callers, ids: "pd.Index[int]") -> Iterator[tuple[Any, ...]]:
    """Each stack with each of the user's functions in it, once, and whether that is innermost."""
    for stack_id in ids:
        functions = ((c.file, c.function, c.function_line) for c in callers.of(stack_id))
        for depth, function in enumerate(dict.fromkeys(functions)):
            yield stack_id, depth == 0, *function
