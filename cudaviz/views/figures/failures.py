"""Failed assertions, faults and caught mistakes as marks, and the figure of assertions."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from plotly.graph_objects import Figure

from cudaviz._util.units import format_count
from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.time.lookups import largest
from cudaviz.trace.tables import Tables
from cudaviz.views.figures.canvas import Canvas, hover

_MOST_SITES, _MOST_MARKS = 32, 2000


def failures(tables: Tables) -> pd.DataFrame:
    """A row for each: its `stream`, when its launch ran (`at_ns`), and all else (`facts`)."""
    rows: list[dict[str, Any]] = [
        dict(row, frame=frame, generation=row.get("caller", row.get("generation")))
        for frame in ("assertions", "faults", "checks")
        for row in tables.arrow(frame).to_pylist()
        if row.get("severity") != "info"
    ]
    launches = _launches(tables, [row["generation"] for row in rows])
    marks, names = [], kernel_names(tables)
    for row in rows:
        launch = launches.get((row["process"], row["generation"]), {})
        facts = row | {name: value for name, value in launch.items() if row.get(name) is None}
        facts |= {key: names(facts[key]) for key in ("kernel", "function_name") if facts.get(key)}
        # A failure is noticed long after it happened, so its launch's time is the better one.
        times = (facts.get("start_ns"), facts.get("launch_ns"), facts["time_ns"])
        marks.append((row["frame"], facts["stream"], next(filter(None, times), None), facts))
    frame = pd.DataFrame(marks, columns=["frame", "stream", "at_ns", "facts"], dtype=object)
    return frame.astype({"stream": "Int64", "at_ns": "Int64"})


def _launches(tables: Tables, generations: list[int | None]) -> dict[Any, dict[str, Any]]:
    if not generations:
        return {}
    launches = tables.arrow("launches")
    wanted = pa.array([each for each in generations if each is not None], pa.int64())
    chosen = launches.filter(pc.is_in(launches["generation"], wanted))
    return {(row["process"], row["generation"]): row for row in chosen.to_pylist()}


def worst_of_each(canvas: Canvas, failed: pd.DataFrame, columns: int) -> pd.DataFrame:
    """Of the failures in one `row` and column, that of most threads, with a `hover` for all."""
    failed = failed.assign(
        at_ns=failed["at_ns"].fillna(canvas.end_ns),
        threads=[facts.get("failed_threads") or 0 for facts in failed["facts"]],
    )
    mark, marks = pd.factorize(failed["row"] * columns + canvas.columns(failed["at_ns"], columns))
    worst = failed.iloc[largest(mark, failed["threads"].to_numpy(), len(marks))]
    texts = [
        hover(*_lines(canvas, facts), count > 1 and f"and {count - 1:,} more near this time")
        for facts, count in zip(worst["facts"], np.bincount(mark), strict=True)
    ]
    return worst.assign(hover=texts)


def _lines(canvas: Canvas, facts: dict[str, Any]) -> list[Any]:
    where = canvas.place(facts["file"], facts["line"])
    launch = " at ".join(filter(None, (facts["kernel"], where)))
    if facts["frame"] == "checks":
        return [facts["message"], launch]
    if facts["frame"] == "faults":
        return [facts["error"], launch if facts["certain"] else f"suspect: {launch}"]
    threads, block, thread = facts["failed_threads"], facts["block_id"], facts["thread_id"]
    return [
        f"assert({facts['assertion_msg']}) failed",
        threads and format_count(threads, "thread"),
        block and thread and f"first in block {tuple(block)}, thread {tuple(thread)}",
        launch,
    ]


def assertions_figure(tables: Tables) -> Figure:
    """Marks grow with the number of failing threads. Sites are in order of first failure."""
    canvas = Canvas(tables, "Failed assertions")
    failed = failures(tables)
    failed = failed[failed["frame"] == "assertions"].sort_values("at_ns", kind="stable")
    if failed.empty:
        # An older merged file does not say what it was made from.
        holds_them = {"cupy", "merged"}.intersection(tables.info.sources)
        return canvas.empty(
            "No failed assertion was recorded."
            if holds_them
            else "A trace of this kind holds no assertions."
        )
    sites = [_site(facts) for facts in failed["facts"]]
    distinct = list(dict.fromkeys(sites))
    alone = distinct if len(distinct) <= _MOST_SITES else distinct[: _MOST_SITES - 1]
    labels = [_label(*site) for site in alone]
    if len(alone) < len(distinct):
        labels.append(f"{len(distinct) - len(alone):,} more sites")
    row_of = {site: row for row, site in enumerate(alone)}
    failed = failed.assign(row=[row_of.get(site, len(alone)) for site in sites])
    marks = worst_of_each(canvas, failed, _MOST_MARKS // len(labels))
    canvas.name_rows(labels)
    size = np.minimum(9 + 2 * np.log10(marks["threads"] + 1), 24)
    canvas.mark("failed launches", marks["at_ns"], marks["row"], marks["hover"], size=size)
    canvas.figure.update_layout(showlegend=False, yaxis_showgrid=True)
    note = f"{len(failed):,} failures are drawn as {len(marks):,} marks."
    return canvas.finish(note if len(marks) < len(failed) else "")


def _site(facts: dict[str, Any]) -> tuple[str, int | None, str]:
    function = facts["function_name"] or facts["kernel"] or facts["filename"] or "kernel"
    return function, facts["line_number"], facts["assertion_msg"] or ""


def _label(function: str, line: int | None, condition: str) -> str:
    return f"{function}: {condition}" if line is None else f"{function}:{line} {condition}"
