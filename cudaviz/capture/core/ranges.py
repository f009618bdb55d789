"""Named spans of time: cells, tasks and the user's own."""

import itertools
from contextlib import ContextDecorator
from typing import Any, Self

from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.errors import ArgumentError

_ids = itertools.count(1)


class Range(ContextDecorator):
    """Does nothing while no recording runs."""

    now_ns = staticmethod(_native.now_ns)

    def __init__(self, name: str, kind: str, cell_id: str | None = None) -> None:
        self._columns = dict(name=name, kind=kind, cell_id=cell_id)
        self._opened: list[tuple[object, dict[str, Any]]] = []

    def open(self) -> None:
        row: dict[str, Any] = dict(self._columns, id=next(_ids), start_ns=self.now_ns())
        if running := lifecycle.current():
            row = running.open_range(row)
        self._opened.append((running, row))

    def close(self) -> None:
        opened_in, row = self._opened.pop()
        if running := lifecycle.current():
            row = row | {"end_ns": self.now_ns()}
            # A stack's id means nothing to a later recording.
            running.close_range(row if running is opened_in else row | {"stack_id": None})

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _recreate_cm(self) -> "Range":
        """A decorated function may run on several threads at once."""
        return Range(**self._columns)  # type: ignore[arg-type]


def range(name: str) -> Range:
    """Name a span of time, as `with cudaviz.range("step"):` or `@cudaviz.range("step")`."""
    if not isinstance(name, str):
        raise ArgumentError(f"A range needs a name, as in cudaviz.range('step'), not {name!r}.")
    return Range(name, "user")
