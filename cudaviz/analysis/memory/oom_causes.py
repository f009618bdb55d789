"""Why each failed request failed."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.memory.lifetimes import owners
from cudaviz.trace.arrays import contents
from cudaviz.trace.columns import Ints, ints, is_label, with_columns
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import Pools, PoolSet
from cudaviz.trace.stacks import stack
from cudaviz.trace.tables import Tables

# Others' memory is blamed only if it is at least this part of the pool's live bytes. A library's
# small workspace is not the cause of a full card, though freeing it might just do.
NOTABLE_SHARE = 0.25
# Where NVML's figures are missing, this much of the device's used memory may be the context.
CONTEXT_ALLOWANCE = 2**30
# The driver does not hand out its last few pages.
DRIVER_MARGIN = 64 * 2**20
# Every busy pool has some gaps. While they and the request are below these parts of the live
# bytes, it is those that fill the pool, though the gaps would just do.
USUAL_GAPS_SHARE, SMALL_REQUEST_SHARE = 1 / 20, 1 / 50

_CIRCUMSTANCES = ["time_ns", "thread", "stream", "stack_id"]
_TIMELINE_FIGURES = ("used", "reserved", "arrays", "custom", "driver")


@dataclass(frozen=True, kw_only=True)
class FailedRequest:
    """One failed request. Figures of the device are None where the trace lacks them."""

    # Its row of the `ooms` frame, and how many allocator rows came before it.
    facts: dict[str, Any]
    row: int
    occurrences: int
    request: int
    # As "(512, 64) float32" or "workspace", where that is known.
    contents: str | None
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
    def is_by_limit(self) -> bool:
        """Whether the allocator itself refused, so that more room on the GPU would not help."""
        return self.is_over_limit or (self.free or 0) >= self.request + DRIVER_MARGIN

    @property
    def has_only_usual_gaps(self) -> bool:
        is_small = self.request < self.used * SMALL_REQUEST_SHARE
        return is_small and self.cached < self.used * USUAL_GAPS_SHARE

    @property
    def shortfall(self) -> int | None:
        """How much more the device would have needed, were every cached byte usable."""
        return None if self.free is None else self.request - self.free - self.cached

    @property
    def missing(self) -> int:
        """The bytes of live arrays that must go for it to fit, or 0 if that would not help."""
        over_limit = 0 if self.limit is None else self.used + self.request - self.limit
        return max(over_limit, self.shortfall or 0, 0)

    @property
    def kind(self) -> str:
        if self.request > min(self.limit or self.request, self.total or self.request):
            return "oom_too_large"
        if self.limit is not None and self.used + self.request > self.limit:
            return "oom_pool_limit"
        shortfall = self.shortfall
        if shortfall is not None and shortfall > 0:
            return self._kind_of_shortage(shortfall)
        if self.has_only_usual_gaps:
            return self._kind_without_the_gaps()
        if self.cached >= self.request or self.is_over_limit:
            return "oom_fragmentation"
        if self.free is None:
            return "oom_full"
        if self.free >= self.request + DRIVER_MARGIN:
            # The device had room, so the allocator has a limit that the trace does not know.
            return "oom_pool_limit"
        return "oom_fragmentation" if self.free < self.request else "oom_full"

    def led_to(self, tables: Tables, places: list[tuple[str, int]], size: int | None) -> bool:
        """Whether an error is this request's, by its traceback's places or the size it names."""
        if size == self.request:
            return True
        innermost = stack(tables, self.facts["stack_id"]).tail(1)
        return any(at in places for at in zip(innermost["file"], innermost["line"], strict=True))

    def _kind_without_the_gaps(self) -> str:
        if self.is_by_limit:
            return "oom_pool_limit"
        return self._kind_of_shortage(max(self.request - (self.free or 0), 0))

    def _kind_of_shortage(self, shortfall: int) -> str:
        if shortfall > self.used + self.outside + self.others:
            return "oom_too_large"
        foreign, kind = max((self.outside, "oom_outside_pool"), (self.others, "oom_other_process"))
        is_enough = foreign >= shortfall and foreign >= self.used * NOTABLE_SHARE
        return kind if is_enough or foreign > self.used else "oom_full"


def failed_requests(tables: Tables) -> list[FailedRequest]:
    """The failed requests, oldest first. Of those with equal figures, the last stands for all."""
    if not tables.stored("ooms").num_rows:
        return []
    rows = _allocator_rows(tables)
    timeline = _timeline_figures(tables, rows)
    figures = tables["ooms"].drop(columns=_CIRCUMSTANCES).join(timeline)
    alike = figures.groupby(list(figures), dropna=False, observed=True, sort=False).ngroup()
    last = np.flatnonzero(~alike.duplicated(keep="last"))
    return list(
        map(
            _failure,
            tables.arrow("ooms").take(last).to_pylist(),
            timeline.iloc[last].to_dict("records"),
            rows[last].tolist(),
            np.bincount(alike)[alike.iloc[last]].tolist(),
            (_asked_for(tables, row) for row in rows[last]),
        )
    )


def on_device(frame: pd.DataFrame, failure: FailedRequest) -> "pd.Series[bool]":
    """Which rows are of the failure's process and device, or may be."""
    chosen = pd.Series(True, index=frame.index)
    for column in ("process", "device"):
        if column in frame and failure.facts[column] is not None:
            chosen &= frame[column].eq(failure.facts[column]).fillna(True).astype(bool)
    return chosen


