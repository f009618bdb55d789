"""What the arrays were for at the peak, and what the peak would be without some of them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz._util.units import format_almost_all, format_bytes
from cudaviz.analysis.memory.line_runs import NONE, LineRuns
from cudaviz.analysis.memory.uses import NEVER, Uses
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.headline import TELLING_SHARE
from cudaviz.trace.columns import Ints, Mask
from cudaviz.trace.info import DEVICE_MEMORY, HOST_MEMORY
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST
from cudaviz.trace.stacks import places_of, quoted_place
from cudaviz.trace.window import allocator_rows_until

# A gain is worth a remark from the first of each pair, and may be worth a warning from the second.
REMARK_BYTES, WARNING_BYTES = 64 * 2**20, 256 * 2**20
REMARK_SHARE, WARNING_SHARE = 1 / 5, 1 / 4
# A few scalars that come on top of a peak are not its cause.
_NEARLY = 0.99
_PART_WORDS = dict(
    in_use="in use",
    temporaries="in temporaries of that line",
    unused="not used again",
    unknown="whose uses are unknown",
)


class Explanation(NamedTuple):
    sentence: str
    # The bytes of each part, which add up to the peak.
    parts: dict[str, int]


class PeakOfSpan(NamedTuple):
    is_on_gpu: bool
    bytes: int
    # Of the arrays that were live then, and had been allocated within the span.
    stacks: Ints
    sizes: Ints


class Moment:
    """The arrays of one kind of memory, as an allocator row was made or refused."""

    def __init__(self, uses: Uses, runs: LineRuns, memory: str, row: int) -> None:
        self.uses, self.runs, self.lifetimes = uses, runs, uses.lifetimes
        self.memory, self.row = memory, row

    @computed_once
    def live(self) -> Mask:
        return self.lifetimes.arrays_before(self.row + 1, self.memory)

    @computed_once
    def request(self) -> dict[str, Any]:
        """The allocator's row."""
        (row,) = self.lifetimes.tables.stored("allocator").slice(self.row, 1).to_pylist()
        return dict(row)

    @property
    def site(self) -> int:
        return int(self.runs.site[self.row])

    @computed_once
    def of_this_run(self) -> Mask:
        """The blocks that the line made on this occasion, before the moment or after."""
        run = self.runs.run[self.row]
        is_own: Mask = (self.runs.made_in == run) & (run != NONE)
        return is_own

    @computed_once
    def temporaries(self) -> Mask:
        temporaries: Mask = self.live & self.of_this_run & self.runs.is_temporary
        return temporaries

    @computed_once
    def unused(self) -> Mask:
        """The arrays that another line was the last to use."""
        uses = self.uses
        unused = self.live & uses.are_known & ~self.of_this_run
        if unused.any():
            unused &= (uses.last_ns != NEVER) & (uses.last_ns < self.request["time_ns"])
            unused &= self.lifetimes.values("workspace") == 0
            unused[unused] = self.runs.sites_of(uses.last_stack[unused]) != self.site
        return unused


