"""The host's own work keeps the GPU idle, again and again or for most of a cell that uses it."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_duration, format_share
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding
from cudaviz.analysis.time.cost_by_line import (
    HABIT,
    MATTERS_NS,
    MATTERS_SHARE,
    Cause,
    CostByLine,
    in_loops,
    times,
    who_does,
)
from cudaviz.analysis.time.idle import FIRST_USES, Activity
from cudaviz.analysis.time.lookups import Coverage
from cudaviz.trace.columns import Ints, ints, is_label
from cudaviz.trace.stacks import place

# Compiled code leaves no frame, so only the line's text tells.
_WRITES = re.compile(r"\.(im|video_?)?write\w*\(|\.(tofile|dump|append_data)\(")
_CLEARS_A_CACHE = re.compile(r"cache\w*(\(\))?\.clear\(")
# The GPU cannot do this work. The patterns are in a "package.function".
_READS_TEXT = r"numpy\S*\.(loadtxt|genfromtxt)\b"
_USES_CHUNKS = r"\b(h5py|zarr|netCDF4)\b"
_FILES = {
    _READS_TEXT: "Parsing text is slow. Convert the file once, and read it with `np.load`.",
    r"numpy\S*\.savetxt\b|pandas\S*\.to_csv\b": (
        "Formatting numbers as text is slow. If a binary file will do, write it with `np.save`."
    ),
    r"\b(PIL|imageio|skimage|tifffile|numpy)\S*\.(save|imsave|imwrite|savez_compressed)\b": (
        "This encodes and writes a file. Hand that to a `ThreadPoolExecutor`, or compress less."
    ),
    _USES_CHUNKS: (
        "This works on a file. If each round opens it, open it only once. Otherwise read or write "
        "less, or give its datasets chunks in the shape of what one round touches."
    ),
}
_WRITE_LESS = " Or write less often."
# What the lines of a cell must cost together: between its kernels, or else in all.
RECURRING_NS, RECURRING_SHARE = 50_000_000, 0.3
ONE_OFF_NS, ONE_OFF_SHARE = 500_000_000, 0.5
# A line or a loop that computes by itself for this long need only matter.
OWN_LINE_NS = 1_000_000_000
# A cell that plots is there to plot, unless it computes at least this much.
PLOTTED_KERNELS = 100
# A gap counts as recurring up to this many times the usual one at its line.
_USUAL_GAPS = 3
_MOST_LINES_A_CELL = 3


def find(analysis: Analysis, explained: Ints = NO_EVENTS) -> Iterator[Finding]:
    if not analysis.idle.has_samples_of(RECURRING_NS):
        return
    rows = _candidates(analysis, explained)
    if rows.empty:
        return
    rows = _with_long_loops_as_one_line(rows)
    columns: dict[str, Any] = {
        name: rows[name].to_numpy()
        for name in ("place", "cell", "start", "end", "stack", "duration", "cpu", "recurring")
    }
    costs = CostByLine(
        analysis.timeline,
        **columns,
        occurrences=~rows.duplicated(["place", "gap"]).to_numpy(),
        # A wait after the last kernel, as for a sleep or a save, holds nothing up.
        holding=np.where(rows["following"] >= 0, rows["duration"], rows["cpu"]),
        own=rows["own"].to_numpy(),
        plotting=(rows["duration"] * (rows["activity"] == Activity.PLOTTING)).to_numpy(),
        twin=(rows["duration"] * _runs_the_gpus_lines(analysis, rows)).to_numpy(),
    )
    figures = ("duration", "recurring", "holding", "own", "plotting", "twin")
    lines = pd.DataFrame({name: costs[name] for name in figures})
    cells = _cells(analysis).loc[costs.cell].reset_index(drop=True)
    is_plot = 2 * lines["plotting"] > lines["duration"]

    def stands_out(cost: "pd.Series[int]", least_ns: int, share: float, whole: str) -> Any:
        of_cells = cost.groupby(costs.cell)
        is_costly = of_cells.transform("sum") >= np.maximum(least_ns, share * cells[whole])
        rank = of_cells.rank(method="first", ascending=False)
        matters = (cost >= MATTERS_SHARE * cells[whole]) & (rank <= _MOST_LINES_A_CELL)
        return (is_costly & (cost >= MATTERS_NS) & (matters | (rank == 1))).to_numpy()

    recurring = lines["recurring"] * (~is_plot | (cells["kernels"] >= PLOTTED_KERNELS))
    warning = stands_out(recurring, RECURRING_NS, RECURRING_SHARE, "working_ns")
    warning = warning | stands_out(lines["holding"] * ~is_plot, ONE_OFF_NS, ONE_OFF_SHARE, "ns")
    is_long = lines["own"] >= np.maximum(OWN_LINE_NS, MATTERS_SHARE * cells["ns"])
    warning = warning | stands_out(lines["own"] * is_long, OWN_LINE_NS, MATTERS_SHARE, "ns")
    remark = stands_out(lines["duration"] * is_plot, ONE_OFF_NS, ONE_OFF_SHARE, "ns")
    is_twin = (2 * lines["twin"] > lines["duration"]).to_numpy()
    warning, remark = warning & ~is_twin, remark | (warning & is_twin)
    small = lines["recurring"] * (~warning & (recurring > 0))
    for cause in costs.causes(warning, info=remark):
        own = rows.iloc[cause.events]
        whole_ns = cells["ns"].groupby(costs.cell).first()[own["cell"].unique()].sum()
        message, fix = _message(analysis, cause, own, whole_ns), _fix(analysis, cause, own)
        saves_ns = cause["duration"]
        # Work that is spread over many lines is told at the costliest.
        others = small[np.isin(costs.cell, own["cell"]) & (small > 0)]
        if cause["duration"] < MATTERS_SHARE * whole_ns and others.sum() > saves_ns:
            saves_ns += int(others.sum())
            message += (
                f" With {format_count(len(set(costs.place[others.index])), 'other line')} of its "
                f"loop, it is {format_duration(saves_ns)}, or {format_share(saves_ns / whole_ns)}."
            )
        yield cause.finding("host_bound", message, fix, saves_ns=saves_ns)


def _candidates(analysis: Analysis, explained: Ints) -> pd.DataFrame:
    rows, stalls, work = analysis.idle.sampled, analysis.stalls, analysis.work
    # Where the host and the GPU take even turns, the wait between them has the finding.
    waits = explained[stalls.drained[explained] > 0]
    resumed = stalls.resumed[waits]
    turns = Coverage(work.process[resumed], stalls.end[waits], work.launch[resumed])
    is_turn = turns.between(*(rows[name].to_numpy() for name in ("process", "start", "end"))) > 0
    rows = rows[
        rows["activity"].isin([Activity.WORK, Activity.PLOTTING])
        & rows["cell"].isin(_computing_cells(analysis))
        & ~rows["is_first_use"]
        & ~is_turn
    ]
    between = rows["duration"] * rows["is_between"]
    gap_ns = between.groupby([rows["place"], rows["gap"]]).transform("sum")
    gaps = gap_ns.where(~rows.duplicated(["place", "gap"]) & (gap_ns > 0))
    lines = gaps.groupby([rows["cell"], rows["place"]])
    usual_share = (_USUAL_GAPS * lines.transform("median") / gap_ns).clip(upper=1)
    recurring = (between * usual_share).where(lines.transform("count") >= HABIT, 0)
    own = rows["cpu"] * ~rows["in_library"]
    return rows.assign(recurring=recurring.fillna(0).astype(np.int64), own=own, line=rows["place"])


def _with_long_loops_as_one_line(rows: pd.DataFrame) -> pd.DataFrame:
    """Lines that take turns between two kernels are a Python loop. Its costliest stands for it.

    That becomes each row's `place`, and `line` stays the row's own.
    """
    of_gaps = rows.groupby(["cell", "gap"])["own"].transform("sum")
    if not (is_chosen := (of_gaps >= OWN_LINE_NS) & (rows["own"] > 0)).any():
        return rows
    keys = ["cell", "gap", "place"]
    spans = dict(start=("start", "min"), end=("end", "max"), idle=("own", "sum"))
    lines = rows[is_chosen].groupby(keys, as_index=False).agg(**spans)
    lines = in_loops(lines.assign(sample=lines["place"]))
    lines = lines[lines.groupby("loop")["idle"].transform("sum") >= OWN_LINE_NS]
    leaders = rows.join(lines.astype({"leader": "Int64"}).set_index(keys)["leader"], on=keys)
    return rows.assign(place=leaders["leader"].fillna(rows["place"]).astype(np.int64))


def _runs_the_gpus_lines(analysis: Analysis, rows: pd.DataFrame) -> "pd.Series[bool]":
    """Where a function that is given GPU arrays elsewhere is given none, as for a reference."""
    launching = pd.unique(analysis.timeline.place[: analysis.work.kernels])
    return rows["innermost"].isin(launching) & (rows["innermost"] != rows["line"])


def _computing_cells(analysis: Analysis) -> Ints:
    """A cell whose kernels only put data in place is one that loads it."""
    timeline = analysis.timeline
    placing = timeline.kernels_like(each.placing_kernels for each in libraries().values())
    kernels = slice(timeline.work.kernels)
    return pd.unique(timeline.cell[kernels][~placing[kernels]])


def _cells(analysis: Analysis) -> pd.DataFrame:
    """Each cell's kernels, its time from the first to the last, and its whole time."""
    timeline, work, rows = analysis.timeline, analysis.work, analysis.idle.sampled
    kernels = pd.DataFrame(dict(cell=timeline.cell, start=work.start, end=work.end))[: work.kernels]
    spans = dict(start=("start", "min"), end=("end", "max"))
    working = kernels.groupby("cell").agg(**spans, kernels=("cell", "size"))
    whole = pd.concat([working.reset_index(), rows[["cell", *spans]]]).groupby("cell").agg(**spans)
    # A cold start must not hide a loop that is slow in every run.
    aside = rows["duration"][rows["is_between"] & (rows["activity"] == Activity.ASIDE)]
    processes = np.array([timeline.process_of(cell) for cell in working.index])
    starts, ends = working["start"].to_numpy(), working["end"].to_numpy()
    first_uses = sum(analysis.idle.in_part(part, processes, starts, ends) for part in FIRST_USES)
    first_uses += aside.groupby(rows["cell"]).sum().reindex(working.index, fill_value=0).to_numpy()
    return working.assign(working_ns=ends - starts - first_uses, ns=whole["end"] - whole["start"])


