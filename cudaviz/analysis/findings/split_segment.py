"""A small array that keeps a large freed segment from going back to the driver."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.memory.oom_causes import on_device
from cudaviz.analysis.memory.segments import origin, split_segments
from cudaviz.trace.columns import Ints
from cudaviz.trace.gpus import owner_of

# A segment counts when it has this much free, and its blocks take no more than this part of it.
SMALLEST_GAP = 32 * 2**20
LARGEST_PIN_SHARE = 1 / 4
# A warning needs this much that nothing has used since, in one line's segments, and this part of
# what its device has reserved. A working program splits and refills its segments all the time.
WARNING_BYTES = 128 * 2**20
WARNING_SHARE = 1 / 2
_DEVICE = ["process", "device"]


def find(analysis: Analysis, explained: Ints = NO_EVENTS) -> Iterator[Finding]:
    segments = analysis.segments
    live = segments.live_before(segments.end_row) & segments.in_pools(analysis.pools.splitting)
    sizes = segments.columns.bytes[live]
    if sizes.max(initial=0) < SMALLEST_GAP:
        return
    split = split_segments(analysis.blocks, segments, segments.end_row)
    split = split[
        (split["free_bytes"] >= SMALLEST_GAP)
        & (split["used_bytes"] <= split["bytes"] * LARGEST_PIN_SHARE)
    ]
    if split.empty:
        return
    is_wasted = _idle(split, analysis.blocks)
    for failure in (analysis.failed_requests[position] for position in explained):
        if failure.kind == "oom_fragmentation":
            # Its finding has already told of the segments that were split by then.
            is_earlier = split["pin_allocated_row"].fillna(-1) < failure.row
            is_wasted &= ~(is_earlier & on_device(split, failure))
    split = split.assign(wasted=split["free_bytes"].where(is_wasted, 0))
    devices = [segments.column(name, live) for name in _DEVICE]
    reserved = pd.Series(sizes).groupby(devices).sum()
    causes = ["pin_file", "pin_line", "pool", *_DEVICE * analysis.gpus.are_several]
    for _, pinned in split.groupby(causes, observed=True, dropna=False):
        wasted = pinned.fillna(dict.fromkeys(_DEVICE, -1)).groupby(_DEVICE)["wasted"].sum()
        is_costly = any(
            size >= max(WARNING_BYTES, reserved.loc[device] * WARNING_SHARE)
            for device, size in zip(wasted.index, wasted, strict=True)
        )
        yield _finding(pinned, is_costly, analysis)


def _idle(split: pd.DataFrame, blocks: Lifetimes) -> "pd.Series[bool]":
    """Whether no large block has come and gone in each segment since its pin's line began.

    A pin that is older than the recording has an unknown past, and is not called idle.
    """
    columns, stacks = blocks.columns, blocks.column("stack_id")
    large = (columns.bytes >= SMALLEST_GAP * LARGEST_PIN_SHARE) & (columns.freed < blocks.end_row)
    addr, freed = blocks.column("addr", large), columns.freed[large]
    process, device = (blocks.column(name, large) for name in _DEVICE)
    of_pins = np.isin(stacks, split["pin_stack_id"].fillna(-1).to_numpy(np.int64))
    first_rows = pd.Series(columns.allocated[of_pins]).groupby(stacks[of_pins]).min()

    def is_idle(segment: Any) -> bool:
        if pd.isna(segment.pin_allocated_row):
            return False
        # In a loop the pin is new each round, and the round before it used the segment.
        since = first_rows[-1 if pd.isna(segment.pin_stack_id) else segment.pin_stack_id]
        inside = (addr >= segment.addr) & (addr < segment.addr + segment.bytes)
        inside &= process == (-1 if pd.isna(segment.process) else segment.process)
        inside &= device == (-1 if pd.isna(segment.device) else segment.device)
        return not (freed[inside] > since).any()

    return pd.Series(map(is_idle, split.itertuples()), index=split.index, dtype=bool)


def _finding(pinned: pd.DataFrame, is_costly: bool, analysis: Analysis) -> Finding:
    worst = pinned.iloc[0]
    pin, stuck = origin(analysis, worst, "pin_"), pinned["free_bytes"].sum()
    advice = analysis.libraries.of_pool(worst)
    call = advice.empty_cache
    fix = (
        f"Call {call} between deleting the large array and making the small one, or make the small "
        "one first."
    )
    if advice.expandable_segments:
        fix = (
            f"To let free pages go back, {advice.expandable_segments}. Or {fix[0].lower()}{fix[1:]}"
        )
    return Finding(
        kind="split_segment",
        severity="warning" if is_costly else "info",
        file=worst["pin_file"],
        line=worst["pin_line"],
        bytes=stuck,
        occurrences=len(pinned),
        message=f"{format_bytes(stuck)} is free but cannot go back to the driver, even with "
        f"{call}. A block of {format_bytes(worst['pin_bytes'])} from {pin} was cut from the "
        f"{format_bytes(worst['bytes'])} segment from {origin(analysis, worst)}"
        + (f", one of {format_count(len(pinned), 'such segment')}." if len(pinned) > 1 else "."),
        fix=f"{fix} The pool can still reuse the space for arrays that fit.",
        start_ns=worst["pin_allocated_ns"],
        end_ns=analysis.info.end_ns,
        stack_id=worst["pin_stack_id"],
        owners=(owner_of(worst),),
    )
