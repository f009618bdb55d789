"""Time that the host spent compiling kernels.

Compiling once is healthy, and CuPy keeps the result on disk. It earns a warning only if it goes
on happening, or if it spoils a measurement.
"""

import re
import zlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz._util.units import format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernel_name_parts import name_parts
from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.libraries import library_of_kernel
from cudaviz.analysis.time.cost_by_line import MATTERS_NS, Cause, CostByLine, subject, times
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.idle import Activity
from cudaviz.analysis.time.lookups import numbered, within
from cudaviz.analysis.time.work import UNKNOWN, threads_of
from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, label_codes

# A kernel may well be built for a few dtypes.
RECOMPILES = 4
RELOADS = 50
_SERIAL_NUMBER = re.compile(r"\d+")
_SIZE = re.compile(r"(?<!\d)(?<!float)(?<!int)(?<!complex)\d+")


def find(analysis: Analysis) -> Iterator[Finding]:
    yield from _of_recorded_compiles(analysis)
    yield from _of_sampled_compiles(analysis)


def _of_recorded_compiles(analysis: Analysis) -> Iterator[Finding]:
    timeline = analysis.timeline
    compiles, work = timeline.compiles, timeline.work
    if not compiles.num_rows:
        return
    start, end, process = (ints(compiles, name) for name in ("start_ns", "end_ns", "process"))
    place, cell = timeline.places(compiles), timeline.cells(process, start)
    built = ~np.asarray(compiles["cached"].fill_null(False), dtype=bool)
    # A compile that its line launches straight away was not asked for.
    launched = work.by_thread.first_after(threads_of(compiles), end - 1)
    on_demand = launched >= 0
    on_demand[on_demand] = timeline.place[launched[on_demand]] == place[on_demand]
    on_demand |= _is_launched_below(analysis, launched, ~on_demand & (launched >= 0))
    launched = np.where(on_demand & (launched < work.kernels), launched, -1)
    own = launched >= 0
    own[own] = timeline.own_kernel[launched[own]]
    codes, names = _names(timeline, launched)
    again = _again(codes, names, own | ~on_demand, built, within(cell, place))
    for_each_shape = _for_each_shape(
        compiles, codes, names, built & on_demand & ~own, within(cell, place)
    )

    costs = CostByLine(
        timeline,
        place=place,
        cell=cell,
        start=start,
        end=end,
        stack=ints(compiles, "stack_id", UNKNOWN),
        item=launched,
        duration=end - start,
        built=built,
        unasked=(end - start) * (built & on_demand),
        again=(end - start) * again,
        for_each_shape=(end - start) * for_each_shape,
        timed=(end - start) * _in_timing_loop(analysis, launched, own & built),
    )
    timed = costs["timed"]
    dominates = (timed >= MATTERS_NS) & (timed >= timeline.working_ns[costs.cell])
    warning = costs.matters(costs["again"] + costs["for_each_shape"]) | dominates
    for cause in costs.causes(warning, info=costs.matters(costs["unasked"])):
        kernels = dict.fromkeys(names[code] for code in pd.unique(codes[cause.events]))
        message, fix = _advice(cause, list(map(kernel_names(analysis), filter(None, kernels))))
        # One compile stays.
        repeated = (cause["again"] + cause["for_each_shape"]) * (1 - 1 / cause["occurrences"])
        is_fault = cause.severity == "warning"
        saves_ns = int(repeated) if is_fault and repeated else None
        yield cause.finding("compile_time", message, fix, saves_ns=saves_ns, actionable=is_fault)


def _is_launched_below(analysis: Analysis, launched: Ints, candidate: Mask) -> Mask:
    """Which compiles are of a function of the user's that then launches, as torch.compile's are."""
    timeline, is_below = analysis.timeline, np.zeros_like(candidate)
    sites = analysis.line_runs.sites_of(ints(timeline.compiles, "stack_id", UNKNOWN)[candidate])
    pairs = list(zip(sites.tolist(), timeline.stack[launched[candidate]].tolist(), strict=True))
    frames_of = analysis.libraries.frames_of
    below = {pair for pair in set(pairs) if any(f["id"] == pair[0] for f in frames_of(pair[1]))}
    is_below[candidate] = [pair in below for pair in pairs]
    return is_below