def _message(analysis: Analysis, cause: Cause, rows: pd.DataFrame, whole_ns: int) -> str:
    verb = "compute" if 2 * cause["cpu"] >= cause["duration"] else "wait"
    who = who_does(cause, rows.groupby("cell")["line"], f"{verb}s", verb)
    message = (
        f"{who} on the host while the GPU has nothing to do: "
        f"{times(cause['occurrences'])}, for {format_duration(cause['duration'])} in all, which is "
        f"{format_share(cause['duration'] / whole_ns)} of the time."
    )
    timeline = analysis.timeline
    inner = rows["duration"].groupby(timeline.places_of_stacks(rows["stack"].to_numpy())).sum()
    if (where := timeline.file_and_line(inner.index[int(inner.argmax())])) != (
        cause.file,
        cause.line,
    ):
        share = format_share(inner.max() / cause["duration"])
        return f"{message} Of that, {share} is at {place(analysis, *where)}."
    function = _main_callee(analysis, rows)
    return f"{message} Most of that is in `{function}`." if function else message


def _by_stack(rows: pd.DataFrame) -> Counter[int]:
    totals = rows.groupby("stack")["duration"].sum()
    return Counter(dict(zip(totals.index, totals, strict=True)))


def _main_callee(analysis: Analysis, rows: pd.DataFrame) -> str | None:
    """The library's function that has most of the time, if one has."""
    callees = Counter[str | None]()
    for stack, duration in _by_stack(rows).items():
        callees[analysis.libraries.function_below_line(stack)] += duration
    function, duration = callees.most_common(1)[0]
    return function if 2 * duration > callees.total() else None


