"""A picture and the findings, for wherever the viewer cannot run."""

import base64
from collections.abc import Callable
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration, format_share
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.coverage import no_findings
from cudaviz.analysis.findings import findings
from cudaviz.analysis.gpu_figures import sentence_start
from cudaviz.trace import caveats
from cudaviz.trace.columns import Ints, ints, is_label
from cudaviz.trace.info import TIMES
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST
from cudaviz.trace.stacks import place
from cudaviz.views import kernel_lines
from cudaviz.views.html.page import prose, quoting
from cudaviz.views.reduction import Axis, stream_lanes
from cudaviz.views.text.summary import folded_remarks
from cudaviz.views.text.time import costliest_kernel_lines
from cudaviz.views.viewer.messages import in_event_order

_LEFT, _COLUMNS, _MEMORY_HEIGHT, _LANE_HEIGHT = 160, 600, 100, 16
_MOST_LANES, _MOST_GPUS, _MOST_FINDINGS = 8, 8, 10
# Legible on light and dark pages alike.
_INK, _BLUE, _ORANGE, _RED = "#858b94", "#3d8bd4", "#e69f00", "#e5484d"
_PINK = "#cc79a7"
_PART_COLOURS = dict(
    kernel=_BLUE,
    copy=_ORANGE,
    host="#c9b9a5",
    launch="#78e8d0",
    compile="#e6e070",
    allocate="#e8775a",
    start_up="#b978af",
    unknown=_INK,
)


def static_text(analysis: Analysis) -> str:
    found = [" ".join(parts) for parts in _findings(analysis)] or [no_findings(analysis)]
    time = analysis.headline.sentence if analysis.headline else None
    account = filter(None, (time, analysis.peak.sentence))
    lines = costliest_kernel_lines(analysis).splitlines()
    return "\n".join(
        [_key_figures(analysis), *_gpus(analysis), *account, *found, *lines, *_notes(analysis)]
    )


def static_html(analysis: Analysis) -> str:
    """Plain HTML, which survives the sanitisers of GitHub and of untrusted notebooks."""
    items = "".join(
        f"<li><b>{escape(label)}</b> {prose(text)}</li>" for label, text in _findings(analysis)
    )
    gpus = "".join(f"<br>{escape(line)}" for line in _gpus(analysis))
    notes, peak = " ".join(_notes(analysis)), analysis.peak.sentence
    return (
        f"{_account(analysis)}{f'<p>{quoting(peak)}</p>' if peak else ''}"
        f"<p><b>{escape(_key_figures(analysis))}</b>{gpus}</p>"
        f"{f'<ul>{items}</ul>' if items else f'<p>{prose(no_findings(analysis))}</p>'}"
        f"{_kernel_lines(analysis)}{_picture(in_event_order(analysis))}"
        f"<p><small>A static picture. {prose(notes)}</small></p>"
    )


def _kernel_lines(analysis: Analysis) -> str:
    items = []
    for line in kernel_lines.costliest(analysis):
        facts = ", ".join(filter(None, (line.where, line.time, line.stall)))
        source = line.source and f": <code>{escape(line.source)}</code>"
        items.append(
            f"<li><b>{line.share} of {escape(line.kernel)}</b>, {escape(facts)}{source}</li>"
        )
    return f"<p>{kernel_lines.TITLE}:</p><ul>{''.join(items)}</ul>" if items else ""


def _gpus(analysis: Analysis) -> list[str]:
    return [f"{sentence_start(gpu.name)}: {gpu.phrase}" for gpu in analysis.gpu_figures]


def _notes(analysis: Analysis) -> list[str]:
    return [*filter(None, [folded_remarks(analysis)]), *caveats.sentences(analysis.info)]


def _account(analysis: Analysis) -> str:
    if analysis.headline is None:
        return ""
    parts, shapes, left, label_left = analysis.headline.running, [], 0.0, 0
    for part, ns in parts.items():
        share, colour = ns / sum(parts.values()), _PART_COLOURS[part]
        width = share * (_LEFT + _COLUMNS)
        shapes.append(f'<path fill="{colour}" d="M{left:.1f} 0v14h{width:.1f}v-14"/>')
        left += width
        if share >= 0.005:
            label = f"{part.replace('_', ' ')} {format_share(share)}"
            shapes.append(f'<path fill="{colour}" d="M{label_left} 20v10h10v-10"/>')
            shapes.append(f'<text x="{label_left + 14}" y="29" fill="{_INK}">{label}</text>')
            label_left += 94
    bar = _image("Where the time went", shapes, 34)
    return f"<p>{quoting(analysis.headline.sentence)}</p><p>{bar}</p>"


