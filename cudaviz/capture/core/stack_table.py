"""Turns the frames that the native recorder interned into stacks, source lines and file labels."""

import linecache
import os
import sysconfig
from collections.abc import Iterable, Iterator
from typing import Any

from cudaviz import _version
from cudaviz.capture.core import cells
from cudaviz.trace.columns import Rows
from cudaviz.trace.stacks import Frame, looks_like_user_file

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
    (*_NOT_THE_USERS, "<frozen "),
)
_CHILD_STARTERS = ("multiprocessing/spawn.py", "multiprocessing/forkserver.py")
_MAX_SOURCE_CHARACTERS = 500


class StackTable:
    """Every stack seen since the recorder started."""

    def __init__(self) -> None:
        # Folders whose code counts as the user's although it is installed.
        self.user_folders: tuple[str, ...] = ()
        self._nodes: list[tuple[int, int, Frame]] = []  # parent, site, frame; the id is index + 1
        self._function_lines: list[int] = []
        self._places: dict[tuple[str, int], None] = {}
        self._is_users: dict[str, bool] = {}

    def add(self, frames: list[tuple[int, str, int, str, int]]) -> dict[str, Rows]:
        """Take in new frames, and return the rows that describe them."""
        first, places = len(self._nodes), []
        for parent, file, line, function, function_line in frames:
            self._function_lines.append(function_line)
            site = self._nodes[parent - 1][1] if parent else 0
            # multiprocessing starts a child with `python -c`, which is not the user's doing.
            if (
                site
                and file.endswith(_CHILD_STARTERS)
                and self._nodes[site - 1][2].file == "<string>"
            ):
                site = 0
            if self._is_user_file(file) and not self._is_generated(parent, site, file, function):
                site = len(self._nodes) + 1
                if (file, line) not in self._places:
                    self._places[file, line] = None
                    places.append((file, line))
            self._nodes.append((parent, site, Frame(file, line, function)))
        return {"stacks": self._stack_rows(first), **describe_places(places)} if frames else {}

    def all_rows(self) -> dict[str, Rows]:
        return {"stacks": self._stack_rows(0), **describe_places(self._places)}

    def user_frames(self, stack_id: int | None) -> Iterator[Frame]:
        """The user's frames in a stack, innermost first."""
        while stack_id and (site := self._nodes[stack_id - 1][1]):
            stack_id, _, frame = self._nodes[site - 1]
            yield frame

    def _is_generated(self, parent: int, site: int, file: str, function: str) -> bool:
        """Libraries make code from strings, such as a dataclass's methods."""
        if file != "<string>" or not site or self._nodes[site - 1][2].file == file:
            return False
        return parent != site or function.startswith("__") or function == "<lambda>"

    def _is_user_file(self, file: str) -> bool:
        if file not in self._is_users:
            self._is_users[file] = file.startswith(self.user_folders) or (
                looks_like_user_file(file) and not file.startswith(_NOT_THE_USERS)
            )
        return self._is_users[file]

    def _stack_rows(self, first: int) -> dict[str, Any]:
        nodes = self._nodes[first:]
        return {
            "id": list(range(first + 1, len(self._nodes) + 1)),
            "parent": [parent or None for parent, _, _ in nodes],
            "site": [site or None for _, site, _ in nodes],
            "file": [frame.file for _, _, frame in nodes],
            "line": [frame.line if frame.line >= 0 else None for _, _, frame in nodes],
            "function": [frame.function for _, _, frame in nodes],
            "function_line": self._function_lines[first:],
        }


def describe_places(places: Iterable[tuple[str, int]]) -> dict[str, Rows]:
    """The `sources` and `files` rows for lines of code that this process can see."""
    sources = []
    files: dict[str, None] = {}
    for file, line in places:
        files[file] = None
        if text := linecache.getline(file, line).rstrip()[:_MAX_SOURCE_CHARACTERS]:
            sources.append(dict(file=file, line=line, text=text.encode(errors="replace").decode()))
    return {"sources": sources, "files": cells.file_rows(files)}


def format_frames(frames: Iterable[Frame]) -> str:
    """Frames as a traceback shows them, in the order given."""
    lines = []
    for file, line, function in frames:
        lines.append(f"  {cells.label(file) or file}, line {line}, in {function}")
        if text := linecache.getline(file, line).strip():
            lines.append(f"    {text}")
    return "\n".join(lines)