def _fix(analysis: Analysis, cause: Cause, rows: pd.DataFrame) -> str:
    if 2 * cause["plotting"] > cause["duration"]:
        return "Plot less often, or keep the results and plot them once the GPU has finished."
    if 2 * cause["twin"] > cause["duration"]:
        return (
            "The same lines also run on the GPU, from another call. If this one is a reference to "
            "compare with, leave it. Otherwise give it the GPU's arrays too."
        )
    ((stack, _),) = _by_stack(rows).most_common(1)
    called = " ".join(".".join(each) for each in analysis.idle.doing(stack).called)
    for advice in libraries().values():
        for pattern, fix in advice.slow_calls.items():
            if re.search(pattern, called):
                return fix
    repeats = cause["occurrences"] >= HABIT
    for pattern, fix in _FILES.items():
        if re.search(pattern, called):
            return fix + _WRITE_LESS * (repeats and pattern not in (_READS_TEXT, _USES_CHUNKS))
    if repeats and _WRITES.search(cause.source):
        return (
            "Write less often, or let the GPU go on meanwhile: hand each write to a "
            "`ThreadPoolExecutor(1)`, which keeps their order, and shut it down before closing."
        )
    if repeats and _CLEARS_A_CACHE.search(cause.source):
        return (
            "This empties a cache, such as that of FFT plans, which the next round fills again. "
            "Keep the cache if its memory allows, and clear it once after the loop."
        )
    if 2 * cause["cpu"] < cause["duration"]:
        ahead = (
            "Have several threads fetch the inputs ahead of their use, as `ThreadPoolExecutor.map` "
            "does, or take the wait away."
            if repeats
            else "Keep what it fetches for the next run, or let the GPU start on the first part."
        )
        return f"It waits for something else, such as a file, a queue or a sleep. {ahead}"
    if _prepares_an_upload(analysis, stack):
        return (
            "This readies an upload. Make the data as one contiguous array of its final type, or "
            f"make it {cause.advice.on_the_gpu}. {cause.advice.pin_upload * repeats}"
        ).rstrip()
    if function := _main_callee(analysis, rows):
        first = f"Give `{function}` less to do, or do its work {cause.advice.on_the_gpu}"
    else:
        first = (
            "If this is a Python loop, work on whole arrays. Otherwise do it "
            + cause.advice.on_the_gpu
        )
    once = " If it gives the same in every round, do it once before the loop." * repeats
    rest = "What must stay on the host can be shared among several processes."
    if cause["occurrences"] == 1:
        rest = f"{rest} If this is only a reference for the GPU's result, leave it."
    return f"{first}.{once} {rest}"


def _prepares_an_upload(analysis: Analysis, stack: int) -> bool:
    """Whether the time is inside the library's call that uploads, and not in its arguments."""
    copies = analysis.stored("copies")
    is_inside = bool(analysis.libraries.calls_below_line(stack))
    return (
        is_inside and stack in ints(copies, "stack_id")[is_label(copies, "kind", "host_to_device")]
    )
