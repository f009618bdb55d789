"""What the figures share: the time axis, the frame around it, and safe text."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from plotly.graph_objects import Figure

from cudaviz.trace import caveats
from cudaviz.trace.info import TIMES
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables
from cudaviz.views.reduction import Axis

# Okabe and Ito's hues, which colour-blind people can tell apart.
BLUE, ORANGE, GREEN, PINK, RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"
GREY = "#8a919c"
# For bands and for GPUs. Red is left for what went wrong.
COLOURS = (BLUE, ORANGE, GREEN, "#56b4e9", "#9467bd", "#d9cf5a", "#8c6d31")

_UNITS = (("s", 10**9), ("ms", 10**6), ("µs", 10**3))
_ROW_PIXELS, _NOTE_LINE_PIXELS, _NOTE_WIDTH, _MOST_LINES_A_NOTE = 30, 16, 100, 4


def plain(text: object, most: int = 120) -> str:
    """Text that plotly shows as typed. It would act on tags, and on TeX between dollars."""
    text = " ".join(str(text).split())
    if len(text) > most:
        text = f"{text[: most - 1]}…"
    return html.escape(text, quote=False).replace("$", "&#36;")


def hover(*lines: object) -> str:
    return "<br>".join(plain(line) for line in lines if line)


class Canvas(Axis):
    """An empty figure over the whole time of a trace."""

    def __init__(self, tables: Tables, title: str) -> None:
        super().__init__(tables)
        self._tables = tables
        if TIMES in tables.info.lacks:
            axis_title, self.ns_per_unit = "allocator event", 1
        else:
            fitting = (unit for unit in _UNITS if self.span_ns >= 2 * unit[1])
            unit, self.ns_per_unit = next(fitting, _UNITS[-1])
            axis_title = f"time ({unit})"
        width = self.span_ns / self.ns_per_unit
        self.figure = Figure(
            layout=dict(
                title=dict(text=title, x=0.01, yref="container", y=1, pad_t=14, yanchor="top"),
                template="plotly_white",
                height=380,
                margin=dict(l=60, r=20, t=70, b=50),
                xaxis=dict(title=axis_title, range=[-width / 100, width * 1.01], zeroline=False),
                yaxis=dict(fixedrange=True, automargin=True, zeroline=False),
                legend=dict(orientation="h", x=1, xanchor="right", y=1, yanchor="bottom"),
                showlegend=True,
                hoverlabel=dict(align="left"),
            )
        )

    def x(self, times_ns: Any) -> NDArray[np.float64]:
        return np.asarray((np.asarray(times_ns, np.int64) - self.start_ns) / self.ns_per_unit)

    def place(self, file: Any, line: Any) -> str:
        """The name of a line of code, or nothing if it is unknown."""
        return "" if pd.isna(file) else place(self._tables, file, line)

    def name_rows(self, labels: Sequence[str]) -> None:
        """Label y = 0, 1, … from the top. Two rows may have one name, which categories cannot."""
        self.figure.update_layout(height=140 + _ROW_PIXELS * max(len(labels), 2))
        self.figure.update_yaxes(
            tickvals=list(range(len(labels))),
            ticktext=[plain(label, 40) for label in labels],
            range=[len(labels) - 0.5, -0.5],
            showgrid=False,
        )

    def mark(self, name: str, times_ns: Any, y: Any, hovers: Iterable[str], **marker: Any) -> None:
        """Marks for things that went wrong."""
        self.figure.add_scatter(
            name=name,
            x=self.x(times_ns),
            y=np.asarray(y),
            hovertext=list(hovers),
            hoverinfo="text",
            mode="markers",
            marker=dict(color=RED, **marker),
            cliponaxis=False,
        )

    def empty(self, reason: str) -> Figure:
        self.figure.update_layout(height=200, xaxis_visible=False, yaxis_visible=False)
        self._write(_wrapped(reason), x=0.5, y=0.5)
        return self.finish(said=reason)

    def finish(self, note: str = "", said: str = "") -> Figure:
        """The figure, with what it leaves out written underneath."""
        notes = [note, *(each for each in caveats.sentences(self._tables.info) if each != said)]
        if lines := [line for each in notes for line in _wrapped(each)]:
            layout, room = self.figure.layout, _NOTE_LINE_PIXELS * len(lines) + 8
            layout.height += room
            layout.margin.b += room
            where = dict(x=0, y=0, xanchor="left", yanchor="top", yshift=-50, align="left")
            self._write(lines, font_size=11, **where)
        return self.figure

    def _write(self, lines: list[str], **where: Any) -> None:
        self.figure.add_annotation(
            text=hover(*lines), xref="paper", yref="paper", showarrow=False, **where
        )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _NOTE_WIDTH, max_lines=_MOST_LINES_A_NOTE)
