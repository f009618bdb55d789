"""A lane for each stream, with its kernels, copies and failures."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from cudaviz._util.units import format_bytes, format_count, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.time.lookups import largest, sums
from cudaviz.analysis.time.work import UNKNOWN, Work
from cudaviz.trace.columns import Ints
from cudaviz.trace.info import GPU_ACTIVITY
from cudaviz.trace.tables import Tables
from cudaviz.views.figures.canvas import BLUE, ORANGE, Canvas, hover
from cudaviz.views.figures.failures import failures, worst_of_each
from cudaviz.views.reduction import stream_lanes

_MOST_LANES, _MOST_BARS, _MOST_COLUMNS, _MOST_MARKS = 32, 4000, 1000, 2000
_KINDS = (("kernel", "kernels", BLUE), ("copy", "copies", ORANGE))
# Copies are drawn over kernels and thinner, so that neither hides the other.
_THICKNESS = (0.75, 0.35)
_FAINTEST = 0.35


def streams_figure(analysis: Analysis) -> Figure:
    """A bar for each kernel and copy, or for each run of them where they are too many."""
    canvas = Canvas(analysis, "Streams")
    work, failed = analysis.work, failures(analysis)
    if not len(work) and failed.empty:
        return canvas.empty(analysis.info.lacks.get(GPU_ACTIVITY, "No kernel or copy ran."))
    streams = np.append(work.stream, failed["stream"].to_numpy(np.int64, na_value=UNKNOWN))
    weights = np.append(work.end - work.start, np.zeros(len(failed), np.int64))
    lanes, labels = stream_lanes(analysis, streams, weights, _MOST_LANES, streams[len(work) :])
    canvas.name_rows(labels)
    bars = _bars(canvas, work, lanes[: len(work)])
    for kind, (_, plural, colour) in enumerate(_KINDS):
        if len(own := bars[bars["kind"] == kind]):
            canvas.figure.add_bar(
                name=plural,
                orientation="h",
                base=canvas.x(own["start"]),
                x=(own["end"] - own["start"]).to_numpy() / canvas.ns_per_unit,
                y=own["lane"].to_numpy(),
                width=_THICKNESS[kind],
                # The outline keeps a bar visible however brief it is.
                marker=dict(color=colour, line=dict(color=colour, width=1), opacity=_opacity(own)),
                hovertext=_describe(canvas, analysis, own, kind),
                hoverinfo="text",
            )
    canvas.figure.update_layout(barmode="overlay")
    if len(failed):
        failed = failed.assign(row=lanes[len(work) :])
        marks = worst_of_each(canvas, failed, _MOST_MARKS // len(labels))
        cross = dict(symbol="x", size=12, line=dict(color="white", width=1))
        canvas.mark("failures", marks["at_ns"], marks["row"], marks["hover"], **cross)
    note = f"{len(work):,} kernels and copies are drawn as {len(bars):,} bars, paler if less busy."
    return canvas.finish(note if len(bars) < len(work) else "")


def _bars(canvas: Canvas, work: Work, lanes: Ints) -> pd.DataFrame:
    """Work of one kind that starts in one column of a lane is one bar, if there is too much."""
    items = np.arange(len(work))
    rows = 2 * lanes + (items >= work.kernels)
    bar = items
    if len(work) > _MOST_BARS:
        columns = min(_MOST_BARS // len(pd.unique(rows)), _MOST_COLUMNS)
        bar = pd.factorize(rows * columns + canvas.columns(work.start, columns))[0]
    size, durations = int(bar.max(initial=-1)) + 1, work.end - work.start
    longest = largest(bar, durations, size)
    return pd.DataFrame(
        dict(
            lane=lanes[longest],
            kind=rows[longest] % 2,
            start=work.start[largest(bar, -work.start, size)],
            end=work.end[largest(bar, work.end, size)],
            items=np.bincount(bar, minlength=size),
            busy=sums(bar, durations, size),
            longest_row=work.rows(longest),
        )
    )


def _opacity(bars: pd.DataFrame) -> list[float]:
    share = (bars["busy"].clip(lower=1) / (bars["end"] - bars["start"]).clip(lower=1)).clip(upper=1)
    return (_FAINTEST + (1 - _FAINTEST) * share).round(2).tolist()


def _describe(canvas: Canvas, tables: Tables, bars: pd.DataFrame, kind: int) -> list[str]:
    frame = tables.arrow(("launches", "copies")[kind]).take(bars["longest_row"].to_numpy())
    texts, names = [], kernel_names(tables)
    for row, items, busy in zip(frame.to_pylist(), bars["items"], bars["busy"], strict=True):
        name = (row["kind"] or "unnamed").replace("_", " ") if kind else names(row["kernel"])
        cost = format_duration(row["end_ns"] - row["start_ns"])
        if row.get("bytes"):
            cost += f", {format_bytes(row['bytes'])}"
        many = f"{format_count(items, *_KINDS[kind][:2])}, {format_duration(busy)} in all."
        where = canvas.place(row["file"], row["line"])
        texts.append(hover(items > 1 and f"{many} The longest:", name, cost, where))
    return texts
