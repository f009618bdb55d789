"""Which lines are one line, although each run of a notebook cell has a file name of its own."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, TypeAlias

from cudaviz.trace.columns import ints
from cudaviz.trace.stacks import source_lines
from cudaviz.trace.tables import Tables

Place: TypeAlias = tuple[str, int]

_NUMBER = re.compile(r"(?<![\w.])\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?")


def same_lines(tables: Tables) -> dict[Place, Place]:
    """For the lines of cells, the latest place of the same line. Any other line is only itself."""
    by_id, by_place = dict[int, list[Place]](), dict[Place, list[Place]]()
    for row in (*tables.stored("lines").to_pylist(), *_new_rows(tables)):
        place = row["file"], row["line"]
        places = by_id.setdefault(row["id"], by_place.get(place, []))
        # Merged traces of one notebook each gave the place an id.
        for other in [] if by_place.get(place) is places else by_place.get(place, [place]):
            places.append(other)
            by_place[other] = places
    return {place: places[-1] for place, places in by_place.items()}


def with_line_ids(tables: Tables) -> Tables:
    """`tables` with its `lines` frame complete, as it must be before text is lost or mixed."""
    return tables.extended({"lines": _new_rows(tables)})


def _new_rows(tables: Tables) -> list[dict[str, Any]]:
    """A line is told by its cell and its text, and in a cell with an id its numbers may change."""
    stored = tables.stored("lines")
    done, first_id = set(stored["file"].to_pylist()), int(ints(stored, "id").max(initial=0)) + 1
    cell_ids = {row["file"]: row["cell_id"] for row in tables.stored("files").to_pylist()}
    texts: dict[str, dict[int, str]] = {file: {} for file in cell_ids if file not in done}
    for (file, line), text in source_lines(tables).items():
        if file in texts and line is not None and text:
            texts[file][line] = text.strip()

    rows, ids, cells = [], dict[Hashable, int](), _Cells()
    for file, lines in texts.items():
        patterns = {line: _NUMBER.sub("", text) for line, text in lines.items()}
        cell, seen = cell_ids[file] or cells.most_like(set(patterns.values())), Counter[str]()
        for line, text in sorted((patterns if cell_ids[file] else lines).items()):
            seen[text] += 1
            number = ids.setdefault((cell, text, seen[text]), first_id + len(ids))
            rows.append(dict(file=file, line=line, id=number))
    return rows


class _Cells:
    """Stands in for cell ids, which only some front ends send."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._having: dict[str, set[int]] = defaultdict(set)

    def most_like(self, lines: set[str]) -> int:
        """The earlier cell that shares half of its lines with these, or else a new one."""
        shared = Counter(cell for line in lines for cell in self._having[line])
        shares = ((2 * n / (len(lines) + self._sizes[cell]), cell) for cell, n in shared.items())
        share, cell = max(shares, default=(0, 0))
        if share < 1 / 2:
            cell = len(self._sizes)
            self._sizes.append(len(lines))
        for line in lines:
            self._having[line].add(cell)
        return cell
