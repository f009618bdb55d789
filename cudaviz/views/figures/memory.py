"""Memory over time, reduced to the lowest, highest and last level of each column."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa
from plotly.graph_objects import Figure

from cudaviz._util.units import format_bytes
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.time.lookups import largest
from cudaviz.trace.columns import Ints, ints, is_label
from cudaviz.trace.info import DEVICE_MEMORY
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST, PINNED
from cudaviz.views.figures.canvas import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    Canvas,
    hover,
    plain,
)
from cudaviz.views.figures.stacking import STACKINGS

_COLUMNS = 1000
_FILLED = dict(fill="tozeroy", fillcolor="rgba(0,114,178,.25)")
_OUTLINE = "#444b55"
# A longer legend would wrap over the title.
_MOST_IN_A_ROW = 5


def memory_figure(analysis: Analysis, by: str | None = None) -> Figure:
    """A step line in bytes for each kind of memory, and a cross at each failed request.

    One GPU's used bytes are stacked `by` library or line, and by library if it has several.
    """
    if by and analysis.gpus.are_several:
        analysis = analysis.fullest()
    canvas = Canvas(
        analysis, plain(f"Memory on {analysis.gpu_name}" if analysis.gpu_name else "Memory")
    )
    allocator = analysis.arrow("allocator")
    # The order of the rows is the truth, even where the clocks of two threads disagree.
    times = np.maximum.accumulate(np.append(canvas.start_ns, ints(allocator, "time_ns")))
    stack = {} if analysis.gpus.are_several else STACKINGS[by or "library"](analysis)
    if by is None and len(stack) < 2:
        stack = {}
    most, reduced = 0, False
    for name, sizes, style in _series(analysis, is_filled=not stack):
        if not sizes.any():
            continue
        kept, is_reduced = _kept(canvas, times, sizes)
        places = ["", *_places(canvas, allocator, kept[1:] - 1), ""]
        _add_steps(canvas, name, times[kept], sizes[kept], sizes[-1], places, style)
        most, reduced = max(most, int(sizes.max())), reduced or is_reduced
    if stack:
        _add_stack(canvas, times, stack)
    for gpu in analysis.of_each_gpu():
        _mark_failed_requests(canvas, gpu, times)
    if not canvas.figure.data:
        return canvas.empty(analysis.info.lacks.get(DEVICE_MEMORY, "No memory was allocated."))
    ticks = _ticks(most)
    canvas.figure.update_yaxes(
        tickvals=ticks, ticktext=[format_bytes(tick) for tick in ticks], rangemode="tozero"
    )
    if len(canvas.figure.data) > _MOST_IN_A_ROW:
        canvas.figure.update_layout(
            legend=dict(orientation="v", x=1.01, xanchor="left", yanchor="top")
        )
    note = f"Reduced to the lowest and highest level in each of {_COLUMNS:,} steps."
    return canvas.finish(note if reduced else "")


def _series(analysis: Analysis, is_filled: bool) -> Iterator[tuple[str, Ints, dict[str, Any]]]:
    def running(part: Analysis, level: str, memory: str = DEVICE) -> Ints:
        frames = part.stored("baseline"), part.stored("allocator")
        return running_bytes(*frames, level, analysis.pools.arrays(memory))

    if analysis.gpus.are_several:
        for gpu, colour in zip(analysis.of_each_gpu(), cycle(COLOURS)):
            name, line = gpu.gpu_name, dict(line_color=colour)
            yield f"used, {name}", running(gpu, "block"), line
            yield f"reserved, {name}", running(gpu, "segment"), line | dict(line_dash="dot")
            if gpu.unfollowed.matters:
                yield f"not followed, {name}", gpu.unfollowed.levels, line | dict(line_dash="dash")
    else:
        used = (
            dict(line_color=BLUE, **_FILLED) if is_filled else dict(line_color=_OUTLINE, zorder=1)
        )
        yield "used", running(analysis, "block"), used
        yield "reserved", running(analysis, "segment"), dict(line_color=GREY, zorder=-1)
    yield "pinned", running(analysis, "block", PINNED), dict(line_color=PINK)
    yield analysis.pools.host_libraries, running(analysis, "block", HOST), dict(line_color=GREEN)
    if analysis.unfollowed.matters and not analysis.gpus.are_several:
        dashed = {} if is_filled else dict(line_dash="dash", zorder=1)
        yield (
            "not followed",
            analysis.unfollowed.levels,
            dict(line_color=ORANGE if is_filled else RED) | dashed,
        )


def _kept(canvas: Canvas, times: Ints, sizes: Ints) -> tuple[Ints, bool]:
    """The steps to draw, and whether any change is left out."""
    changes = np.append(0, np.flatnonzero(np.diff(sizes)) + 1)
    kept = changes[_extremes(canvas.columns(times[changes], _COLUMNS), sizes[changes])]
    return kept, len(kept) < len(changes)


def _add_steps(
    canvas: Canvas,
    name: str,
    times: Ints,
    sizes: Ints,
    last: int,
    places: list[str],
    style: dict[str, Any],
) -> None:
    shown = np.append(sizes, last)
    canvas.figure.add_scatter(
        name=plain(name),
        x=canvas.x(np.append(times, canvas.end_ns)),
        y=shown,
        hovertext=[
            hover(f"{format_bytes(size)} {name}", place)
            for size, place in zip(shown.tolist(), places, strict=True)
        ],
        hoverinfo="text",
        mode="lines",
        line=dict(shape="hv", width=1.5, simplify=False),
        **style,
    )


def _add_stack(canvas: Canvas, times: Ints, stack: dict[str, Ints]) -> None:
    """All bands at the steps that their sum keeps, so that they add up to it everywhere."""
    kept, _ = _kept(canvas, times, sum(stack.values(), np.zeros_like(times)))
    for (name, sizes), colour in zip(stack.items(), cycle([*COLOURS, GREY])):
        style = dict(stackgroup="used", fillcolor=colour, line_color=colour, line_width=0)
        _add_steps(canvas, name, times[kept], sizes[kept], sizes[-1], [""] * (len(kept) + 1), style)


def _extremes(columns: Ints, sizes: Ints) -> Ints:
    """The positions of the first size, and of each column's lowest, highest and last."""
    if len(sizes) <= 3 * _COLUMNS:
        return np.arange(len(sizes))
    scores = (sizes, -sizes, np.arange(len(sizes)))
    kept = np.unique([largest(columns, score, _COLUMNS) for score in scores])
    return np.append(0, kept[kept > 0])


