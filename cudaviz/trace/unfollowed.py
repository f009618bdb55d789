"""Memory of allocators that cudaviz does not follow, and whether there is enough of it to matter.

It is what a process took from the driver, less what the followed allocators account for. No
allocator is known by name here, so one that gains a source drops out of these figures by itself.
"""

from collections import Counter
from typing import Any

import numpy as np

from cudaviz._util.units import format_bytes
from cudaviz.trace.columns import Ints, ints, is_label, known
from cudaviz.trace.gpus import Gpus
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, UNFOLLOWED_MEMORY, TraceInfo
from cudaviz.trace.memory import Owner, by_owner, owned_rows, unfollowed_bytes
from cudaviz.trace.pools import DRIVER, Pools
from cudaviz.trace.tables import Tables

# What libraries keep on one device. A full cache of cuFFT plans took 227 MiB on an H200.
_PLAN_BYTES = 256 * 2**20
# Each thread has its own cuBLAS and cuSOLVER handles, which took 96 MiB together.
_HANDLE_BYTES = 100 * 2**20
# Each cuBLAS handle comes with one allocation of this size, by which they can be counted.
_MARK_OF_A_HANDLE = 131_072
USUAL_WORKSPACE_BYTES = _PLAN_BYTES + _HANDLE_BYTES
WHOSE = "allocators that cudaviz does not follow"
# The ledger's name for it.
LEDGER_PART = "other_allocators"


class Unfollowed:
    """`levels` has the bytes at the start, then after each allocator row."""

    def __init__(self, tables: Tables) -> None:
        self._info = info = tables.info
        self._follows_arrays = bool(info.dropped.peak_used_bytes) or _has_arrays(tables)
        tables = with_measured_memory(tables)
        self.levels, self.peaks = unfollowed_bytes(tables)
        self.peak, self.final = _on_the_fullest_gpu(tables, self.levels)
        usual = _usual_bytes(tables) if self.peaks else Counter[Owner]()
        # The devices on which it is more than libraries' usual workspaces.
        self.owners = [owner for owner, peak in self.peaks.items() if peak > usual[owner]]
        self.matters = bool(self.owners) or info.dropped.peak_unfollowed_bytes > max(
            sum(usual.values()), USUAL_WORKSPACE_BYTES
        )
        # Only CUPTI tells of the driver's allocations, and PyTorch's files have none.
        watched = DRIVER.name in tables.stored("pools")["name"].to_pylist() or (
            info.sources == ("cupy",) and not info.why_lacking(GPU_ACTIVITY)
        )
        self.is_known = watched or bool(self.peak) or info.sources == ("numpy",)

    def described(self) -> TraceInfo:
        """The trace's info, with this memory among what it lacks if it matters."""
        if not self.matters:
            return self._info
        sentence = (
            f"{format_bytes(self.peak)} of GPU memory at its peak, and {format_bytes(self.final)} "
            f"at the end, belongs to {WHOSE}, such as plain cudaMalloc. "
            "It includes their caches, and is in no figure or finding about arrays."
        )
        lacks = self._info.lacks | {UNFOLLOWED_MEMORY: sentence}
        if not self._follows_arrays:
            lacks.setdefault(DEVICE_MEMORY, sentence)
        return self._info.replace(lacks=lacks)


def _on_the_fullest_gpu(tables: Tables, levels: Ints) -> tuple[int, int]:
    """The peak and the final amount."""
    each = [levels]
    if levels.any() and (gpus := Gpus(tables)).are_several:
        each = [unfollowed_bytes(gpus.only(gpu.owners))[0] for gpu in gpus.all]
    peak = max(tables.info.dropped.peak_unfollowed_bytes, *(int(own.max()) for own in each))
    return peak, max(int(own[-1]) for own in each)


def _has_arrays(tables: Tables) -> bool:
    arrays = Pools(tables).arrays()
    return any(arrays.rows_in(tables.stored(name)).any() for name in ("baseline", "allocator"))


def _usual_bytes(tables: Tables) -> Counter[Owner]:
    """How much of the driver's memory libraries' workspaces can explain, on each device."""
    pools, usual = Pools(tables), Counter[Owner]()
    rows = owned_rows(tables)
    taken = rows.filter(pools.driver.rows_in(rows))
    with_arrays = set(np.unique(ints(rows, "process", -1)[pools.arrays().rows_in(rows)]).tolist())
    threads = ints(tables.stored("threads"), "process", -1)
    for owner, own in by_owner(taken).items():
        marks = len(np.unique(ints(own, "addr")[ints(own, "bytes") == _MARK_OF_A_HANDLE]))
        # A program's own buffers may have that size too.
        handles = min(marks, int((threads == owner[0]).sum()))
        # A process that takes memory and has no array that is followed keeps its arrays elsewhere.
        is_foreign = owner[0] not in with_arrays and (ints(own, "step") > 0).any()
        usual[owner] = 0 if is_foreign else _PLAN_BYTES + _HANDLE_BYTES * max(handles, 1)
    return usual


def with_measured_memory(tables: Tables) -> Tables:
    """`tables`, with a baseline that also has what only the ledger or a refused request measured.

    No event explains such memory, so it is taken to be older than the recording.
    """
    older = [
        dict(level="segment", pool=DRIVER.name, inferred=True, bytes=size)
        | dict(process=process, device=device)
        for (process, device), size in _unexplained(tables).items()
        if size > USUAL_WORKSPACE_BYTES
    ]
    return tables.extended({"baseline": older})


def _unexplained(tables: Tables) -> dict[tuple[Any, Any], int]:
    ledger, ooms = tables.stored("ledger"), tables.stored("ooms")
    if not (ledger.num_rows or ooms.num_rows):
        return {}
    pools, rows = Pools(tables), owned_rows(tables)
    sizes, steps = ints(rows, "change"), ints(rows, "step")
    processes, devices = ints(rows, "process", -1), ints(rows, "device", -1)
    of_driver = pools.driver.rows_in(rows)
    found: dict[tuple[Any, Any], int] = {}

    times = np.maximum.accumulate(ints(tables.stored("allocator"), "time_ns"))
    kept = ints(ooms, "time_ns") > (tables.info.dropped.until_ns or 0)
    measured = ooms.filter(known(ooms, "driver_bytes") & kept).to_pylist()
    for owner, oom in {(oom["process"], oom["device"]): oom for oom in measured}.items():
        process, device = (-1 if part is None else part for part in owner)
        own = (processes == process) & (devices == device)
        so_far = steps <= np.searchsorted(times, oom["time_ns"], "right")
        found[owner] = oom["driver_bytes"] - int(sizes[own & so_far].sum())

    # A ledger is that of a trace's only process.
    named = tables.stored("processes")["id"].to_pylist() or rows["process"][:1].to_pylist()
    for part in ledger.filter(is_label(ledger, "part", LEDGER_PART)).to_pylist():
        owner = (next(iter(named), None), part["device"])
        rest = (part["bytes"] or 0) - int(sizes[of_driver & (devices == owner[1])].sum())
        found[owner] = max(found.get(owner, 0), rest)
    return found
