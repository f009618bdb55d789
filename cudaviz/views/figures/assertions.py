"""A row for each assertion site, with a mark for each launch in which it failed."""

from typing import Any

import numpy as np
from plotly.graph_objects import Figure

from cudaviz.trace.tables import Tables
from cudaviz.views.figures.canvas import Canvas
from cudaviz.views.figures.failures import failures, worst_of_each

_MOST_SITES, _MOST_MARKS = 32, 2000


def assertions_figure(tables: Tables) -> Figure:
    """Marks grow with the number of failing threads. Sites are in order of first failure."""
    canvas = Canvas(tables, "Failed assertions")
    failed = failures(tables)
    failed = failed[failed["frame"] == "assertions"].sort_values("at_ns", kind="stable")
    if failed.empty:
        holds_them = tables.info.source in ("cupy", "merged")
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
    name = function.removeprefix("void ").split("(")[0]
    return f"{name}: {condition}" if line is None else f"{name}:{line} {condition}"
