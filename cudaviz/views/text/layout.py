"""Paragraphs, tables and a spinner for a terminal. A trace's own text cannot move its cursor.

rich is imported where it is used, which keeps it out of `import cudaviz` and `record()`.
"""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_NARROWEST, _WIDEST = 60, 120
_GAP = 2


def _width() -> int:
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
        _width(),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], align: str, indent: int = 2) -> str:
    """`align` has "<" or ">" for each column. The last column wraps to fit."""
    cells = [[printable(cell) for cell in row] for row in rows]
    taken = sum(max(map(len, column)) + _GAP for column in [*zip(*cells, strict=True)][:-1])
    return textwrap.indent(grid(cells, align, max(_width() - indent - taken, 30)), " " * indent)


def grid(rows: Sequence[Sequence[str]], align: str, room: int | None = None) -> str:
    """Printable cells, which may have several lines. Only the last column wraps, past `room`."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(justify="left" if side == "<" else "right") for side in align]
    columns[-1].max_width, columns[-1].overflow = room, "fold"
    layout = Table.grid(*columns, padding=(0, _GAP))
    for row in rows:
        layout.add_row(*row)
    # With the terminal's own size, rich would squeeze the columns. A cell is never markup.
    console = Console(width=sys.maxsize, height=1, markup=False, emoji=False)
    lines = console.render_lines(layout, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Show `activity` and the time so far while the block runs. Logs and pipes get nothing."""
    if sys.stderr.closed or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    spinner = Progress(
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        # What a recorded program's threads still print stays as it is, on its own stream.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    spinner.add_task(printable(activity))
    with spinner:
        # A signal that ends the process would leave the cursor hidden.
        spinner.console.show_cursor()
        yield
