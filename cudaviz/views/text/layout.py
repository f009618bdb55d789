"""Paragraphs and tables for a terminal. A trace's own text cannot move its cursor."""

import shutil
import textwrap
from collections.abc import Sequence

_NARROWEST, _WIDEST = 60, 120
_GAP = "  "


def width() -> int:
    return min(max(shutil.get_terminal_size((100, 24)).columns, _NARROWEST), _WIDEST)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return printable_path(" ".join(text.split()))


def printable_path(path: object) -> str:
    """With control characters spelled out, and every space kept."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(path))


def paragraph(text: str, indent: int = 0, hanging: int = 0) -> str:
    return textwrap.fill(
        printable(text),
        width(),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )


def shortened(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def table(rows: Sequence[Sequence[str]], align: str, indent: int = 2) -> str:
    """`align` has "<" or ">" for each column. The last column is cut to fit."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = max(width() - indent - sum(widths[:-1]) - len(_GAP) * (len(widths) - 1), 30)
    lines = []
    for row in cells:
        fitted = zip([*row[:-1], shortened(row[-1], room)], align, widths, strict=True)
        padded = (f"{cell:{side}{size}}" for cell, side, size in fitted)
        lines.append((" " * indent + _GAP.join(padded)).rstrip())
    return "\n".join(lines)