class Peak:
    """Of one GPU's arrays, or of NumPy's in a trace that has none."""

    def __init__(self, uses: Uses, runs: LineRuns, gpu_name: str = "") -> None:
        self._uses, self._runs, self._lifetimes = uses, runs, uses.lifetimes
        tables, self.memory = self._lifetimes.tables, self._lifetimes.memory_of_arrays()
        # What follows "the peak", if the trace has several GPUs.
        self.where = f" on {gpu_name}" if gpu_name and self.memory == DEVICE else ""
        baseline, allocator = map(tables.stored, ("baseline", "allocator"))
        self._used = running_bytes(
            baseline, allocator, "block", self._lifetimes.pools.arrays(self.memory)
        )
        self.rows_before = int(self._used.argmax())
        self.bytes = int(self._used[self.rows_before])
        dropped = tables.info.dropped
        earlier = dropped.peak_host_bytes if self.memory == HOST else dropped.peak_used_bytes
        # The peak may lie among events that were dropped.
        self.is_known = self.bytes >= earlier and not tables.info.is_unknown(
            DEVICE_MEMORY if self.memory == DEVICE else HOST_MEMORY
        )

    @computed_once
    def moment(self) -> Moment | None:
        """None unless a line of the user's made a peak that could be worth lowering."""
        return self.moment_of(self._used) if self.is_known else None

    def moment_of(self, used: Ints) -> Moment | None:
        """The allocation with which a course of memory all but reached its peak."""
        rows = int(used.argmax())
        lower = np.flatnonzero(used[:rows] < _NEARLY * used[rows])
        if used[rows] < REMARK_BYTES or not len(lower):
            return None
        moment = Moment(self._uses, self._runs, self.memory, int(lower[-1]))
        return None if moment.site == NONE else moment

    def is_worth_lowering(self, by_bytes: float) -> bool:
        return by_bytes >= max(REMARK_BYTES, REMARK_SHARE * self.bytes)

    def is_worth_a_warning(self, by_bytes: float, share: float = WARNING_SHARE) -> bool:
        return by_bytes >= max(WARNING_BYTES, share * self.bytes)

    def replayed(self, blocks: Ints, share: float = 1, from_rows: Ints | None = None) -> int:
        """The peak if a share of each of these blocks had gone at a row, or had never been."""
        return int(self.course(blocks, share, from_rows).max()) if self.is_known else self.bytes

    def course(self, blocks: Ints, share: float = 1, from_rows: Ints | None = None) -> Ints:
        """As `replayed`, with the bytes at the start and after each allocator row."""
        columns = self._lifetimes.columns
        starts = columns.allocated[blocks] if from_rows is None else from_rows
        ends, sizes = columns.freed[blocks], (columns.bytes[blocks] * share).astype(np.int64)
        changes = np.zeros(len(self._used) + 1, np.int64)
        np.add.at(changes, np.clip(starts, -1, ends) + 1, -sizes)
        np.add.at(changes, ends + 1, sizes)
        return self._used + np.cumsum(changes)[:-1]

    def blocks(self) -> pd.DataFrame:
        return self._lifetimes.blocks_at(self.rows_before, self.memory)

    def during(self, start_ns: int, end_ns: int) -> PeakOfSpan:
        lifetimes = self._lifetimes
        first, last = (allocator_rows_until(lifetimes.tables, at) for at in (start_ns - 1, end_ns))
        rows = first + int(self._used[first : last + 1].argmax())
        is_new = lifetimes.arrays_before(rows, self.memory)
        is_new &= lifetimes.values("time_ns") >= start_ns
        # Of some blocks only the free was seen, whose time and stack are not the allocation's.
        is_new &= (lifetimes.columns.allocated >= 0) | (
            lifetimes.columns.source < len(lifetimes.tables.stored("baseline"))
        )
        stacks, sizes = lifetimes.values("stack_id")[is_new], lifetimes.columns.bytes[is_new]
        return PeakOfSpan(self.memory == DEVICE, int(self._used[rows]), stacks, sizes)

    def by_line(self) -> pd.DataFrame | None:
        """The bytes that each line had live at the peak."""
        if not self.is_known:
            return None
        lines = self.blocks().groupby(["file", "line"], observed=True, dropna=False)["bytes"].sum()
        return lines.rename("peak_bytes").reset_index().astype({"file": "string"})

    @computed_once
    def explanation(self) -> Explanation | None:
        """None unless enough of the peak is temporaries, or is not used again."""
        if (moment := self.moment) is None:
            return None
        uses, tables = self._uses, self._lifetimes.tables
        unused = moment.unused & ~self._is_result()
        in_use = moment.live & ~moment.temporaries & ~unused
        is_known = uses.are_known | moment.of_this_run | (uses.last_ns >= moment.request["time_ns"])
        chosen = dict(
            in_use=in_use & is_known,
            temporaries=moment.temporaries,
            unused=unused,
            unknown=in_use & ~is_known,
        )
        sizes = self._lifetimes.columns.bytes
        parts = {part: size for part, each in chosen.items() if (size := int(sizes[each].sum()))}
        parts = dict(in_use=0) | parts
        parts["in_use"] += self.bytes - sum(parts.values())
        if not self.is_worth_lowering(parts.get("temporaries", 0) + parts.get("unused", 0)):
            return None
        words = _PART_WORDS | ({} if uses.are_recorded else dict(unknown="in earlier arrays"))
        said = [
            f"{format_bytes(size)} {words[part]}"
            for part, size in parts.items()
            if size >= self.bytes / 200
        ]
        (at,) = places_of(tables, np.array([moment.site])).to_pylist()
        where = quoted_place(tables, at["file"], at["line"])
        return Explanation(f"The {self._name} came at {where}: {', '.join(said)}.", parts)

    @computed_once
    def sentence(self) -> str | None:
        """The explanation's, or else the line that held most, if any held much."""
        if self.explanation:
            return self.explanation.sentence
        if (lines := self.by_line()) is None or (lines := lines.dropna(subset="file")).empty:
            return None
        file, line, size = lines.iloc[int(lines["peak_bytes"].argmax())]
        if not size or size < TELLING_SHARE * self.bytes:
            return None
        share = "all" if size == self.bytes else format_almost_all(size / self.bytes)
        where = quoted_place(self._lifetimes.tables, file, line)
        return f"Of the {self._name}, {share} is from {where}."

    @property
    def _name(self) -> str:
        host = f" in {self._lifetimes.pools.host_libraries}"
        return f"peak of {format_bytes(self.bytes)}{self.where if self.memory == DEVICE else host}"

    def _is_result(self) -> Mask:
        """The arrays that no other line than their own has used, and that are still there."""
        uses, lifetimes = self._uses, self._lifetimes
        is_result: Mask = lifetimes.columns.freed == lifetimes.end_row
        if is_result.any() and uses.are_recorded:
            made = self._runs.sites_of(lifetimes.values("stack_id")[is_result])
            is_result[is_result] = made == self._runs.sites_of(uses.last_stack[is_result])
        return is_result
