"""Rows of the `checks` frame, with repeats counted instead of repeated."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

_CAUSE = ("kind", "cause", "severity", "kernel", "argument", "stack_id", "related_stack_id")


class Problem(NamedTuple):
    """What a check has to say. `cause` tells apart the mistakes of one kind."""

    cause: str
    severity: str
    message: str
    fix: str


def name_argument(position: int, name: str | None) -> str:
    """For example "argument 1 (`value`)"."""
    return f"argument {position} (`{name}`)" if name else f"argument {position}"


class Reports:
    """Emits a cause when it first happens, and its repeats as one row at the next flush."""

    def __init__(self, emit: Callable[..., object]) -> None:
        self._emit = emit
        self._lock = threading.RLock()
        self._reported: set[tuple[str, object]] = set()
        self._repeats: dict[tuple[Any, ...], dict[str, Any] | None] = {}

    def add(self, kind: str, problem: Problem, **columns: Any) -> None:
        row = dict(kind=kind, occurrences=1, **problem._asdict(), **columns)
        key = tuple(row.get(column) for column in _CAUSE)
        with self._lock:
            self._reported.add((kind, row.get("kernel")))
            if key not in self._repeats:
                self._repeats[key] = None
                self._emit("checks", **row)
                return
            # The worst repeat stands for them all.
            if worst := self._repeats[key]:
                occurrences = worst["occurrences"] + 1
                row = max(worst, row, key=lambda repeat: repeat.get("bytes") or 0)
                row["occurrences"] = occurrences
            self._repeats[key] = row

    def has(self, kind: str, kernel: str) -> bool:
        return (kind, kernel) in self._reported

    def flush(self) -> None:
        with self._lock:
            repeats, self._repeats = self._repeats, {}
            for row in filter(None, repeats.values()):
                self._emit("checks", **row)
