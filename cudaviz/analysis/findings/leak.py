"""A line whose live bytes grow with each rerun of its cell, or each round of its loop."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.advice import advice_for
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.growth import Growth, growths
from cudaviz.analysis.memory.histories import History, histories
from cudaviz.analysis.memory.work_on_blocks import WorkOnBlocks
from cudaviz.trace.gpus import owner_of
from cudaviz.trace.pools import DEVICE, Pool
from cudaviz.trace.stacks import place

# Less than this is not reported.
SMALLEST_LEAK = 2**20
# A warning needs this much, and this part of all that is live beside it.
WARNING_BYTES = 8 * 2**20
WARNING_SHARE = 1 / 100


def find(analysis: Analysis) -> Iterator[Finding]:
    if analysis.notebook is None:
        return _leaks(analysis)
    # Growth shows against a cell's earlier runs, of which its own trace has only what is live.
    start_ns = analysis.info.start_ns or 0
    grown = [each for each in _leaks(Analysis(analysis.notebook)) if _ends_after(each, start_ns)]
    lines = {(each.file, each.line) for each in grown}
    older = (each for each in _leaks(analysis) if not _ends_after(each, start_ns))
    return chain(grown, (each for each in older if (each.file, each.line) not in lines))


def _ends_after(finding: Finding, at_ns: int) -> bool:
    return not pd.isna(finding.end_ns) and finding.end_ns >= at_ns


def _leaks(analysis: Analysis) -> Iterator[Finding]:
    analysis = analysis.before_exits()
    # The arrays that led to a failed request are often freed as its exception unwinds.
    failed = {owner_of(failure.facts): failure.row for failure in analysis.failed_requests}
    found: dict[object, Finding] = {}
    for row in (analysis.blocks.end_row, *failed.values()):
        for blocks in histories(analysis.blocks, row, SMALLEST_LEAK, analysis.gpus.are_several):
            work = WorkOnBlocks(analysis.uses, analysis.timeline)
            by_line: dict[object, list[Growth]] = {}
            for growth in growths(blocks, work, SMALLEST_LEAK):
                by_line.setdefault(growth.kept.call("line")[0], []).append(growth)
            for line, grown in by_line.items():
                finding = _finding([each for each in grown if each.is_clear] or grown, blocks)
                process = blocks[:1].column("process")[0]
                found.setdefault((blocks.memory, process, finding.owners, line), finding)
    return iter(found.values())


def _finding(grown: list[Growth], blocks: History) -> Finding:
    lifetimes = blocks.lifetimes
    worst = max(grown, key=lambda growth: growth.kept.bytes.sum())
    kept = np.concatenate([growth.kept.positions for growth in grown])
    ends = lifetimes.frame(np.array([kept.min(), kept.max()]))
    newest, size = ends.iloc[-1], int(lifetimes.columns.bytes[kept].sum())
    is_costly = size >= max(WARNING_BYTES, blocks.kept.bytes.sum() * WARNING_SHARE)
    unit = "runs of its cell" if worst.by_cell else "rounds of its loop"
    after = f"{worst.rounds:,} {unit}, about {format_bytes(size / worst.rounds)} from each"
    if not worst.by_cell and worst.kept.allocated[0] < 0:
        # The rounds before the trace's first event count as one.
        after = f"{worst.rounds:,} or more {unit}"
    pool = lifetimes.pools.get(newest["pool"], newest["process"])
    memory = "" if pool.memory == DEVICE else " of host memory"
    return Finding(
        kind="leak",
        severity="warning" if worst.is_clear and is_costly else "info",
        file=newest["file"],
        line=newest["line"],
        bytes=size,
        occurrences=len(kept),
        message=f"{place(lifetimes.tables, newest['file'], newest['line'])} keeps more each time: "
        f"{format_bytes(size)}{memory} in {format_count(len(kept), 'block')} is still live after "
        f"{after}{', and has not been used since' * worst.is_unused}."
        + ("" if worst.is_clear else " This may be meant."),
        fix=_fix(pool, worst),
        start_ns=ends["allocated_ns"].min(),
        end_ns=ends["allocated_ns"].max(),
        stack_id=newest["stack_id"],
        owners=(owner_of(newest),) * (pool.memory == DEVICE),
    )


def _fix(pool: Pool, growth: Growth) -> str:
    advice = advice_for(pool.library)
    if growth.shape == "librarys":
        return advice.librarys_cache
    if growth.shape == "joined":
        return (
            "Each round copies the whole array into a longer one. Keep only what you need, or "
            "allocate it once at its final size and fill it."
        )
    if growth.by_cell and advice.rerun_leak:
        return advice.rerun_leak
    return advice.leak if pool.memory == DEVICE else advice.host_leak
