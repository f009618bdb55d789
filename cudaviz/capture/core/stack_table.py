"""Whose code a file holds, and the text of lines that only Python knows."""

import linecache
import os
import sysconfig
from collections.abc import Iterable

from cudaviz import _version
from cudaviz.capture.core import cells
from cudaviz.trace.columns import Row
from cudaviz.trace.stacks import Frame

PACKAGE = os.path.dirname(_version.__file__) + os.sep
# The front ends run the user's code, so work below their frames is not cudaviz's own.
_CALLERS = (PACKAGE + "frontends" + os.sep,)
# Nor is work below these, which are left out of an event's stack all the same.
_GO_BETWEENS = tuple(
    f"{PACKAGE}capture/{module}.py"
    for module in ("core/patching", "core/compiles", "sources/timers", "sources/numba")
)

_NOT_THE_USERS = (
    PACKAGE,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")),
)
# As `_native.start` takes them.
FOLDERS = (
    PACKAGE,
    (*_CALLERS, PACKAGE + "__main__.py"),
    _GO_BETWEENS,
    (*_NOT_THE_USERS, "<frozen ", "<built-in", "<eval_with_key>"),
)
# As in native/decoding/places.cpp.
_MAX_SOURCE_CHARACTERS, _MAX_TEXT_BYTES = 500, 200_000


def source_rows(places: Iterable[tuple[str, int]]) -> list[Row]:
    """The `sources` rows for lines of code that this process can see."""
    rows = []
    for file, line in places:
        if text := cells.line_text(file, line)[:_MAX_SOURCE_CHARACTERS]:
            rows.append(dict(file=file, line=line, text=text.encode(errors="replace").decode()))
    return rows


def text_rows(files: Iterable[str]) -> list[Row]:
    """The `texts` rows for cells and files that this process can see."""
    rows = []
    for file in files:
        text = (cells.text(file) or "".join(linecache.getlines(file))).encode(errors="replace")
        if 0 < len(text) <= _MAX_TEXT_BYTES:
            rows.append(dict(file=file, text=text.decode()))
    return rows


def format_frames(frames: Iterable[Frame]) -> str:
    """Frames as a traceback shows them, in the order given."""
    lines = []
    for file, line, function in frames:
        lines.append(f"  {cells.label(file) or file}, line {line}, in {function}")
        if text := cells.line_text(file, line).strip():
            lines.append(f"    {text}")
    return "\n".join(lines)
