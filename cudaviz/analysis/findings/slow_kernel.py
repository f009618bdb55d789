"""A kernel of the user's that matters, and that is far from the card's limits."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration, format_share
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernels.costs import SHORTEST_NS, causes, has_small_grid
from cudaviz.analysis.kernels.lines import costliest_line
from cudaviz.analysis.kernels.traffic import ARITHMETIC_SHARE
from cudaviz.analysis.time.cost_by_line import times
from cudaviz.trace.gpus import WARP

# Shares of the card's bandwidth: what a good kernel reaches, and what is far from it. A kernel
# with loops may do much beside reading its arrays, so it must be farther.
_REACHABLE, _FAR, _FAR_WITH_LOOPS = 0.75, 0.25, 0.15
# Even a kernel that fetches each value from a place of its own comes closer than this.
_FAR_WITH_GATHERS = 0.02
_NEARLY_ALL, _WIDEST_ELEMENT = 0.9, 16
# What any block may have.
_SHARED_BYTES = 48 << 10
# A warp fetches this much at once, so threads that lie farther apart share no fetch.
_LINE_BYTES = 128
_LOW_OCCUPANCY = 0.25
# The slow paths of sine and cosine take less.
_MUCH_LOCAL_BYTES = 128


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, launches = analysis.timeline, analysis.long_launches
    launches = launches[(launches["duration"] >= SHORTEST_NS) & ~has_small_grid(launches)]
    launches = launches[launches["flow"] != "timed"]
    if launches.empty or (launches := launches[timeline.own_kernel[launches.index]]).empty:
        return
    for cause, launch in causes(timeline, _slow_ones(launches.join(analysis.traffic))):
        why, fix = _cause_and_fix(launch)
        message = (
            f"`{timeline.kernel_name(launch.name)}` ran {times(cause['occurrences'])}, for "
            f"{format_duration(cause['duration'])}. {_speed(launch)}{why}"
        )
        line = costliest_line(
            analysis, analysis.by_kernel_line, launch["process"], launch["function"]
        )
        if line is not None:
            text = "the kernel" if line["part"] == "code" else f"its `{line['part']}`"
            message += (
                f" Line {line['line_number']} of {text} takes {format_share(line['share'])} of its "
                f"time, {line['stall']}."
            )
        elif launch["made_by"] and pd.notna(launch["made_by"]):
            fix += " To see which line waits, record with `kernel_lines=True`."
        yield cause.finding("slow_kernel", message, fix, saves_ns=cause["saves"] or None)


def _slow_ones(launches: pd.DataFrame) -> pd.DataFrame:
    duration, possible = launches["duration"], launches["duration"] * launches["bytes_per_s"] / 1e9
    share = launches["moved_bytes"] / possible
    is_far = share < _FAR
    one_pass = launches["array_bytes"] / possible
    is_strided = launches["strided_bytes"] > launches["cache_bytes"]
    # Each thread goes along a row of its own.
    walks_rows = is_strided & (launches["strided_bytes"] >= _LINE_BYTES * launches["threads"])
    walks_rows &= one_pass < _FAR_WITH_LOOPS
    # Where the data decide what is touched there is no bandwidth, but two causes are still plain.
    is_unclaimed = launches["flow"] == "data_dependent"
    strides = is_unclaimed & is_strided & (one_pass < _FAR) & _does_little_but_stride(launches)
    crowds = is_unclaimed & _crowds_a_small_array(launches, one_pass)
    is_narrow = 4 * launches["block_threads"] <= WARP
    launches = launches.assign(
        share=share,
        walks_rows=walks_rows,
        strides=strides,
        has_slow_pass=walks_rows | strides | crowds,
        saves=(duration * (1 - share / _REACHABLE)).where(is_far),
        is_sure=is_far | walks_rows | strides | crowds | is_narrow,
    )
    spills = (launches["local_bytes"] >= _MUCH_LOCAL_BYTES) & share.isna()
    return launches[launches["is_sure"] | spills]


def _does_little_but_stride(launches: pd.DataFrame) -> "pd.Series[bool]":
    strided = launches["strided_bytes"]
    return (
        (strided >= _NEARLY_ALL * launches["array_bytes"])
        # A thread that reads a whole record of its own uses all that it fetches.
        & (strided <= _WIDEST_ELEMENT * launches["threads"])
        & (launches["arithmetic_share"] < ARITHMETIC_SHARE)
    )


def _crowds_a_small_array(
    launches: pd.DataFrame, one_pass: "pd.Series[float]"
) -> "pd.Series[bool]":
    return (
        launches["repeated_atomics"].eq(True)
        & (launches["target_bytes"] <= _SHARED_BYTES)
        & (launches["array_bytes"] > launches["cache_bytes"])
        & (one_pass < _FAR_WITH_GATHERS)
        & (launches["arithmetic_share"] < _FAR_WITH_GATHERS)
    )


def _speed(launch: Any) -> str:
    peak = f"the card's {format_bytes(launch['bytes_per_s'])}/s"
    if pd.notna(launch["share"]):
        rate = format_bytes(launch["share"] * launch["bytes_per_s"])
        return f"It moves about {rate}/s, which is {format_share(launch['share'])} of {peak}. "
    if launch["has_slow_pass"]:
        once = format_duration(launch["array_bytes"] / launch["bytes_per_s"] * 1e9)
        each = format_duration(launch["duration"])
        return f"A launch takes {each}, and one pass over its arrays would take {once} at {peak}. "
    return ""


def _cause_and_fix(launch: Any) -> tuple[str, str]:
    threads = int(launch["block_threads"])
    if threads < WARP or (threads == WARP and not launch["strided_bytes"] > 0):
        return (
            f"Its blocks have only {format_count(threads, 'thread')}, too few to fill a "
            "multiprocessor.",
            "Launch blocks of 128 or 256 threads, and index by `blockIdx.x * blockDim.x + "
            "threadIdx.x`.",
        )
    if launch["walks_rows"]:
        return (
            "Each thread likely goes along a row of its own, so that neighbouring threads read "
            "far apart.",
            "Let neighbouring threads read neighbouring values: give each row a warp or a block, "
            "or store the array transposed.",
        )
    if launch["atomics"] is True and not launch["strides"]:
        return (
            "The likely cause is its atomic updates, which take turns where threads share an "
            "address.",
            "Launch a few blocks for each multiprocessor, and loop in steps of `gridDim.x * "
            "blockDim.x`. Combine each block's values in shared memory or with `__shfl_down_sync`, "
            "and make one atomic update for each address at the block's end.",
        )
    if launch["local_bytes"] >= _MUCH_LOCAL_BYTES:
        return (
            f"Each thread keeps {launch['local_bytes']:,.0f} bytes in local memory, which is as "
            "slow as any array.",
            "Make its own arrays small, and index them only with constants or in loops that "
            "unroll, so that they fit in registers. Raise any `--maxrregcount`.",
        )
    if launch["strided_bytes"] > 0:
        return (
            "The likely cause is a strided access: neighbouring threads touch values that lie far "
            "apart, and each fetches memory that it does not use.",
            "Let `threadIdx.x` run along the last axis of each array, so that neighbouring threads "
            "touch neighbouring values. For a transpose, go through a tile in shared memory.",
        )
    if launch["occupancy"] <= _LOW_OCCUPANCY:
        limit = launch["occupancy_limit"]
        return (
            f"Its {limit} limit{'' if limit == 'registers' else 's'} its occupancy to "
            f"{format_share(launch['occupancy'])}, too little to hide the waits for memory.",
            f"Use {'fewer registers' if limit == 'registers' else 'less shared memory'} in each "
            "block.",
        )
    return (
        f"Its {launch['threads']:,.0f} threads may be too few to hide the waits for memory.",
        "Launch more threads, or let each load several values before it uses them.",
    )
