"""Notebook cells run under made-up file names. This gives them the names that the user sees."""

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


def file_rows(files: Iterable[str]) -> list[dict[str, Any]]:
    """The `files` rows for those of `files` that are cells."""
    counts = ((file, _execution_count(file)) for file in files)
    return [
        dict(file=file, label=f"In[{number}]", cell_id=ids.get(number))
        for file, number in counts
        if number is not None
    ]


def _counts_by_file() -> dict[str, int]:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return getattr(getattr(get_shell(), "compile", None), "_filename_map", counts)


def _execution_count(file: str) -> int | None:
    if match := _TERMINAL_NAME.match(file):
        return int(match[1])
    return _counts_by_file().get(file)
