"""A picture and the findings, for wherever the viewer cannot run."""

import base64
from collections.abc import Callable
from html import escape

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import findings
from cudaviz.trace.columns import Ints, ints, known
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY, TIMES
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST, Pools
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables
from cudaviz.views.viewer.derived_tables import in_event_order

_LEFT, _COLUMNS, _MEMORY_HEIGHT, _LANE_HEIGHT = 110, 600, 100, 16
_MOST_LANES, _MOST_FINDINGS = 8, 10
# Legible on light and dark pages alike.
_INK, _BLUE, _ORANGE, _RED = "#858b94", "#3d8bd4", "#e69f00", "#e5484d"


def still_text(analysis: Analysis) -> str:
    return "\n".join([_headline(analysis), *(" ".join(parts) for parts in _findings(analysis))])


def still_html(analysis: Analysis) -> str:
    """Plain HTML, which survives the sanitisers of GitHub and of untrusted notebooks."""
    picture = base64.b64encode(_picture(in_event_order(analysis)).encode()).decode()
    items = "".join(
        f"<li><b>{escape(label)}</b> {escape(text)}</li>" for label, text in _findings(analysis)
    )
    info = analysis.info
    # Nobody misses NumPy's arrays in a trace of a GPU.
    unmissed = None if info.lacks.keys() >= {GPU_ACTIVITY, DEVICE_MEMORY} else HOST_MEMORY
    lacks = {why: None for what, why in info.lacks.items() if what != unmissed}
    notes = " ".join([*lacks, *info.notes])
    return (
        f"<p><b>{escape(_headline(analysis))}</b></p>"
        f"{f'<ul>{items}</ul>' if items else '<p>No findings.</p>'}"
        f'<img alt="Memory and streams over time" src="data:image/svg+xml;base64,{picture}">'
        f"<p><small>A static picture. {escape(notes)}</small></p>"
    )


def _headline(analysis: Analysis) -> str:
    figures = analysis.summary()
    phrases: dict[str, Callable[[int], str]] = {
        "peak_used_bytes": lambda size: f"peak {format_bytes(size)} on the GPU",
        "peak_host_bytes": lambda size: f"peak {format_bytes(size)} in NumPy",
        "launches": lambda count: format_count(count, "launch", "launches"),
        "busy_ns": lambda busy: f"GPU busy {format_duration(busy)}",
        "assertions": lambda count: format_count(count, "failed assertion"),
    }
    parts = [phrase(figures[name]) for name, phrase in phrases.items() if figures[name]]
    return f"cudaviz: {', '.join(parts) or 'nothing recorded'}"


def _findings(analysis: Analysis) -> list[tuple[str, str]]:
    shown = []
    for row in findings(analysis).head(_MOST_FINDINGS).itertuples():
        where = "" if pd.isna(row.file) else f" at {place(analysis, row.file, row.line)}"
        shown.append((f"{row.severity!s}: {row.kind!s}{where}.", f"{row.message!s} {row.fix!s}"))
    if more := len(findings(analysis)) - len(shown):
        shown.append((f"And {more:,} more.", ""))
    return shown


class _Axis:
    """Maps a trace's times to the picture's columns."""

    def __init__(self, tables: Tables) -> None:
        times = [
            ints(tables.stored(frame), column)[known(tables.stored(frame), column)]
            for frame, column in (
                *((name, end) for name in ("launches", "copies") for end in ("start_ns", "end_ns")),
                ("allocator", "time_ns"),
                ("assertions", "time_ns"),
            )
        ]
        bounds = [int(bound) for part in times if len(part) for bound in (part.min(), part.max())]
        self.start_ns = min(bounds, default=0)
        self.span_ns = max(bounds, default=0) - self.start_ns

    def columns(self, times: Ints) -> Ints:
        # A margin on each side shows the level before the first change and after the last.
        scaled = (times - self.start_ns) * ((_COLUMNS - 13) / max(self.span_ns, 1)) + 6
        return scaled.clip(0, _COLUMNS - 1).astype(np.int64)


