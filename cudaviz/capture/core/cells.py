"""Notebook cells run under made-up file names. This gives them the names that the user sees."""

import linecache
import re
import sys
from collections.abc import Iterable
from typing import Any

_TERMINAL_NAME = re.compile(r"<ipython-input-(\d+)-")

# The notebook's id of each cell that has run, by execution count. The magics fill it in.
ids: dict[int, str] = {}
# The execution count of each cell's file. The magics fill it in, as IPython 7 keeps no such map.
counts: dict[str, int] = {}


def label(file: str) -> str | None:
    """For example `In[3]`; None for an ordinary file."""
    number = _execution_count(file)
    return None if number is None else f"In[{number}]"


def text(file: str) -> str | None:
    """The cell as the user wrote it, whose line N is line N of `file`. None if it is no cell."""
    number = _execution_count(file)
    return None if number is None else _text_from_history(file, number)


def file_rows(files: Iterable[str]) -> list[dict[str, Any]]:
    """The `files` rows for those of `files` that are cells."""
    counts = ((file, _execution_count(file)) for file in files)
    return [
        dict(file=file, label=f"In[{number}]", cell_id=ids.get(number))
        for file, number in counts
        if number is not None
    ]


def _text_from_history(file: str, number: int) -> str | None:
    """IPython may have dropped lines of the cell. Then what it compiled is the better text."""
    compiled = "".join(linecache.getlines(file)).rstrip()
    history = getattr(_shell(), "history_manager", None)
    if history and history.input_hist_parsed[number : number + 1] == [compiled]:
        written: str = history.input_hist_raw[number].rstrip()
        for each in (written, re.sub(r"\A\s*\n", "", written)):
            if each.count("\n") == compiled.count("\n") or each.startswith("%%"):
                return each
    return compiled or None


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _counts_by_file() -> dict[str, int]:
    return getattr(getattr(_shell(), "compile", None), "_filename_map", counts)


def _execution_count(file: str) -> int | None:
    if match := _TERMINAL_NAME.match(file):
        return int(match[1])
    return _counts_by_file().get(file)
