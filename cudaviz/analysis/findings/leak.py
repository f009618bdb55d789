"""A line whose live bytes grow with each rerun of its cell, or each round of its loop."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz.analysis.blocks import Lives
from cudaviz.analysis.findings.finding import Finding
from cudaviz.analysis.growth import Growth, growths
from cudaviz.trace.columns import is_label
from cudaviz.trace.schema import HOST_POOL
from cudaviz.trace.stacks import place, stack
from cudaviz.trace.tables import Tables
from cudaviz.units import format_bytes, format_count

# Less than this is not reported.
SMALLEST_LEAK = 2**20
# A warning needs this much, and this part of all that is live beside it.
WARNING_BYTES = 8 * 2**20
WARNING_SHARE = 1 / 100


def find(tables: Tables) -> Iterator[Finding]:
    lives = Lives.of(tables)
    # The arrays that led to a failed request are often freed as its exception unwinds.
    failed = np.flatnonzero(is_label(tables.stored("allocator"), "action", "oom"))
    reported: set[tuple[int, int]] = set()
    for row in (lives.end_row, *failed[-1:].tolist()):
        by_line: dict[tuple[int, int], list[Growth]] = {}
        for growth in growths(lives, row, SMALLEST_LEAK):
            by_line.setdefault((growth.memory, growth.line), []).append(growth)
        for line, found in by_line.items():
            if line not in reported:
                reported.add(line)
                yield _finding([each for each in found if each.is_clear] or found, lives)


def _finding(found: list[Growth], lives: Lives) -> Finding:
    tables = lives.tables
    worst = max(found, key=lambda growth: lives.pieces.bytes[growth.kept].sum())
    kept = lives.frame(np.sort(np.concatenate([growth.kept for growth in found])))
    newest, size = kept.iloc[-1], int(kept["bytes"].sum())
    is_costly = size >= max(WARNING_BYTES, worst.all_live_bytes * WARNING_SHARE)
    rounds = format_count(worst.rounds, *_ROUND_NAMES[worst.by_cell])
    memory = " of host memory" if newest["pool"] in (HOST_POOL, "pinned") else ""
    return Finding(
        kind="leak",
        severity="warning" if worst.is_clear and is_costly else "info",
        file=newest["file"],
        line=newest["line"],
        bytes=size,
        occurrences=len(kept),
        message=f"{place(tables, newest['file'], newest['line'])} keeps more each time: "
        f"{format_bytes(size)}{memory} in {format_count(len(kept), 'block')} is still live after "
        f"{rounds}, about {format_bytes(size / worst.rounds)} from each."
        + ("" if worst.is_clear else " This may be meant."),
        fix=_fix(newest, worst, tables),
        start_ns=kept["allocated_ns"].min(),
        end_ns=kept["allocated_ns"].max(),
        stack_id=newest["stack_id"],
    )


_ROUND_NAMES = {
    True: ("run of its cell", "runs of its cell"),
    False: ("round of its loop", "rounds of its loop"),
}


def _fix(block: pd.Series, growth: Growth, tables: Tables) -> str:  # type: ignore[type-arg]
    if block["pool"] == "torch":
        return "Keep only what you need from each step: a number with .item(), or a copy with .cpu()."
    fix = "cudaviz.holders() names what keeps them. "
    if stack(tables, block["stack_id"])["file"].astype("string").str.contains("/fft/").any():
        fix += "FFT plans are cached for each size: cupy.fft.config.get_plan_cache().clear(). "
    if growth.by_cell:
        return f"{fix}If that is an old output or traceback, run %cudaviz release."
    host = "" if block["pool"] == HOST_POOL else ", move it to the host with .get()"
    return f"{fix}Keep only what you need: reduce it{host}, or .copy() a slice of it."
