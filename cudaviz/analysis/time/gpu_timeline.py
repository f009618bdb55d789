"""What every rule about time needs to know of a trace: lines, cells, and when the GPU was idle."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.libraries import LAUNCHERS, Libraries, library_of_kernel
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.lookups import (
    Coverage,
    TimeIndex,
    compact,
    constant,
    in_blocks,
    is_constant,
    numbered,
    pick,
    reach_in_order,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN, Work
from cudaviz.trace.account import LONGEST_START_NS
from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, label_codes
from cudaviz.trace.stacks import places_of, source_lines
from cudaviz.trace.tables import Tables

# A pause longer than this is the host doing something else, which no fix on the GPU shortens.
LONGEST_PAUSE_NS = 50_000_000

_SHORTEST_COMPILE_NS = 100_000
_LINE_BITS = 32


class GpuTimeline:
    """A "place" is a file and line as one number. A "cell" is a cell, or the time between two."""

    def __init__(self, tables: Tables, work: Work, libraries: Libraries) -> None:
        self.tables, self.work, self.libraries = tables, work, libraries
        self.launches, self.copies = tables.arrow("launches"), tables.arrow("copies")
        compiles = tables.arrow("compiles")
        self.compiles = compiles.filter(known(compiles, "start_ns") & known(compiles, "end_ns"))
        self._sources = source_lines(tables)
        located = (
            self.launches,
            self.copies,
            self.compiles,
            tables.arrow("syncs"),
            libraries.stacks,
        )
        chunks = (chunk for rows in located for chunk in rows["file"].chunks)
        self._files = sorted({file for chunk in chunks for file in chunk.dictionary.to_pylist()})

    def places(self, rows: pa.Table) -> Ints:
        codes, files = label_codes(rows, "file")
        numbers = [bisect_left(self._files, file) for file in files]
        lookup = np.array([*numbers, 0], np.int64) << _LINE_BITS
        return in_blocks(
            lambda code, line: np.where(code < 0, UNKNOWN, lookup[code] + np.maximum(line, 0)),
            codes,
            compact(rows, "line"),
        )

    def places_of_stacks(self, stacks: NDArray[Any]) -> Ints:
        codes, distinct = numbered(stacks)
        return pick(self.places(places_of(self.tables, distinct)), codes)

    def file_and_line(self, place: int) -> tuple[str | None, int | None]:
        if place == UNKNOWN:
            return None, None
        file, line = divmod(int(place), 1 << _LINE_BITS)
        return self._files[file], line or None

    def source(self, place: int) -> str:
        """The text of a line, or nothing where the trace does not hold it."""
        file, line = self.file_and_line(place)
        return (self._sources.get((file or "", line or 0)) or "").strip()

    @computed_once
    def place(self) -> Ints:
        """Of each item of work."""
        return self.work.join(self.places(self.launches), self.places(self.copies))

    @computed_once
    def stack(self) -> Ints:
        """Of each item of work."""
        return self.work.column("stack_id")

    def kernel_name(self, item: int) -> str:
        return kernel_names(self.tables)(self.full_kernel_name(item))

    def full_kernel_name(self, item: int) -> str:
        return self.launches["kernel"][int(self.work.rows(np.array([item]))[0])].as_py() or ""

    def kernels_like(self, patterns: Iterable[str | None]) -> Mask:
        """Which items are kernels whose name has any of these patterns."""
        codes, names = label_codes(self.launches, "kernel")
        pattern = re.compile("|".join(f"(?:{each})" for each in patterns if each) or "$^")
        matches = np.array([*(bool(name and pattern.search(name)) for name in names), False])
        return self.work.join(matches[codes], 0).astype(bool)

    @computed_once
    def threads_launched(self) -> Ints:
        """By each item. It is 0 for a copy, and a size that is unknown counts as 1."""
        threads = constant(1, self.launches.num_rows)
        for size in (f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"):
            # Far below an overflow, and far above any GPU.
            threads = np.minimum(threads * compact(self.launches, size, null=1), 2**31)
        return self.work.join(threads, 0)

    @computed_once
    def own_kernel(self) -> Mask:
        """Which items are kernels that the user wrote or fused, rather than a library's."""
        codes, names = label_codes(self.launches, "kernel")
        named = [not library_of_kernel(name) and "::" not in name for name in names]
        stacks = self.libraries.stacks
        packages, dotted = label_codes(stacks, "package")
        launcher = np.array([*(name.startswith(LAUNCHERS) for name in dotted), False])[packages]
        ids = ints(stacks, "id")
        library = ids[(ids != ints(stacks, "site", UNKNOWN)) & ~launcher]
        own = self.work.join(np.array([*named, False])[codes], 0).astype(bool)
        own[own] = ~np.isin(self.stack[own], library)
        return own

    @computed_once
    def launched_by_host(self) -> Mask:
        """Outside graphs: kernels, and the copies within a GPU that `a[i] = b` and `zeros` make."""
        kernels, copies = (ints(rows, "graph") == 0 for rows in (self.launches, self.copies))
        copies &= is_label(self.copies, "kind", "device_to_device", "memset")
        return self.work.join(kernels, copies).astype(bool)

    @computed_once
    def repeated_upload(self) -> Mask:
        """Which items send the GPU what a recent upload sent."""
        is_repeated = np.asarray(self.copies["repeated"].fill_null(False), bool)
        return self.work.join(0, is_repeated).astype(bool)

    def cells(self, process: Ints, times: Ints) -> Ints:
        edges, processes = self._cell_edges
        if not len(edges) and len(processes) == 1:
            return constant(0, len(times))
        rank = np.searchsorted(processes, process) if len(processes) > 1 else 0
        return edges.count_until(process, times) * len(processes) + rank

    @computed_once
    def _cell_edges(self) -> tuple[TimeIndex, Ints]:
        ranges = self.tables.stored("ranges")
        cells = ranges.filter(is_label(ranges, "kind", "cell"))
        process, starts = ints(cells, "process"), ints(cells, "start_ns")
        closed = known(cells, "end_ns")
        edges = TimeIndex(
            np.append(process, process[closed]), np.append(starts, ints(cells, "end_ns")[closed])
        )
        seen = (np.zeros(1, np.int64), ints(self.compiles, "process"))
        process = self.work.process
        working = process[:1] if is_constant(process) else pd.unique(process)
        return edges, np.unique(np.concatenate([*seen, working]))

    @computed_once
    def cell(self) -> Ints:
        """Of each item of work."""
        return self.cells(self.work.process, self.work.launch)

    def lines_by_gpu(self, items: Ints) -> Ints:
        """Equal for items of one line, cell and device. A line may starve only one of its GPUs."""
        cells = self.cell[items]
        if not is_constant(self.work.device):
            cells = numbered(within(cells, self.work.device[items]))[0]
        return within(cells, self.place[items])

    def process_of(self, cell: int) -> int:
        _, processes = self._cell_edges
        return int(processes[cell % len(processes)])

    @property
    def cell_count(self) -> int:
        edges, processes = self._cell_edges
        return (len(edges) + 1) * len(processes) + 1

    @computed_once
    def working_ns(self) -> Ints:
        """Each cell's time from its first GPU work to its last, less compiles and long pauses."""
        work = self.work
        index = TimeIndex(self.cell, work.start)
        cell, starts, ends = map(index.arranged, (self.cell, work.start, work.end))
        reach = reach_in_order(cell, starts, ends)
        pauses = np.maximum(starts - reach, 0)
        (long,) = np.nonzero(pauses > _SHORTEST_COMPILE_NS)
        process = pick(work.process, index.events_at(long))
        compiling = self._compiling.between(process, reach[long], starts[long])
        pauses[long] = np.where(compiling, 0, np.minimum(pauses[long], LONGEST_PAUSE_NS))
        running = np.maximum(ends - np.maximum(starts, reach), 0)
        return sums(cell, pauses + running, self.cell_count)

    def idle_ns(self, items: Ints, starts: Ints, ends: Ints) -> Ints:
        """How long each item's device had nothing to do in a span, compiles apart."""
        return in_blocks(self._idle_ns, items, starts, ends)

    def _idle_ns(self, items: Ints, starts: Ints, ends: Ints) -> Ints:
        process, device = pick(self.work.process, items), pick(self.work.device, items)
        idle = ends - starts - self._busy.between(within(process, device), starts, ends)
        return np.maximum(idle - self._compiling.between(process, starts, ends), 0)

    @computed_once
    def _busy(self) -> Coverage:
        work = self.work
        due = np.where(work.start - work.launch > LONGEST_START_NS, work.launch, work.start)
        return Coverage(within(work.process, work.device), due, work.end)

    @computed_once
    def _compiling(self) -> Coverage:
        return Coverage(*(ints(self.compiles, name) for name in ("process", "start_ns", "end_ns")))