def _allocator_rows(tables: Tables) -> Ints:
    marks = np.flatnonzero(is_label(tables.stored("allocator"), "action", "oom"))
    failed_ns, times = (ints(tables.stored(name), "time_ns") for name in ("ooms", "allocator"))
    if np.array_equal(times[marks], failed_ns):
        return marks
    return np.searchsorted(np.maximum.accumulate(times), failed_ns, side="right")


def _asked_for(tables: Tables, row: int) -> str | None:
    marks = tables.stored("allocator").slice(row, 1).to_pylist()
    return contents(SimpleNamespace(**marks[0])) if marks and marks[0]["action"] == "oom" else None


def _timeline_figures(tables: Tables, rows: Ints) -> pd.DataFrame:
    """The bytes on each failure's device at that moment, for the facts that a source lacks."""
    ooms = tables.stored("ooms")
    pools = Pools(tables)
    arrays = pools.arrays()
    custom = pools.where(lambda pool: pool.name in arrays and pool.draws_on is None)
    found = {name: np.zeros(len(rows), np.int64) for name in _TIMELINE_FIGURES}
    codes, owner_of = pd.factorize(owners(ooms))
    for chosen in (np.flatnonzero(codes == code) for code in range(len(owner_of))):
        (owner,) = ooms.slice(chosen[0], 1).to_pylist()
        older, newer = (_only_device(tables.stored(n), owner) for n in ("baseline", "allocator"))
        own = PoolSet.named(owner["pool"]) if owner["pool"] else arrays
        for name, which in zip(found, (own, own, arrays, custom, pools.driver), strict=True):
            running = running_bytes(older, newer, "block" if name == "used" else "segment", which)
            found[name][chosen] = running[rows[chosen]]
    return pd.DataFrame(found)


def _only_device(rows: pa.Table, owner: dict[str, Any]) -> pa.Table:
    """`rows`, in which other devices' and processes' bytes are none."""
    chosen = np.ones(rows.num_rows, dtype=bool)
    for column in ("process", "device"):
        if owner[column] is not None:
            chosen &= ints(rows, column, owner[column]) == owner[column]
    return rows if chosen.all() else with_columns(rows, bytes=ints(rows, "bytes") * chosen)


def _failure(
    facts: dict[str, Any], timeline: dict[Any, int], row: int, times: int, asked_for: str | None
) -> FailedRequest:
    used, reserved = (
        timeline[name] if facts[f"{name}_bytes"] is None else facts[f"{name}_bytes"]
        for name in ("used", "reserved")
    )
    reserved = max(used, reserved)
    free, total = facts["device_free_bytes"], facts["device_total_bytes"]
    arrays, custom, driver = (timeline[name] for name in ("arrays", "custom", "driver"))
    allocated = facts["driver_bytes"]
    if allocated is None:
        # Blocks of a pool that does not say what it draws on may lie inside driver segments.
        recorded = arrays - custom + max(custom, driver)
        allocated = max(recorded, (facts["process_bytes"] or 0) - CONTEXT_ALLOWANCE)
    allocated = max(allocated, arrays, driver, reserved)
    others = facts["other_process_bytes"]
    if others is None and free is not None and total is not None:
        others = total - free - (facts["process_bytes"] or allocated + CONTEXT_ALLOWANCE)
    return FailedRequest(
        facts=facts,
        row=row,
        occurrences=times,
        request=facts["bytes"] or 0,
        contents=asked_for,
        used=used,
        cached=reserved - used,
        limit=facts["limit_bytes"] or None,
        free=free,
        total=total,
        outside=allocated - reserved,
        others=max(0, others or 0),
    )