def _image(title: str, shapes: list[str], height: int) -> str:
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _COLUMNS + 4}" '
        f'height="{height}" font-family="sans-serif" font-size="11">{"".join(shapes)}</svg>'
    )
    encoded = base64.b64encode(svg.encode()).decode()
    return f'<img alt="{title}" src="data:image/svg+xml;base64,{encoded}">'


def _key_figures(analysis: Analysis) -> str:
    figures, host = analysis.summary(), analysis.pools.host_libraries
    if not analysis.unfollowed.matters:
        figures["peak_unfollowed_bytes"] = None
    share = f" ({format_share(figures['busy_share'])})" if figures["busy_share"] else ""
    phrases: dict[str, Callable[[int], str]] = {
        "peak_used_bytes": lambda size: (
            f"peak {format_bytes(size)}{analysis.peak.where or ' on the GPU'}"
        ),
        "peak_unfollowed_bytes": lambda size: f"peak {format_bytes(size)} not followed",
        "peak_host_bytes": lambda size: f"peak {format_bytes(size)} in {host}",
        "launches": lambda count: format_count(count, "launch", "launches"),
        "busy_ns": lambda busy: f"GPU busy {format_duration(busy)}{share}",
        "assertions": lambda count: format_count(count, "failed assertion"),
    }
    parts = [phrase(figures[name]) for name, phrase in phrases.items() if figures[name]]
    nothing = "no allocation, launch or copy" if analysis.headline else "nothing recorded"
    return f"cudaviz: {', '.join(parts) or nothing}"


def _findings(analysis: Analysis) -> list[tuple[str, str]]:
    shown, found = [], findings(analysis).query("actionable")
    for row in found.head(_MOST_FINDINGS).itertuples():
        where = "" if pd.isna(row.file) else f" at {place(analysis, row.file, row.line)}"
        shown.append((f"{row.severity!s}: {row.kind!s}{where}.", f"{row.message!s} {row.fix!s}"))
    if more := len(found) - len(shown):
        shown.append((f"And {more:,} more.", ""))
    return shown


def _columns(axis: Axis, times: Ints) -> Ints:
    # A margin on each side shows the level before the first change and after the last.
    return axis.columns(times, _COLUMNS - 12) + 6


def _picture(analysis: Analysis) -> str:
    axis = Axis(analysis)
    shapes, top = _memories(analysis, axis)
    for label, marks in _lanes(analysis, axis):
        shapes.append(_text(label[:26], _LEFT - 8, top + 10))
        shapes += [f'<path fill="{fill}" d="{_bars(covered, top)}"/>' for fill, covered in marks]
        top += _LANE_HEIGHT
    if TIMES not in analysis.info.lacks and (duration_ns := analysis.summary()["duration_ns"]):
        length = format_duration(duration_ns)
        if analysis.info.dropped.until_ns is not None:
            length = f"the last {format_duration(axis.span_ns)} of {length}"
        shapes.append(_text(length, _LEFT + _COLUMNS, top + 10))
    return _image("Memory and streams over time", shapes, top + 16)


def _text(text: str, right: int, baseline: int, colour: str = _INK) -> str:
    printable = escape("".join(filter(str.isprintable, text)))
    return f'<text x="{right}" y="{baseline}" text-anchor="end" fill="{colour}">{printable}</text>'


class _Levels(NamedTuple):
    """The highest bytes in each column. `other` lies on top of all that is followed."""

    label: str
    used: Ints
    reserved: Ints
    other: Ints
    # The columns of a GPU's refused requests, where there are several GPUs.
    refusals: Ints

    @property
    def most(self) -> int:
        return int(max(self.used.max(), self.reserved.max(), self.other.max()))


def _memories(analysis: Analysis, axis: Axis) -> tuple[list[str], int]:
    """A chart for each GPU, all to one scale, and where the next thing goes."""
    charts = [each for gpu in analysis.of_each_gpu() if (each := _levels(gpu, axis)).most > 0]
    if not charts and analysis.gpus.are_several:
        charts = [each for each in [_levels(analysis, axis)] if each.most > 0]
    ranked = sorted(charts, key=lambda each: (not len(each.refusals), -each.most))[:_MOST_GPUS]
    height, shapes, top = _MEMORY_HEIGHT if len(charts) == 1 else _MEMORY_HEIGHT // 2, [], 6
    for levels in (each for each in charts if any(each is other for other in ranked)):
        shapes += _memory(levels, max(each.most for each in ranked), top, height)
        top += height + (10 if len(charts) == 1 else 18)
    if more := len(charts) - len(ranked):
        shapes.append(_text(f"and {format_count(more, 'more GPU')}", _LEFT - 8, top + 8))
        top += _LANE_HEIGHT
    return shapes, top if shapes else 4


