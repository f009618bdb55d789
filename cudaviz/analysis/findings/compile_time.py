"""Time that the host spent compiling kernels.

Compiling once is healthy, and CuPy keeps the result on disk. It earns a warning only if it goes
on happening, or if it spoils a measurement.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.libraries import library_of_kernel
from cudaviz.analysis.time.cost_by_line import MATTERS_NS, Cause, CostByLine, subject, times
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.lookups import numbered, within
from cudaviz.analysis.time.work import UNKNOWN
from cudaviz.trace.columns import Ints, Mask, ints, is_label, label_codes

# A kernel may well be built for a few dtypes.
RECOMPILES = 4
RELOADS = 50
_SERIAL_NUMBER = re.compile(r"\d+")


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline = analysis.timeline
    compiles, work = timeline.compiles, timeline.work
    if not compiles.num_rows:
        return
    start, end, process = (ints(compiles, name) for name in ("start_ns", "end_ns", "process"))
    place, cell = timeline.places(compiles), timeline.cells(process, start)
    built = ~np.asarray(compiles["cached"].fill_null(False), dtype=bool)
    # A compile that its line launches straight away was not asked for.
    launched = work.by_thread.first_after(
        within(process, ints(compiles, "thread", UNKNOWN)), end - 1
    )
    on_demand = launched >= 0
    on_demand[on_demand] = timeline.place[launched[on_demand]] == place[on_demand]
    launched = np.where(on_demand & (launched < work.kernels), launched, -1)
    own = launched >= 0
    own[own] = timeline.own_kernel[launched[own]]
    codes, names = _names(timeline, launched)
    again = _again(codes, names, own | ~on_demand, built, within(cell, place))

    costs = CostByLine(
        timeline,
        place=place,
        cell=cell,
        start=start,
        end=end,
        stack=ints(compiles, "stack_id", UNKNOWN),
        duration=end - start,
        built=built,
        unasked=(end - start) * (built & on_demand),
        again=(end - start) * again,
        timed=(end - start) * _in_timing_loop(analysis, launched, own & built),
    )
    timed = costs["timed"]
    dominates = (timed >= MATTERS_NS) & (timed >= timeline.working_ns[costs.cell])
    warning = costs.matters(costs["again"]) | dominates
    for cause in costs.causes(warning, info=costs.matters(costs["unasked"])):
        kernels = dict.fromkeys(names[code] for code in pd.unique(codes[cause.events]))
        yield cause.finding("compile_time", *_advice(cause, list(filter(None, kernels))))


def _names(timeline: GpuTimeline, launched: Ints) -> tuple[Ints, list[str]]:
    """The kernel that each compile was for, as indices into names. The last name is blank."""
    codes, names = label_codes(timeline.compiles, "name")
    kernel_codes, kernels = label_codes(timeline.launches, "kernel")
    (known,) = np.nonzero(launched >= 0)
    launched_codes = kernel_codes[timeline.work.rows(launched[known])]
    codes = codes.copy()
    codes[known] = np.where(launched_codes < 0, -1, launched_codes + len(names))
    return codes, [*names, *kernels, ""]


def _again(codes: Ints, names: list[str], own: Mask, built: Mask, lines: Ints) -> Mask:
    """Which compiles are of one kernel of the user's, over and over at one line."""
    own = own & np.array([bool(name) and not library_of_kernel(name) for name in names])[codes]
    _, stems = np.unique([_SERIAL_NUMBER.sub("", name) for name in names], return_inverse=True)
    kernel, distinct = numbered(within(lines, stems[codes]))
    builds, loads = (
        np.bincount(kernel[each], minlength=len(distinct)) for each in (own & built, own)
    )
    repeated: Mask = (builds >= RECOMPILES) | (loads >= RELOADS)
    return np.asarray(own & repeated[kernel])


def _in_timing_loop(analysis: Analysis, launched: Ints, candidate: Mask) -> Mask:
    """Which compiles are at a line that is run again and again, with a sync after every run."""
    if not candidate.any():
        return candidate
    timeline, syncs = analysis.timeline, analysis.stored("syncs")
    work = timeline.work
    syncs = syncs.filter(~is_label(syncs, "kind", "stream_wait_event"))
    threads = within(ints(syncs, "process"), ints(syncs, "thread", UNKNOWN))
    synced = np.zeros(len(work) + 1, bool)
    synced[work.by_thread.last_until(threads, ints(syncs, "start_ns"))] = True
    (items,) = np.nonzero(np.isin(timeline.place, timeline.place[launched[candidate]]))
    runs = pd.Series(synced[items]).groupby(within(timeline.cell[items], timeline.place[items]))
    is_timed = np.zeros(len(work), bool)
    is_timed[items] = (runs.transform("size") > 1) & runs.transform("all")
    return candidate & is_timed[launched]


def _advice(cause: Cause, names: list[str]) -> tuple[str, str]:
    count, took = cause["occurrences"], format_duration(cause["duration"])
    kernels = f"`{names[0][:80]}`" if names else "a kernel"
    if cause.severity == "warning" and cause["again"]:
        verb = "compiles" if 2 * cause["built"] >= count else "loads"
        return (
            f"{subject(cause)} {verb} {kernels} {times(count)}, which took the host {took}. "
            "Its source, or the object that holds it, is new each time.",
            "Make the kernel once, outside the loop, and pass what changes as an argument "
            "instead of writing it into the source.",
        )
    if count > 1:
        kernels = (
            f"{count:,} kernels, {kernels} among them,"
            if len(names) > 1
            else f"{kernels} {times(count)}"
        )
    message = (
        f"{subject(cause)} compiles and loads {kernels} on first use, which took the host {took}."
    )
    if cause.severity == "warning":
        return (
            f"{message} The line is run and synchronised repeatedly, as if timed, and its first "
            "run is mostly compilation.",
            f"Run the kernel once before timing it, or use {cause.advice.benchmark}, which warms "
            "up. A source that stays the same is compiled only once, and then cached on disk.",
        )
    return message, f"Nothing, if this is a first run. {cause.advice.compile_cache}"
