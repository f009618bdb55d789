"""Notebook cells run under made-up file names. This gives them the names that the user sees."""

import linecache
import re
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

_TERMINAL_NAME = re.compile(r"<ipython-input-(\d+)-")


class Cell(NamedTuple):
    """One text of one cell, with the execution count of its latest run."""

    number: int
    text: str
    # Only some front ends send it.
    id: str | None


# By file. The magics fill it in, and of earlier cells there is only what IPython has kept.
known: dict[str, Cell] = {}
# When the latest runs began. By these a recording tells which run made an older block.
starts_ns: deque[int] = deque(maxlen=200)


def label(file: str) -> str | None:
    """For example `In[3]`; None for an ordinary file."""
    number = _execution_count(file)
    return None if number is None else f"In[{number}]"


def text(file: str) -> str | None:
    """The cell as the user wrote it, whose line N is line N of `file`. None if it is no cell."""
    if cell := known.get(file):
        return cell.text
    number = _execution_count(file)
    return None if number is None else _text_from_history(file, number)


def line_text(file: str, line: int) -> str:
    """A line of any file. In a cell, a magic stays as it was written."""
    if (whole := text(file)) is None:
        return linecache.getline(file, line).rstrip()
    return "".join(whole.split("\n")[line - 1 : line]).rstrip()


def file_rows(files: Iterable[str]) -> list[dict[str, Any]]:
    """The `files` rows for those of `files` that are cells."""
    return [
        dict(file=file, label=name, cell_id=known[file].id if file in known else None)
        for file in files
        if (name := label(file))
    ]


def _text_from_history(file: str, number: int) -> str | None:
    """IPython may have dropped lines of the cell. Then what it compiled is the better text."""
    compiled = "".join(linecache.getlines(file)).rstrip()
    history = getattr(shell(), "history_manager", None)
    if history and history.input_hist_parsed[number : number + 1] == [compiled]:
        written: str = history.input_hist_raw[number].rstrip()
        for each in (written, re.sub(r"\A\s*\n", "", written)):
            if each.count("\n") == compiled.count("\n") or each.startswith("%%"):
                return each
    return compiled or None


def shell() -> Any:
    """The running IPython shell, or None."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _execution_count(file: str) -> int | None:
    if cell := known.get(file):
        return cell.number
    if match := _TERMINAL_NAME.match(file):
        return int(match[1])
    counts: dict[str, int] = getattr(getattr(shell(), "compile", None), "_filename_map", {})
    return counts.get(file)