def _of_sampled_compiles(analysis: Analysis) -> Iterator[Finding]:
    """Compilers that have no source, such as Warp's and Taichi's, show only in the samples."""
    if not analysis.idle.has_samples_of(RECOMPILES * MATTERS_NS):
        return
    timeline, rows = analysis.timeline, analysis.idle.sampled
    rows = rows[rows["activity"] == Activity.COMPILING]
    gaps = rows.groupby(["cell", "place", "gap"], as_index=False).agg(
        start=("start", "min"),
        end=("end", "max"),
        stack=("stack", "last"),
        duration=("duration", "sum"),
        following=("following", "last"),
    )
    gaps = gaps[(gaps["duration"] >= MATTERS_NS) & (gaps["following"] >= 0)]
    kernels = map(timeline.full_kernel_name, gaps["following"])
    stems = [_stem(name_parts(kernel).function) for kernel in kernels]
    repeats = gaps.assign(stem=stems).groupby(["cell", "place", "stem"])["gap"].transform("size")
    gaps = gaps[repeats >= RECOMPILES]
    if gaps.empty:
        return
    columns = ("place", "cell", "start", "end", "stack", "duration")
    costs = CostByLine(timeline, **{name: gaps[name].to_numpy() for name in columns})
    warning = costs.matters(costs["duration"])
    for cause in costs.causes(warning, info=np.zeros_like(warning)):
        kernel = f"`{timeline.kernel_name(gaps['following'].iloc[cause.worst])}`"
        saves_ns = int(cause["duration"] * (1 - 1 / cause["occurrences"]))
        yield cause.finding("compile_time", *_shape_advice(cause, kernel), saves_ns=saves_ns)


def _stem(kernel: str) -> str:
    return _SERIAL_NUMBER.sub("", kernel).rstrip("_")


def _for_each_shape(
    compiles: pa.Table, codes: Ints, names: list[str], built: Mask, lines: Ints
) -> Mask:
    """Which compiles are of a library's source that differs only in its numbers, at one line."""
    # In a file without templates, only the names can tell that the shape is in the source.
    shapeless = [zlib.crc32(_SIZE.sub("", name).encode()) for name in names]
    is_first = ~pd.Index(within(lines, codes)).duplicated()
    has_template = known(compiles, "template")
    built = built & (has_template | is_first)
    templates = np.where(has_template, ints(compiles, "template"), np.array(shapeless)[codes])
    template, distinct = numbered(within(lines, templates))
    repeated: Mask = np.bincount(template[built], minlength=len(distinct)) >= RECOMPILES
    return np.asarray(built & repeated[template])


def _names(timeline: GpuTimeline, launched: Ints) -> tuple[Ints, list[str]]:
    """The kernel that each compile was for, as indices into names. The last name is blank."""
    codes, names = label_codes(timeline.compiles, "name")
    kernel_codes, kernels = label_codes(timeline.launches, "kernel")
    (named,) = np.nonzero(launched >= 0)
    launched_codes = kernel_codes[timeline.work.rows(launched[named])]
    codes = codes.copy()
    codes[named] = np.where(launched_codes < 0, -1, launched_codes + len(names))
    return codes, [*names, *kernels, ""]


def _again(codes: Ints, names: list[str], own: Mask, built: Mask, lines: Ints) -> Mask:
    """Which compiles are of one kernel of the user's, over and over at one line."""
    own = own & np.array([bool(name) and not library_of_kernel(name) for name in names])[codes]
    _, stems = np.unique(list(map(_stem, names)), return_inverse=True)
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
    synced = np.zeros(len(work) + 1, bool)
    synced[work.by_thread.last_until(threads_of(syncs), ints(syncs, "start_ns"))] = True
    (items,) = np.nonzero(np.isin(timeline.place, timeline.place[launched[candidate]]))
    runs = pd.Series(synced[items]).groupby(within(timeline.cell[items], timeline.place[items]))
    is_timed = np.zeros(len(work), bool)
    is_timed[items] = (runs.transform("size") > 1) & runs.transform("all")
    return candidate & is_timed[launched]


def _shape_advice(cause: Cause, kernel: str) -> tuple[str, str]:
    return (
        f"{subject(cause)} compiles {times(cause['occurrences'])}, which took the host "
        f"{format_duration(cause['duration'])}. It builds {kernel} anew for each shape or setting, "
        "so this never warms up.",
        cause.advice.compile_once,
    )


def _advice(cause: Cause, names: list[str]) -> tuple[str, str]:
    count, took = cause["occurrences"], format_duration(cause["duration"])
    kernels = f"`{names[0]}`" if names else "a kernel"
    if cause.severity == "warning" and cause["for_each_shape"] > cause["again"]:
        return _shape_advice(cause, kernels)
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
