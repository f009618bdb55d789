"""Has IPython compile each cell, and what its magics run, under that cell's file and lines.

Left alone, it gives two cells of one text the same file, drops leading blank lines, and compiles
the code of `%time` and its like as nameless files that count from 1.
"""

import ast
import linecache
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from traceback import StackSummary
from types import FrameType
from typing import Any, NamedTuple

from IPython.core.magics.execution import ExecutionMagics

from cudaviz.capture import _native
from cudaviz.capture.core import cells, lifecycle
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.stack_table import PACKAGE

_NAMELESS = ("<timed exec>", "<timed eval>", "<magic-timeit>")
_IS_PLACED = "cudaviz_is_placed"


class Body(str):
    """A cell magic's body as Python, with each line where it is in the cell that has `file`."""

    file: str


class MagicCall(NamedTuple):
    name: str
    file: str
    line: int
    # Of the calling statement's code.
    flags: int


class CellFiles:
    def __init__(self, shell: Any) -> None:
        self._cell_id: str | None = None
        self._files: dict[tuple[str, str], str] = {}
        self._undo = ExitStack()
        for owner, name, wrapper in (
            (shell, "transform_cell", _transform),
            (shell.compile, "get_code_name", self._name),
            (shell.compile, "cache", self._cache),
            (shell.compile, "ast_parse", _parse),
            (type(shell.compile), "__call__", _compile),
            (ExecutionMagics, "_run_with_profiler", _profile),
            (type(shell.SyntaxTB), "structured_traceback", _without_our_frames),
        ):
            self._undo.callback(wrap_function(owner, name, wrapper))
        shell.events.register("pre_run_cell", self._take_id)
        self._undo.callback(shell.events.unregister, "pre_run_cell", self._take_id)

    def close(self) -> None:
        self._undo.close()

    def _take_id(self, info: Any = None) -> None:
        self._cell_id = getattr(info, "cell_id", None) or None

    def _name(self, original: Callable[..., str], text: str, *rest: Any) -> str:
        """One file for each text of each cell."""
        usual = original(text, *rest)
        if self._cell_id and (file := self._files.get((self._cell_id, text))):
            return file
        if usual.startswith("<"):
            return usual
        # The debugger knows a cell by the hash in its path, so a twin only spells that path anew.
        above = os.path.dirname(os.path.dirname(usual))
        rest_of_path = usual.removeprefix(above).lstrip("/")
        spellings = (os.path.join(above, "./" * dots + rest_of_path) for dots in count())
        return next(
            file
            for file in spellings
            if (cell := cells.known.get(file)) is None or cell[1:] == (text, self._cell_id)
        )

    def _cache(
        self, original: Callable[..., str], source: str, number: int = 0, raw_code: Any = None
    ) -> str:
        if isinstance(source, Body):
            return source.file
        file, text = original(source, number, raw_code), raw_code or source
        cell_id, self._cell_id = self._cell_id, None
        cells.known[file] = cells.Cell(number, text, cell_id)
        if cell_id:
            self._files[cell_id, text] = file
        # A recording asks for a file's name only once, and each run gives the cell a new one.
        if lifecycle.current():
            _native.emit({"files": cells.file_rows([file])})
        return file


def magic_call() -> MagicCall | None:
    """The magic that the innermost running line of a cell has called, if it has."""
    frame: FrameType = sys._getframe()
    while (caller := frame.f_back) is not None:
        code = caller.f_code
        if cells.label(code.co_filename):
            if frame.f_code.co_name not in ("run_line_magic", "run_cell_magic"):
                return None
            name = frame.f_locals.get("magic_name", "")
            return MagicCall(name, code.co_filename, caller.f_lineno, code.co_flags)
        frame = caller
    return None