def _picture(tables: Tables) -> str:
    axis = _Axis(tables)
    lanes = _lanes(tables, axis)
    shapes = _memory(tables, axis)
    top = _MEMORY_HEIGHT + 16 if shapes else 4
    for label, marks in lanes:
        shapes.append(_text(label[:16], _LEFT - 8, top + 10))
        shapes += [f'<path fill="{fill}" d="{_bars(covered, top)}"/>' for fill, covered in marks]
        top += _LANE_HEIGHT
    if TIMES not in tables.info.lacks and axis.span_ns:
        shapes.append(_text(format_duration(axis.span_ns), _LEFT + _COLUMNS, top + 10))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _COLUMNS + 4}" '
        f'height="{top + 16}" font-family="sans-serif" font-size="11">{"".join(shapes)}</svg>'
    )


def _text(text: str, right: int, baseline: int) -> str:
    printable = escape("".join(filter(str.isprintable, text)))
    return f'<text x="{right}" y="{baseline}" text-anchor="end" fill="{_INK}">{printable}</text>'


def _memory(tables: Tables, axis: _Axis) -> list[str]:
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    columns = np.maximum.accumulate(axis.columns(ints(allocator, "time_ns")))
    firsts = np.searchsorted(columns, np.arange(_COLUMNS + 1))

    def peaks(level: str, memory: str = DEVICE) -> Ints:
        running = running_bytes(baseline, allocator, level, Pools(tables).arrays(memory))
        return np.maximum(np.maximum.reduceat(running, firsts[:-1]), running[firsts[1:]])

    used, reserved, label = peaks("block"), peaks("segment"), "GPU memory"
    if not (used.any() or reserved.any()):
        used, label = peaks("block", HOST), "NumPy memory"
    most = int(max(used.max(), reserved.max()))
    if most <= 0:
        return []
    floor = _MEMORY_HEIGHT + 6
    shapes = [_text(format_bytes(most), _LEFT - 8, 14), _text(label, _LEFT - 8, floor)]
    for sizes, style in ((reserved, f'"{_INK}" opacity=".3"'), (used, f'"{_BLUE}"')):
        heights = floor - np.ceil(sizes / most * _MEMORY_HEIGHT).astype(int)
        changes = np.flatnonzero(np.diff(heights, prepend=-1))
        steps = "".join(f"H{_LEFT + column}V{heights[column]}" for column in changes)
        shapes.append(
            f'<path fill={style} d="M{_LEFT} {floor}{steps}H{_LEFT + _COLUMNS}V{floor}"/>'
        )
    return shapes


def _lanes(tables: Tables, axis: _Axis) -> list[tuple[str, list[tuple[str, Ints]]]]:
    work = {_BLUE: tables.stored("launches"), _ORANGE: tables.stored("copies")}
    streams = np.unique(np.concatenate([pd.unique(ints(t, "stream", -1)) for t in work.values()]))
    names = {row["id"]: row["name"] for row in tables.stored("streams").to_pylist()}
    groups = [(names.get(s) or f"stream {s}", [s]) for s in streams.tolist()]
    if len(groups) > _MOST_LANES:
        rest = streams[_MOST_LANES - 1 :].tolist()
        groups[_MOST_LANES - 1 :] = [(f"{len(rest)} more streams", rest)]
    lanes = []
    for label, members in groups:
        marks = []
        for fill, rows in work.items():
            chosen = np.isin(ints(rows, "stream", -1), members) & known(rows, "end_ns")
            starts, ends = (axis.columns(ints(rows, end)[chosen]) for end in ("start_ns", "end_ns"))
            marks.append((fill, _covered(starts, ends)))
        lanes.append((label, marks))
    if (failures := tables.stored("assertions")).num_rows:
        failed = axis.columns(ints(failures, "time_ns"))
        lanes.append(("assertions", [(_RED, _covered((failed - 2).clip(0), failed))]))
    return lanes


def _covered(starts: Ints, ends: Ints) -> Ints:
    opened, closed = (np.bincount(at, minlength=_COLUMNS + 1) for at in (starts, ends + 1))
    return (np.cumsum(opened - closed) > 0).astype(np.int64)


def _bars(covered: Ints, top: int) -> str:
    edges = np.flatnonzero(np.diff(covered, prepend=0, append=0)).reshape(-1, 2)
    return "".join(f"M{_LEFT + a} {top}v12h{b - a}v-12" for a, b in edges)