def _places(canvas: Canvas, allocator: pa.Table, rows: Ints) -> list[str]:
    chosen = allocator.select(["file", "line"]).take(rows).to_pylist()
    return [canvas.place(row["file"], row["line"]) for row in chosen]


def _mark_failed_requests(canvas: Canvas, gpu: Analysis, times: Ints) -> None:
    allocator = gpu.arrow("allocator")
    rows = np.flatnonzero(is_label(allocator, "action", "oom"))
    if not len(rows):
        return
    used = running_bytes(gpu.stored("baseline"), allocator, "block", gpu.pools.arrays())
    requests = ints(allocator, "bytes")
    biggest = largest(canvas.columns(times[rows + 1], _COLUMNS), requests[rows], _COLUMNS)
    rows = rows[biggest[biggest >= 0]]
    hovers = (
        hover(f"A request for {format_bytes(size)} failed", place)
        for size, place in zip(requests[rows], _places(canvas, allocator, rows), strict=True)
    )
    name = plain(", ".join(filter(None, ("out of memory", gpu.gpu_name))))
    canvas.mark(name, times[rows + 1], used[rows], hovers, symbol="x", size=11)


def _ticks(most: int) -> list[int]:
    """Up to eight steps of a power of two, which are round in binary units."""
    step = 1 << max(most.bit_length() - 3, 0)
    return list(range(0, most + step, step))