def _levels(analysis: Analysis, axis: Axis) -> _Levels:
    baseline, allocator = analysis.stored("baseline"), analysis.stored("allocator")
    columns = np.maximum.accumulate(_columns(axis, ints(allocator, "time_ns")))
    firsts = np.searchsorted(columns, np.arange(_COLUMNS + 1))

    def reduced(running: Ints) -> Ints:
        return np.maximum(np.maximum.reduceat(running, firsts[:-1]), running[firsts[1:]])

    def peaks(level: str, memory: str = DEVICE) -> Ints:
        return reduced(running_bytes(baseline, allocator, level, analysis.pools.arrays(memory)))

    used, reserved, label = peaks("block"), peaks("segment"), analysis.gpu_name or "GPU memory"
    other = reduced(analysis.unfollowed.levels) * analysis.unfollowed.matters
    if not (used.any() or reserved.any() or other.any() or analysis.gpu_name):
        used, label = peaks("block", HOST), f"{analysis.pools.host_libraries} memory"
    other = (other + np.maximum(used, reserved)) * other.any()
    refusals = columns[is_label(allocator, "action", "oom") & bool(analysis.gpu_name)]
    return _Levels(label, used, reserved, other, np.unique(refusals))


def _memory(levels: _Levels, most: int, top: int, height: int) -> list[str]:
    floor, right = top + height, _LEFT - 8
    shapes = [
        _text(format_bytes(levels.most), right, top + 8),
        _text(levels.label[:26], right, floor),
    ]
    layers = [(levels.reserved, f'"{_INK}" opacity=".3"'), (levels.used, f'"{_BLUE}"')]
    if levels.other.any():
        layers.insert(0, (levels.other, f'"{_PINK}" opacity=".6"'))
        shapes.append(_text("not followed", right, top + height // 2 + 10, _PINK))
    for sizes, style in layers:
        heights = floor - np.ceil(sizes / most * height).astype(int)
        changes = np.flatnonzero(np.diff(heights, prepend=-1))
        steps = "".join(f"H{_LEFT + column}V{heights[column]}" for column in changes)
        shapes.append(
            f'<path fill={style} d="M{_LEFT} {floor}{steps}H{_LEFT + _COLUMNS}V{floor}"/>'
        )
    if len(levels.refusals):
        marks = "".join(
            f"M{_LEFT + column} {top}v{height}h2v-{height}" for column in levels.refusals
        )
        shapes.append(f'<path fill="{_RED}" d="{marks}"/>')
        shapes.append(_text("out of memory", right, top + height // 2 - 2, _RED))
    return shapes


def _lanes(analysis: Analysis, axis: Axis) -> list[tuple[str, list[tuple[str, Ints]]]]:
    work = analysis.work
    lane_of, labels = stream_lanes(analysis, work.stream, work.end - work.start, _MOST_LANES)
    starts, ends = _columns(axis, work.start), _columns(axis, work.end)
    is_kernel = np.arange(len(work)) < work.kernels
    lanes = []
    for lane, label in enumerate(labels):
        kinds = ((_BLUE, is_kernel & (lane_of == lane)), (_ORANGE, ~is_kernel & (lane_of == lane)))
        lanes.append((label, [(fill, _covered(starts[own], ends[own])) for fill, own in kinds]))
    checks = analysis.stored("checks")
    checks = checks.filter(~is_label(checks, "severity", "info"))
    for label, failures in (
        ("assertions", analysis.stored("assertions")),
        ("refused launches", analysis.stored("refused_launches")),
        ("checks", checks),
    ):
        if failures.num_rows:
            failed = _columns(axis, ints(failures, "time_ns"))
            lanes.append((label, [(_RED, _covered(failed - 2, failed))]))
    return lanes


def _covered(starts: Ints, ends: Ints) -> Ints:
    opened, closed = (np.bincount(at, minlength=_COLUMNS + 1) for at in (starts, ends + 1))
    return (np.cumsum(opened - closed) > 0).astype(np.int64)


def _bars(covered: Ints, top: int) -> str:
    edges = np.flatnonzero(np.diff(covered, prepend=0, append=0)).reshape(-1, 2)
    return "".join(f"M{_LEFT + a} {top}v12h{b - a}v-12" for a, b in edges)
