"""Telling when two stacks are the same statement of the user's, run again."""

import re
from typing import Any, NamedTuple

import numpy as np

from cudaviz.trace.columns import Ints
from cudaviz.trace.stacks import source_lines
from cudaviz.trace.tables import Tables

_CELL_FILE = re.compile(r"^<ipython-input-|[/\\]ipykernel_\d+[/\\]|[/\\]ipython-input-")
_CONSTRUCTOR = re.compile(r"_*(post_)?(init|initiali[sz]e|build|setup|reset_parameters)(_|$)")
_JOINING_CALL = re.compile(
    r"\b(concatenate|concat|cat|[vhd]stack|(np|cp|xp|numpy|cupy)\.append)\(|\.[rc]_\["
)
_ASSIGNMENT = re.compile(r"\s*(?:\w+\.)*(?P<name>\w+)(?:\[[^=]*\])?\s*=(?P<value>[^=].*)")
_CALL = re.compile(r"(\w*)\(")
_CONVERTERS = {"astype", "asarray", "ascontiguousarray", "to", "cuda", "half"}
_NUMBER = re.compile(r"(?<![\w.])\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?")
_CREATING_CALL = re.compile(
    r"(rand|normal|uniform|sample|init|ones|zeros|empty|full|eye|arange|linspace|load|read|array"
    r"|from)[\w.]*\("
)
_FFT_FILE = re.compile(r"(^|cupy/fft/|cupyx/scipy/fft(pack)?/)_fft\.py$")
_JOINING_FUNCTIONS = ("concatenate", "append", "vstack", "hstack", "dstack")


class Traits(NamedTuple):
    """Numbers that are equal for stacks that are alike in one way, and -1 where none applies."""

    # All frames are the same lines.
    path: int = -1
    # The user's frames are the same lines.
    statement: int = -1
    # The user's innermost frame is the same line.
    line: int = -1
    # The file of the cell that is running, which some shells name anew for each run.
    cell_file: int = -1
    # The path of the outermost frame that, by its name, builds something.
    constructor: int = -1
    constructor_is_users: bool = False
    # 1 if the statement makes one array of several.
    joins: int = 0
    # 1 if its text is a whole assignment that does not read the name it assigns.
    ignores_target: int = 0
    # 1 if the statement's text shows that it makes a new array, or only converts one.
    creates: int = 0
    converts: int = 0
    # 1 if the statement's text shows that it only works on arrays that were there.
    computes: int = 0
    # 1 if the innermost frame is in CuPy's FFT code.
    transforms: int = 0


class Statements:
    """The traits of stacks. A cell's lines are told by their text, as a rerun renames its file."""

    def __init__(self, tables: Tables) -> None:
        self._texts = source_lines(tables)
        self._cell_ids = {row["file"]: row["cell_id"] for row in tables.stored("files").to_pylist()}
        self._wordings: dict[object, str] = {}
        self._numbers: dict[object, int] = {}
        traits: dict[int, Traits] = {}
        # Callers are interned before their callees.
        for frame in tables.stored("stacks").sort_by("id").to_pylist():
            traits[frame["id"]] = self._called_from(traits.get(frame["parent"], Traits()), frame)
        self._rows = np.full(max(traits, default=0) + 2, -1)
        self._rows[list(traits)] = np.arange(len(traits))
        self._traits = np.array([*traits.values(), Traits()], dtype=np.int32)

    def trait(self, name: str, stack_ids: Ints) -> Ints:
        """One of `Traits` for each stack. An unknown stack has the default."""
        by_id = self._traits[self._rows, Traits._fields.index(name)]
        found: Ints = by_id[np.minimum(stack_ids, len(by_id) - 1)]
        return found

    def _called_from(self, caller: Traits, frame: dict[str, Any]) -> Traits:
        file, line, function = frame["file"], frame["line"], frame["function"] or ""
        key: tuple[object, ...] = (file, line)
        if is_users := frame["site"] == frame["id"]:
            if not caller.constructor_is_users:
                # A library that calls the user's code, as multiprocessing does, builds none of it.
                caller = caller._replace(constructor=-1)
            text = self._texts.get((file, line))
            if file in self._cell_ids or _CELL_FILE.search(file or ""):
                if function.startswith(("<module>", "<cell line: ")):
                    # What called the shell is no part of the user's statement.
                    caller, function = Traits(cell_file=self._number(file)), "<module>"
                key = key if text is None else (function, self._wording(file, line, text))
            caller = caller._replace(
                statement=self._number(("statement", caller.statement, key)),
                line=self._number(key),
                **_traits_of_text(text),
            )
        elif function in _JOINING_FUNCTIONS:
            caller = caller._replace(joins=1)
        if caller.constructor < 0 and _CONSTRUCTOR.match(function):
            caller = caller._replace(
                constructor=self._number((caller.path, function)), constructor_is_users=is_users
            )
        return caller._replace(
            path=self._number(("path", caller.path, key)),
            transforms=_FFT_FILE.search(file or "") is not None,
        )

    def _wording(self, file: str, line: int, text: str) -> str:
        """A line of a cell that was run again with other numbers in it keeps its first text."""
        if (cell_id := self._cell_ids.get(file)) is None:
            return text.strip()
        return self._wordings.setdefault((cell_id, line, _NUMBER.sub("", text)), text.strip())

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _traits_of_text(text: str | None) -> dict[str, Any]:
    code = text or ""
    creates = _CREATING_CALL.search(code) is not None
    calls = set(_CALL.findall(code)) - {"append"}
    return dict(
        joins=_JOINING_CALL.search(code) is not None,
        ignores_target=_ignores_its_target(code),
        creates=creates,
        converts=bool(calls) and calls <= _CONVERTERS,
        computes=text is not None and not creates,
    )


def _ignores_its_target(code: str) -> bool:
    assignment = _ASSIGNMENT.match(code)
    if assignment is None or sum(map(code.count, "([")) != sum(map(code.count, ")]")):
        return False
    return assignment["name"] not in re.findall(r"\w+", assignment["value"])
