"""Telling when two stacks are the same statement of the user's, run again."""

import re
from typing import NamedTuple

import numpy as np

from cudaviz.trace.columns import Ints, Mask
from cudaviz.trace.stacks import source_lines
from cudaviz.trace.tables import Tables

_CELL_FILE = re.compile(r"^<ipython-input-|[/\\]ipykernel_\d+[/\\]|[/\\]ipython-input-")
_CONSTRUCTORS = ("__init__", "__post_init__")


class Traits(NamedTuple):
    # The same for stacks whose frames of the user's are the same lines. -1 if there are none.
    statement: int = -1
    # The same for stacks whose innermost frame of the user's is the same line.
    line: int = -1
    # The file of the cell that is running, which some shells name anew for each run.
    cell_file: int = -1
    in_constructor: bool = False


class Statements:
    """The traits of stacks. A cell's lines are told by their text, as a rerun renames its file."""

    def __init__(self, tables: Tables) -> None:
        texts = source_lines(tables)
        labelled = set(tables.stored("files")["file"].to_pylist())
        frames = tables.stored("stacks").sort_by("id").to_pylist()
        numbers: dict[object, int] = {}
        traits: dict[int | None, Traits] = {}
        # Callers are interned before their callees.
        for frame in frames:
            found = traits.get(frame["parent"], Traits())
            if frame["function"] in _CONSTRUCTORS:
                found = found._replace(in_constructor=True)
            if frame["site"] == frame["id"]:
                file, line = frame["file"], frame["line"]
                is_cell = file in labelled or _CELL_FILE.search(file or "") is not None
                text = texts.get((file, line)) if is_cell else None
                key = (file, line) if text is None else (frame["function"], text.strip())
                if is_cell and frame["function"] in ("<module>", f"<cell line: {line}>"):
                    # What called the shell is no part of the user's statement.
                    found = Traits(cell_file=numbers.setdefault(file, len(numbers)))
                    key = key if text is None else ("<module>", text.strip())
                found = found._replace(
                    statement=numbers.setdefault((found.statement, key), len(numbers)),
                    line=numbers.setdefault(key, len(numbers)),
                )
            traits[frame["id"]] = found
        self._ids = np.array([frame["id"] for frame in frames], dtype=np.int64)
        rows = [*(traits[frame["id"]] for frame in frames), Traits()]
        self._traits = np.array(rows, dtype=np.int64).T

    def of(self, stack_ids: Ints) -> tuple[Ints, Ints, Ints, Mask]:
        """Each of the traits, for each stack. Unknown stacks have the defaults."""
        lookup = np.full(max(self._ids.max(initial=0), stack_ids.max(initial=0)) + 2, -1)
        lookup[self._ids] = np.arange(len(self._ids))
        statement, line, cell_file, in_constructor = self._traits[:, lookup[stack_ids]]
        return statement, line, cell_file, in_constructor.astype(bool)
