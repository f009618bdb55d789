"""One finding, as a rule reports it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from cudaviz.trace.columns import Ints
from cudaviz.trace.memory import Owner

Severity: TypeAlias = Literal["error", "warning", "info"]
NO_EVENTS: Ints = np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, however often it happened. Unknown values are None or pandas' NA."""

    kind: str
    severity: Severity
    file: str | None = None
    line: int | None = None
    bytes: int | None = None
    duration_ns: int | None = None
    occurrences: int = 1
    message: str
    fix: str
    # The evidence that a view zooms to.
    start_ns: int | None = None
    end_ns: int | None = None
    stack_id: int | None = None
    # How much sooner the program would end without the cause, where that can be estimated.
    saves_ns: int | None = None
    # How much lower the peak would be.
    saves_bytes: int | None = None
    # False for a remark whose fix is to do nothing.
    actionable: bool = True
    # The GPU's number. It follows from `owners`, and is None if those have several.
    device: int | None = None
    # Each process and device that it is about.
    owners: tuple[Owner, ...] = field(default=(), repr=False, compare=False)
    # Other lines at which the same problem shows, by file and line.
    covers: tuple[tuple[str | None, int | None], ...] = field(default=(), repr=False, compare=False)
    # The stalls or failed requests that it explains, by position, for rules that give way to it.
    events: Ints = field(default_factory=lambda: NO_EVENTS, repr=False, compare=False)
