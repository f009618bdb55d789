"""Where all of a trace's time went, by part and by the user's line."""

from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.libraries import Libraries
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.summary import recorded_span
from cudaviz.errors import ArgumentError
from cudaviz.trace import account
from cudaviz.trace.columns import Mask, ints, is_label, known, to_pandas
from cudaviz.trace.host_time import Thread, host_time
from cudaviz.trace.info import SAMPLES
from cudaviz.trace.pieces import BETWEEN_CELLS, HOST, NONE, START_UP, UNKNOWN, Pieces
from cudaviz.trace.schema import PARTS
from cudaviz.trace.stacks import places_of
from cudaviz.trace.tables import Tables

# The line that creates a context may also do work of its own, for longer than this.
_LONGEST_INIT_NS = 1_000_000_000


class TimeAccount:
    """Totals are frames of `part` and `stack_id` as codes, and a figure."""

    def __init__(self, tables: Tables, libraries: Libraries) -> None:
        self._tables, self._libraries = tables, libraries
        self.span = start_ns, end_ns = recorded_span(tables) or (0, 0)
        until_ns = tables.info.dropped.until_ns or start_ns
        # The part of the span that still has its events.
        self.kept = min(max(start_ns, until_ns), end_ns), end_ns
        dropped = tables.stored("dropped_time")
        is_inside = (ints(dropped, "start_ns") >= start_ns) & (ints(dropped, "end_ns") <= end_ns)
        self._dropped = dropped.filter(is_inside)
        self.is_sampled = tables.info.switches.get(SAMPLES, "off") != "off" or (
            SAMPLES in tables.filled
        )

    @computed_once
    def threads(self) -> dict[Thread, Pieces]:
        return host_time(self._tables, *self.kept)

    @computed_once
    def pieces(self) -> Pieces:
        """For all processes and GPUs together, in no order."""
        return account.account(self._tables, self.threads, self.kept)

    @computed_once
    def by_process(self) -> dict[int, Pieces]:
        processes = sorted({process for process, _ in self.threads})
        if len(processes) <= 1:
            return dict.fromkeys(processes, self.pieces)
        return {
            each: account.account(self._tables, self.threads, self.kept, each) for each in processes
        }

    @computed_once
    def totals(self) -> pd.DataFrame:
        return self._totals(self.pieces, None, None)

    @computed_once
    def host_totals(self) -> pd.DataFrame:
        return pd.concat([account.host_totals(self.threads), self.dropped_host_totals])

    @property
    def dropped_host_totals(self) -> pd.DataFrame:
        return account.as_totals(self._dropped).drop(columns="duration_ns").query("host_ns > 0")

    @property
    def dropped_totals(self) -> pd.DataFrame:
        """Of the time before `kept`."""
        return self._totals(Pieces.joined(), None, None)

    @computed_once
    def running_ns(self) -> int:
        """The duration, less the time between cells."""
        if not len(self._tables.stored("ranges")):
            return self.span[1] - self.span[0]
        return int(self.totals.query(f"part != {BETWEEN_CELLS}")["duration_ns"].sum())

    def frame(self, process: int | None = None, device: int | None = None) -> pd.DataFrame:
        self._check("process", process, "processes", "id")
        self._check("device", device, "contexts", "device")
        totals = self.totals
        if (process, device) != (None, None):
            pieces = account.account(self._tables, self.threads, self.kept, process, device)
            totals = self._totals(pieces, process, device)
        return self.lines(totals)

    def lines(self, totals: pd.DataFrame) -> pd.DataFrame:
        """One row for each part and line, the longest first."""
        parts = pd.Categorical.from_codes(totals["part"].to_numpy(), pd.Index(PARTS))
        rows = self.located(totals).assign(part=parts)
        lines = rows.groupby(["part", "file", "line"], observed=True, dropna=False)
        frame = lines["duration_ns"].sum().astype("Int64").reset_index()
        return frame.sort_values("duration_ns", ascending=False, kind="stable", ignore_index=True)

    def located(self, totals: pd.DataFrame) -> pd.DataFrame:
        """With the user's `file` and `line` of each stack."""
        places = to_pandas(places_of(self._tables, totals["stack_id"].to_numpy()))
        return totals.reset_index(drop=True).join(places)

    def _totals(self, pieces: Pieces, process: int | None, device: int | None) -> pd.DataFrame:
        dropped = self._dropped
        if process is not None:
            dropped = dropped.filter(ints(dropped, "process") == process)
        # What was dropped is known for each process, and for all of its GPUs together.
        is_whole = device is None or len(self._seen("device", "contexts", "device")) == 1
        is_whole &= process is not None or len(self._seen("process", "processes", "id")) <= 1
        earlier = account.as_totals(dropped.slice(0, None if is_whole else 0))
        rest_ns = self.kept[0] - self.span[0] - earlier["duration_ns"].sum()
        rest = pd.DataFrame(dict(part=[UNKNOWN], stack_id=NONE, duration_ns=rest_ns))
        pieces = pieces.relabelled(self._initialises_the_driver(pieces), START_UP)
        parts = [account.totals(pieces), earlier.drop(columns="host_ns"), rest]
        totals = pd.concat(parts, ignore_index=True).query("duration_ns > 0")
        imports = (totals["part"] == HOST) & totals["stack_id"].isin(self._libraries.imports)
        return totals.assign(part=totals["part"].mask(imports, START_UP))

    def _initialises_the_driver(self, pieces: Pieces) -> Mask:
        """CUPTI is silent until then, so it shows as the host's time in the call for a context."""
        calls = self._tables.stored("driver_calls")
        calls = calls.filter(is_label(calls, "kind", "create_context") & known(calls, "stack_id"))
        chosen = np.zeros(len(pieces.start), bool)
        for stack, start_ns in zip(ints(calls, "stack_id"), ints(calls, "start_ns"), strict=True):
            is_just_before = (pieces.end <= start_ns) & (
                pieces.start >= start_ns - _LONGEST_INIT_NS
            )
            chosen |= (pieces.stack == stack) & is_just_before
        chosen &= pieces.part == HOST
        return chosen

    def _seen(self, name: str, frame: str, column: str) -> set[int]:
        columns = [self._tables.stored(work)[name] for work in ("launches", "copies", "samples")]
        values = (
            each.unique().drop_null() for each in (*columns, self._tables.stored(frame)[column])
        )
        return {value for each in values for value in each.to_pylist()}

    def _check(self, name: str, value: Any, frame: str, column: str) -> None:
        if value is None:
            return
        seen = self._seen(name, frame, column)
        if not isinstance(value, int | np.integer) or value not in seen:
            choices = (
                f"Give one of {', '.join(map(str, sorted(seen)))}, or leave" if seen else "Leave"
            )
            raise ArgumentError(f"This trace has no {name} {value!r}. {choices} it out.")
