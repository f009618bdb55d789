"""assertion: a kernel's `assert` failed. One finding for each site and launching line."""

from collections.abc import Iterator
from typing import Any

from cudaviz._util.units import format_count
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernel_names import KernelNames, kernel_names
from cudaviz.analysis.kernels.fault_verdict import RESTART
from cudaviz.trace.gpus import owner_of
from cudaviz.trace.tables import Tables

_CAUSE = ("filename", "line_number", "assertion_msg", "file", "line", "device")
_FIX = (
    "Correct the launch's inputs or the kernel, then compute its outputs again: they, and all "
    "computed from them, are invalid. Later launches that took indices or sizes from them may have "
    "written elsewhere."
)


def find(tables: Tables) -> Iterator[Finding]:
    causes: dict[object, list[dict[str, Any]]] = {}
    for row in tables.arrow("assertions").drop_columns(["grid_map", "source"]).to_pylist():
        causes.setdefault(tuple(row[column] for column in _CAUSE), []).append(row)
    for rows in causes.values():
        first = rows[0]
        times = [row["time_ns"] for row in rows if row["time_ns"] is not None]
        yield Finding(
            kind="assertion",
            severity="error",
            file=first["file"],
            line=first["line"],
            occurrences=len(rows),
            message=_message(rows, kernel_names(tables)),
            fix=f"{_FIX} {RESTART}" if _is_dead(tables, rows) else _FIX,
            start_ns=min(times, default=None),
            end_ns=max(times, default=None),
            stack_id=first["stack_id"],
            owners=tuple(set(map(owner_of, rows))),
        )


def _is_dead(tables: Tables, rows: list[dict[str, Any]]) -> bool:
    faulted = set(tables.arrow("faults")["process"].to_pylist())
    return any(row["trapped"] or faulted & {row["process"], None} for row in rows)


def _message(rows: list[dict[str, Any]], names: KernelNames) -> str:
    first = rows[0]
    function = names(first["function_name"])
    message = f"`{first['assertion_msg']}` failed in {function}"
    if first["kernel"] and names(first["kernel"]) != function:
        message += f" (kernel {names(first['kernel'])})"
    message += f", at line {first['line_number']} of its source"
    if all(row["failed_threads"] for row in rows):
        message += f", in {format_count(sum(row['failed_threads'] for row in rows), 'thread')}"
    if len(rows) > 1:
        message += f" over {len(rows):,} launches"
    if first["block_id"] and first["thread_id"]:
        message += (
            f". The first was block {tuple(first['block_id'])}, thread {tuple(first['thread_id'])}"
        )
    return f"{message}."
