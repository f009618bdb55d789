"""A chain of elementwise kernels, each of which writes a large array for the next to read."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.dataflow import connected
from cudaviz.analysis.memory.line_runs import NONE
from cudaviz.analysis.time.cost_by_line import MATTERS_NS, Cause, CostByLine, times
from cudaviz.analysis.time.lookups import compact
from cudaviz.trace.columns import Ints
from cudaviz.trace.stacks import place

# Shorter kernels wait for their launches, which is another finding.
SHORTEST_KERNEL_NS = 20_000
# A warning needs a chain that moves this many times the bytes of its fused form.
WARNING_TRAFFIC = 3
# An array with more uses is a loop's state, and no link of a formula.
MOST_USES = 8


def find(analysis: Analysis) -> Iterator[Finding]:
    if not (analysis.uses.are_recorded and analysis.uses.operands.num_rows):
        return
    timeline, work = analysis.timeline, analysis.work
    operands = _of_fusable_kernels(analysis)
    if (work.end - work.start)[operands["item"].unique()].sum() < MATTERS_NS:
        return
    operands = operands.assign(is_link=_is_link(analysis, operands))
    links = operands[operands["is_link"]]
    if links.empty:
        return
    writers = links.groupby("block")["item"].transform("first").to_numpy()
    chain_of = connected(len(work), writers, links["item"].to_numpy())
    operands = operands.assign(chain=chain_of[operands["item"]])
    operands = operands[operands["chain"].isin(chain_of[writers])]
    chains = _chains(analysis, operands)
    leader = chains["leader"].to_numpy()
    costs = CostByLine(
        timeline,
        place=timeline.place[leader],
        cell=timeline.cell[leader],
        stack=timeline.stack[leader],
        **{name: chains[name].to_numpy() for name in chains.columns.drop("leader")},
    )
    matters = costs.matter_together(costs["saves"])
    is_long = costs["traffic"] >= WARNING_TRAFFIC * costs["fused"]
    for cause in costs.causes(matters & is_long, info=matters):
        own = operands[operands["chain"].isin(chains.index[cause.events])]
        yield _finding(analysis, cause, own, own[own["chain"] == chains.index[cause.worst]])


def _of_fusable_kernels(analysis: Analysis) -> pd.DataFrame:
    """The operands of the long kernels that have a thread for each value of their last one."""
    timeline, work, operands = analysis.timeline, analysis.work, analysis.kernel_operands
    is_fusable = timeline.kernels_like(each.fusable_kernels for each in libraries().values())
    is_fusable &= work.end - work.start >= SHORTEST_KERNEL_NS
    operands = operands[is_fusable[operands["item"]]]
    items = operands["item"].to_numpy()
    threads = timeline.threads_launched[items]
    idle_threads = work.join(compact(timeline.launches, "block_x"), 0)[items]
    spare = threads - operands["elements"]
    operands = operands.assign(
        is_whole=(spare >= 0) & (spare < idle_threads) & (operands["offset"] == 0),
        is_output=~operands["item"].duplicated(keep="last"),
        traffic=np.minimum(operands["elements"], threads) * operands["item_bytes"],
    )
    # A reduction has more threads than results.
    fitting = operands["item"][operands["is_output"] & (spare < idle_threads)]
    return operands[operands["item"].isin(fitting)]


def _is_link(analysis: Analysis, operands: pd.DataFrame) -> "pd.Series[bool]":
    """Which are of arrays that one stretch of such kernels writes and reads, and nothing else."""
    uses, runs, lifetimes = analysis.uses, analysis.line_runs, analysis.blocks
    arrays = operands.groupby("block").agg(
        rows=("row", "size"), is_whole=("is_whole", "all"), is_new=("is_new", "first")
    )
    blocks = arrays.index.to_numpy()
    all_rows = np.bincount(uses.block + 1, minlength=len(uses.last) + 1)[1:]
    is_link = arrays["is_whole"] & arrays["is_new"] & arrays["rows"].between(2, MOST_USES)
    is_link &= (arrays["rows"] == all_rows[blocks]) & uses.are_known[blocks]
    is_link &= lifetimes.columns.freed[blocks] < lifetimes.end_row
    # Other work in between may need to come first, or a loop may have begun its next round.
    is_other = np.ones(len(uses.block), bool)
    is_other[operands["row"]] = False
    others = np.cumsum(is_other)
    is_link &= others[uses.first[blocks]] == others[uses.last[blocks]]
    last_rows = runs.rows_before(uses.last_ns[blocks]) - 1
    first_rows = np.maximum(lifetimes.columns.allocated[blocks], NONE)
    is_link &= runs.passage[first_rows] == runs.passage[last_rows]
    return operands["block"].isin(blocks[is_link])


def _chains(analysis: Analysis, operands: pd.DataFrame) -> pd.DataFrame:
    """What each chain moves and takes. Its `leader` is a kernel of its costliest line."""
    work, same = analysis.work, ["block", "offset", "is_output"]
    moved = operands.drop_duplicates(["item", *same])
    kernels = moved.groupby("item", as_index=False).agg(
        chain=("chain", "first"), traffic=("traffic", "sum")
    )
    items = kernels["item"].to_numpy()
    starts, ends = work.start[items], work.end[items]
    kernels = kernels.assign(
        start=starts, end=ends, duration=ends - starts, place=analysis.timeline.place[items]
    )
    kernels["rate"] = kernels["traffic"] / kernels["duration"]
    kernels["of_line"] = kernels.groupby(["chain", "place"])["duration"].transform("sum")
    by_chain = kernels.groupby("chain")
    chains = by_chain.agg(
        start=("start", "min"),
        end=("end", "max"),
        duration=("duration", "sum"),
        traffic=("traffic", "sum"),
        kernels=("item", "size"),
    )
    kept = operands[~operands["is_link"]].drop_duplicates(["chain", *same])
    chains["fused"] = kept.groupby("chain")["traffic"].sum().reindex(chains.index, fill_value=0)
    # At the chain's best rate. What its kernels take beyond that is arithmetic, which stays.
    saves = (chains["traffic"] - chains["fused"]) / by_chain["rate"].max()
    return chains.assign(saves=saves.astype(np.int64), leader=items[by_chain["of_line"].idxmax()])


def _finding(
    analysis: Analysis, cause: Cause, operands: pd.DataFrame, sample: pd.DataFrame
) -> Finding:
    timeline, peak, count = analysis.timeline, analysis.peak, cause["occurrences"]
    items: Ints = sample["item"].unique()
    lines = list(map(timeline.file_and_line, pd.unique(timeline.place[items]).tolist()))
    links = sample[sample["is_link"]]
    who, at = "This line runs", ""
    if len(lines) > 1:
        at = f" from {place(analysis, *lines[0])} to {place(analysis, *lines[-1])}"
        if len({file for file, _ in lines}) == 1:
            # A statement's first line may run last.
            numbers = sorted(line or 0 for _, line in lines)
            at = f" from {place(analysis, lines[0][0], numbers[0])} to line {numbers[-1]}"
        who = f"The lines{at} run"
    moved, fused = (format_bytes(cause[figure] / count) for figure in ("traffic", "fused"))
    message = (
        f"{who} {len(items)} elementwise kernels in a row, {times(count)}, for "
        f"{format_duration(cause['duration'])} in all. They pass on arrays of "
        f"{format_bytes(links['bytes'].max())}, and so move {moved} where one kernel would move "
        f"{fused}."
    )
    fix = f"{cause.advice.fuse.format(at=at)}."
    if called := analysis.libraries.function_below_line(cause.stack_id):
        fix = f"`{called}` runs them. Write its formula yourself. {fix}"
    lowered = peak.replayed(operands["block"][operands["is_link"]].unique())
    return cause.finding(
        "unfused",
        message,
        fix,
        severity="info" if called else cause.severity,
        saves_ns=cause["saves"],
        saves_bytes=peak.bytes - lowered if peak.is_known else None,
        covers=tuple(lines),
    )
