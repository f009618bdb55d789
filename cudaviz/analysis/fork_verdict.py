"""Why CUDA failed to start in a forked child."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cudaviz._util.units import format_count
from cudaviz.analysis.finding import Finding
from cudaviz.trace.stacks import place, places_of, quoted_place
from cudaviz.trace.tables import Tables

_SPAWN = (
    'Start the processes with spawn: `multiprocessing.get_context("spawn")`, which is also the '
    "`mp_context` of a ProcessPoolExecutor. Their function must then be in a module, or in a "
    'script whose main code is under `if __name__ == "__main__":`. Or fork before CUDA is used.'
)
_LOADER = (
    "Keep the dataset on the CPU, and move each batch to the GPU in the loop. If the workers need "
    'the GPU, give the DataLoader `multiprocessing_context="spawn"`.'
)


def forked_cuda(tables: Tables) -> Iterator[Finding]:
    """One for each line that forked, the latest last."""
    by_line: dict[tuple[Any, Any], list[dict[str, Any]]] = {}
    for row in tables.arrow("failed_forks").sort_by("time_ns").to_pylist():
        line = row["file"], row["line"]
        by_line[line] = [*by_line.pop(line, ()), row]
    for (file, line), rows in by_line.items():
        last = rows[-1]
        children = "its child" if len(rows) == 1 else format_count(len(rows), "child", "children")
        failed = last["failed_file"], last["failed_line"]
        where = f" at {place(tables, *failed)}" if failed[0] else ""
        forker = quoted_place(tables, file, line) if file else "A library's thread"
        yield Finding(
            kind="forked_cuda",
            severity="error",
            file=file,
            line=line,
            occurrences=len(rows),
            message=f"{forker}{',' * forker.endswith('`')} forked after CUDA was initialised, so "
            f'{children} could not use the GPU: "{last["error"]}"{where}. '
            + _first_use(tables, last),
            fix=_LOADER if _is_loaders(tables, last["stack_id"]) else _SPAWN,
            start_ns=rows[0]["time_ns"],
            end_ns=last["time_ns"],
            stack_id=last["stack_id"],
        )


def verdict(tables: Tables, is_cause: Callable[[Finding], bool]) -> str | None:
    """Of the latest fork that `is_cause`, for under a traceback."""
    found = [*filter(is_cause, forked_cuda(tables))]
    return f"cudaviz: {found[-1].message}\n{found[-1].fix}" if found else None


def _first_use(tables: Tables, row: dict[str, Any]) -> str:
    first = places_of(tables, np.array([row["first_stack_id"] or -1])).to_pylist()[0]
    where = first["file"] and quoted_place(tables, first["file"], first["line"])
    if row["older"]:
        recorded = f" Its first recorded use is at {where}." if where else ""
        return f"CUDA was first used before the recording began.{recorded}"
    return (
        f"CUDA was first used at {where}." if where else "The line that first used it is unknown."
    )


def _is_loaders(tables: Tables, stack_id: int | None) -> bool:
    frames = {row["id"]: row for row in tables.stored("stacks").to_pylist()}
    while (frame := frames.pop(stack_id, None)) and frame["id"] != frame["site"]:
        if (frame["file"] or "").endswith("dataloader.py"):
            return True
        stack_id = frame["parent"]
    return False
