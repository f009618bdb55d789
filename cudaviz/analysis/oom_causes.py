"""Why each failed request failed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaviz.trace.columns import Ints, Mask, ints, is_label, map_labels
from cudaviz.trace.memory import SIGNS, in_array_pools
from cudaviz.trace.schema import DRIVER_POOL
from cudaviz.trace.tables import Tables
from cudaviz.trace.window import allocator_rows_until

# Others' memory is blamed only if it is at least this part of the pool's live bytes. A library's
# small workspace is not the cause of a full card, though freeing it might just do.
NOTABLE_SHARE = 0.25
# Where NVML's figures are missing, this much of the device's used memory may be the context.
CONTEXT_ALLOWANCE = 2**30
# The driver does not hand out its last few pages.
DRIVER_MARGIN = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class Failure:
    """One failed request. Figures of the device are None where the trace lacks them."""

    # Its row of the `ooms` frame, and how many allocator rows came before it.
    facts: dict[str, Any]
    row: int
    request: int
    used: int
    cached: int
    limit: int | None
    free: int | None
    total: int | None
    # Held by this process outside the pool, and by other processes.
    outside: int
    others: int

    @property
    def is_over_limit(self) -> bool:
        return self.limit is not None and self.used + self.cached + self.request > self.limit

    @property
    def shortfall(self) -> int | None:
        """How much more the device would have needed, were every cached byte usable."""
        return None if self.free is None else self.request - self.free - self.cached

    @property
    def kind(self) -> str:
        if self.request > min(self.limit or self.request, self.total or self.request):
            return "oom_too_large"
        if self.limit is not None and self.used + self.request > self.limit:
            return "oom_pool_limit"
        shortfall = self.shortfall
        if shortfall is not None and shortfall > 0:
            return self._kind_of_shortage(shortfall)
        if self.cached >= self.request or self.is_over_limit:
            return "oom_fragmentation"
        if self.free is None:
            return "oom_full"
        if self.free >= self.request + DRIVER_MARGIN:
            # The device had room, so the allocator has a limit that the trace does not know.
            return "oom_pool_limit"
        return "oom_fragmentation" if self.free < self.request else "oom_full"

    def _kind_of_shortage(self, shortfall: int) -> str:
        if self.total is not None and shortfall > self.used + self.outside + self.others:
            return "oom_too_large"
        foreign, kind = max((self.outside, "oom_outside_pool"), (self.others, "oom_other_process"))
        is_enough = foreign >= shortfall and foreign >= self.used * NOTABLE_SHARE
        return kind if is_enough or foreign > self.used else "oom_full"


def failures(tables: Tables) -> list[Failure]:
    """Every failed request, oldest first."""
    ooms = tables.arrow("ooms")
    if not ooms.num_rows:
        return []
    rows = _allocator_rows(tables)
    figures = _Figures(tables, rows)
    return [_failure(facts, index, figures) for index, facts in enumerate(ooms.to_pylist())]


def _allocator_rows(tables: Tables) -> Ints:
    ooms = tables.stored("ooms")
    marks = np.flatnonzero(is_label(tables.stored("allocator"), "action", "oom"))
    times = ints(ooms, "time_ns")
    if np.array_equal(ints(tables.stored("allocator"), "time_ns")[marks], times):
        return marks
    return np.array([allocator_rows_until(tables, time_ns) for time_ns in times], dtype=np.int64)


class _Figures:
    """The timeline's own figures at each failure, for the facts that a source leaves out."""

    def __init__(self, tables: Tables, rows: Ints) -> None:
        self.rows = rows
        self._frames = tables.stored("baseline"), tables.stored("allocator")
        self._totals: dict[tuple[Any, ...], Ints] = {}

    def at(self, index: int, facts: dict[str, Any], level: str, pool: str | None) -> int:
        """Bytes on the failure's device. No `pool` means all allocators of device arrays."""
        key = (facts["process"], facts["device"], level, pool)
        if key not in self._totals:
            baseline, allocator = self._frames
            older = self._chosen(baseline, facts, pool) & is_label(baseline, "level", level)
            changes = ints(allocator, "bytes") * map_labels(allocator, "action", SIGNS[level])
            running = np.cumsum(np.append(0, changes * self._chosen(allocator, facts, pool)))
            self._totals[key] = ints(baseline, "bytes")[older].sum() + running[self.rows]
        return int(self._totals[key][index])

    @staticmethod
    def _chosen(rows: Any, facts: dict[str, Any], pool: str | None) -> Mask:
        chosen = in_array_pools(rows) if pool is None else is_label(rows, "pool", pool)
        for column in ("process", "device"):
            if facts[column] is not None:
                chosen &= ints(rows, column, facts[column]) == facts[column]
        return chosen


def _failure(facts: dict[str, Any], index: int, figures: _Figures) -> Failure:
    def figure(name: str, level: str) -> int:
        given = facts[name]
        return figures.at(index, facts, level, facts["pool"]) if given is None else int(given)

    used = figure("used_bytes", "block")
    reserved = max(used, figure("reserved_bytes", "segment"))
    free, total = facts["device_free_bytes"], facts["device_total_bytes"]
    arrays, custom, driver = (
        figures.at(index, facts, "segment", pool) for pool in (None, "custom", DRIVER_POOL)
    )
    allocated = facts["driver_bytes"]
    if allocated is None:
        # Custom blocks may lie inside driver segments, so the two are not added.
        recorded = arrays - custom + max(custom, driver)
        allocated = max(recorded, (facts["process_bytes"] or 0) - CONTEXT_ALLOWANCE)
    allocated = max(allocated, arrays, driver, reserved)
    others = facts["other_process_bytes"]
    if others is None and free is not None and total is not None:
        others = total - free - (facts["process_bytes"] or allocated + CONTEXT_ALLOWANCE)
    return Failure(
        facts=facts,
        row=int(figures.rows[index]),
        request=facts["bytes"] or 0,
        used=used,
        cached=reserved - used,
        limit=facts["limit_bytes"] or None,
        free=free,
        total=total,
        outside=allocated - reserved,
        others=max(0, others or 0),
    )