def _transform(original: Callable[[str], str], raw_cell: str) -> str:
    python, call = original(raw_cell), magic_call()
    if call is None or (above := _lines_above(raw_cell, call)) is None:
        return _aligned(python, raw_cell)
    body = Body("\n" * len(above) + _aligned(python, raw_cell))
    body.file = call.file
    # For tracebacks and `inspect`, which take it for Python.
    lines = [f"# {line}" * bool(line.strip()) for line in above] + body.split("\n")[len(above) : -1]
    # IPython 7 puts its own copy back before each traceback.
    for cache in (linecache.cache, getattr(linecache, "_ipython_cache", {})):
        cache[call.file] = len(body), None, [line + "\n" for line in lines], call.file
    return body


def _lines_above(code: str, call: MagicCall) -> list[str] | None:
    """The cell's lines before `code`, if that is the magic's body. `%%prun` adds its own line."""
    lines, given = ((text or "").rstrip().split("\n") for text in (cells.text(call.file), code))
    body = [line.strip() for line in lines[call.line :]]
    is_cell_magic = "".join(lines[call.line - 1 : call.line]).lstrip().startswith("%%")
    if is_cell_magic and [line.strip() for line in given[-len(body) :]] == body:
        return lines[: -len(given)]
    return None


def _aligned(python: str, written: str) -> str:
    """`python`, with blank lines for those of `written` that IPython has dropped or joined."""
    lines = written.split("\n")
    dropped = _leading_blank_lines(written) - _leading_blank_lines(python)
    aligned = [""] * dropped
    for line in python.split("\n"):
        own = lines[len(aligned) : len(aligned) + 1]
        aligned.append(line)
        if "get_ipython()" in line and "get_ipython()" not in "".join(own):
            while len(aligned) < len(lines) and lines[len(aligned) - 1].endswith("\\"):
                aligned.append("")
    return "\n".join(aligned)


def _leading_blank_lines(text: str) -> int:
    return text.count("\n", 0, len(text) - len(text.lstrip()))


def _parse(
    original: Callable[..., ast.AST], source: str, filename: str = "<unknown>", symbol: str = "exec"
) -> ast.AST:
    if not isinstance(source, Body):
        if re.fullmatch(r"(async +)?def .*\n?", source) and (call := magic_call()):
            _stand_in_for_call(source, call)
        return original(source, filename, symbol)
    tree = original(source, source.file, symbol)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            setattr(node, _IS_PLACED, True)
    return tree


def _stand_in_for_call(definition: str, call: MagicCall) -> None:
    """At the call of a line magic, `inspect` would search upwards and give another function."""
    lines = linecache.getlines(call.file)
    if call.line <= len(lines):
        written = lines[call.line - 1]
        lines[call.line - 1] = written.removesuffix(written.lstrip()) + definition


def _compile(
    original: Callable[..., Any], compiler: Any, source: Any, filename: str, *args: Any, **kw: Any
) -> Any:
    if filename in _NAMELESS and isinstance(source, ast.AST) and (call := magic_call()):
        filename = call.file
        # A line magic's code, and the loop that `%timeit` adds, belong to the magic's own line.
        for node in ast.walk(source):
            if hasattr(node, "lineno") and not hasattr(node, _IS_PLACED):
                place = dict(lineno=call.line, end_lineno=call.line, col_offset=0, end_col_offset=0)
                vars(node).update(place)
    return original(compiler, source, filename, *args, **kw)


def _profile(original: Callable[..., Any], magics: Any, code: Any, *rest: Any) -> Any:
    __tracebackhide__ = True
    if (call := magic_call()) and call.name == "prun":
        compiler = magics.shell.compile
        code = compiler(compiler.ast_parse(code), _NAMELESS[0], "exec")
    return original(magics, code, *rest)


def _without_our_frames(
    original: Callable[..., Any], shower: Any, kind: Any, error: Any, *rest: Any, **kw: Any
) -> Any:
    """For a syntax error IPython shows a plain list of frames, and ignores `__tracebackhide__`."""
    if rest and isinstance(rest[0], StackSummary):
        rest = ([frame for frame in rest[0] if not frame.filename.startswith(PACKAGE)], *rest[1:])
    return original(shower, kind, error, *rest, **kw)
