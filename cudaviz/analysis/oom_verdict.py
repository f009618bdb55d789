"""A failed request in words: the cause, the figures that prove it, and what would make it fit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.memory.oom_causes import FailedRequest, on_device
from cudaviz.analysis.memory.segments import origin, split_segments
from cudaviz.trace.pools import HOST, PoolSet
from cudaviz.trace.stacks import place

_MOST_HOLDERS = 5
_MOST_LINES_IN_A_MESSAGE = 3
_HIDDEN_KINDS = ("output_history", "fft_plan", "cycle")


class Words(NamedTuple):
    cause: str
    fix: str


def verdict(analysis: Analysis) -> str | None:
    """The text that goes under the traceback of the latest failed request, if there was one."""
    failed = analysis.failed_requests
    if not failed:
        return None
    failure = failed[-1]
    words = _WORDS[failure.kind](failure, analysis)
    lines = [f"cudaviz: {_headline(failure, analysis)}", f"  Why: {words.cause}"]
    if listed := _holder_lines(failure, analysis):
        lines += ["  Largest holders:", *(f"    {line}" for line in listed)]
    elif largest := _largest_lines(analysis, "block", failure)[:_MOST_HOLDERS]:
        lines += ["  Largest live allocations:", *(f"    {line}" for line in largest)]
    lines.append(f"  To make it fit: {words.fix}")
    if failure.kind != "oom_too_large" and (spare := _hidden_bytes(failure, analysis)):
        lines.append(f"  %cudaviz release would free {format_bytes(spare)} that no variable holds.")
    return "\n".join(lines)


def describe(failure: FailedRequest, analysis: Analysis) -> Words:
    """The whole message of a finding, and its fix."""
    words = _WORDS[failure.kind](failure, analysis)
    message = f"{_headline(failure, analysis)} {words.cause}"
    if largest := _largest_lines(analysis, "block", failure)[:_MOST_LINES_IN_A_MESSAGE]:
        message += f" Largest live allocations: {'; '.join(largest)}."
    return Words(message, words.fix)


def _headline(failure: FailedRequest, analysis: Analysis) -> str:
    where = place(analysis, failure.facts["file"], failure.facts["line"])
    return f"{format_bytes(failure.request)} was refused at {where}."


def _too_large(failure: FailedRequest, analysis: Analysis) -> Words:
    doubt = ""
    if failure.limit is not None and failure.request > failure.limit:
        room, name = failure.limit, "the pool's limit"
    elif failure.free is None:
        room, name = failure.total or 1, "the GPU's memory"
    else:
        spare = failure.used + failure.cached + failure.outside + failure.others
        room, name = max(1, failure.free + spare), "what the GPU could give if it were empty"
        if failure.total is None:
            name = "what the GPU could give if this pool were empty"
            doubt = " The trace does not say who holds the rest of the GPU: nvidia-smi does."
    now = _room_now(failure)
    parts = f"at least {math.ceil(failure.request / now):,} chunks" if now else "chunks"
    return Words(
        f"This one array is too large: {failure.request / room:.3g} times {name} "
        f"({format_bytes(room)}), so freeing others cannot help.{doubt}",
        f"Work in {parts}, or use a smaller dtype. If the size surprises you, look for a "
        "broadcast that builds a temporary with one more axis than its inputs.",
    )


def _pool_limit(failure: FailedRequest, analysis: Analysis) -> Words:
    free = "" if failure.free is None else f" The GPU itself had {format_bytes(failure.free)} free."
    needed = failure.used + failure.request
    advice = analysis.libraries.of_pool(failure.facts)
    if failure.limit is None:
        return Words(
            f"The allocator refused with {format_bytes(failure.used)} live, so it has a limit of "
            f"its own.{free}",
            f"Raise the allocator's limit ({advice.unseen_limit}) above {format_bytes(needed)}, "
            "or free arrays.",
        )
    fix = f"Free {format_bytes(needed - failure.limit)} of arrays"
    if (failure.shortfall or 0) > 0:
        fix += ". The GPU has no room for a higher limit."
    else:
        fix += f", or raise the limit: {advice.set_limit.format(size=needed + failure.cached)}."
    return Words(
        f"With {format_bytes(failure.used)} live it would pass the pool's limit of "
        f"{format_bytes(failure.limit)}.{free}",
        fix,
    )


def _fragmentation(failure: FailedRequest, analysis: Analysis) -> Words:
    cause = f"This is fragmentation: {format_bytes(failure.used)} is live"
    if failure.limit is not None and failure.is_over_limit:
        cause += f" under a limit of {format_bytes(failure.limit)}"
    cause += f", and {format_bytes(failure.cached)} more is free inside the pool"
    segments = split_segments(analysis.blocks, analysis.segments, failure.row)
    segments = segments[on_device(segments, failure) & (segments["pool"] == failure.facts["pool"])]
    advice = analysis.libraries.of_pool(failure.facts)
    remedy = f"call {advice.empty_cache} after deleting a large array, before making smaller ones"
    if advice.expandable_segments and not analysis.info.has_expandable_segments:
        remedy = advice.expandable_segments
    if segments.empty:
        return Words(
            f"{cause}, but not in one piece.", f"Allocate large arrays first, or {remedy}."
        )
    worst = segments.iloc[0]
    gap = segments["largest_gap"].max()
    cause += f", but the largest free piece is {format_bytes(gap)}"
    if gap >= failure.request:
        cause += " and belongs to another stream"
    pin = origin(analysis, worst, "pin_")
    return Words(
        f"{cause}. The {format_bytes(worst['bytes'])} segment from "
        f"{origin(analysis, worst)} is split by "
        f"{format_count(worst['blocks'], 'block')} of {format_bytes(worst['used_bytes'])} in all, "
        f"the newest from {pin}.",
        f"Free the array from {pin}, or make it earlier than the large one, or {remedy}.",
    )


def _outside_pool(failure: FailedRequest, analysis: Analysis) -> Words:
    lines = _largest_lines(analysis, "segment", failure)[:_MOST_LINES_IN_A_MESSAGE]
    origin = f" ({'; '.join(lines)})" if lines else ""
    return Words(
        f"{_shortage(failure)} This process holds {format_bytes(failure.outside)} outside the "
        f"pool{origin}, against {format_bytes(failure.used)} live in it.",
        f"Have the other allocator give back {format_bytes(failure.shortfall or 0)} "
        f"({analysis.libraries.of_pool(failure.facts).other_caches}), or let both share one pool.",
    )


def _other_process(failure: FailedRequest, analysis: Analysis) -> Words:
    return Words(
        f"{_shortage(failure)} Other processes hold {format_bytes(failure.others)} of it, against "
        f"{format_bytes(failure.used)} live in this pool.",
        f"Have them free {format_bytes(failure.shortfall or 0)} (nvidia-smi lists them; look for "
        "an idle notebook kernel), or choose another GPU with CUDA_VISIBLE_DEVICES.",
    )


def _full(failure: FailedRequest, analysis: Analysis) -> Words:
    shortfall = failure.shortfall or 0
    amount = f"at least {format_bytes(shortfall)} of " if shortfall > 0 else ""
    return Words(
        f"{_shortage(failure)} Live arrays take {format_bytes(failure.used)}.".lstrip(),
        f"Free {amount}arrays first, or use smaller batches or a smaller dtype.",
    )


_WORDS: dict[str, Callable[[FailedRequest, Analysis], Words]] = {
    "oom_too_large": _too_large,
    "oom_pool_limit": _pool_limit,
    "oom_fragmentation": _fragmentation,
    "oom_outside_pool": _outside_pool,
    "oom_other_process": _other_process,
    "oom_full": _full,
}


def _shortage(failure: FailedRequest) -> str:
    if failure.free is None:
        return ""
    total = "" if failure.total is None else f" of {format_bytes(failure.total)}"
    shortfall = failure.shortfall or 0
    short = f", {format_bytes(shortfall)} too little" if shortfall > 0 else ""
    return f"The GPU had {format_bytes(failure.free)}{total} free{short}."


def _room_now(failure: FailedRequest) -> int | None:
    under_limit = None if failure.limit is None else failure.limit - failure.used - failure.cached
    rooms = [room for room in (failure.free, under_limit) if room is not None]
    return max(0, min(rooms)) if rooms else None


def _largest_lines(analysis: Analysis, level: str, failure: FailedRequest) -> list[str]:
    """Lines by the bytes live at the failure: of arrays, or of segments outside its pool."""
    lifetimes = analysis.segments if level == "segment" else analysis.blocks
    chosen = lifetimes.in_pools(analysis.pools.arrays())
    if level == "segment":
        # A second pool of the same kind shows only by segments too large to be this one's.
        may_be_own = lifetimes.columns.bytes <= failure.used + failure.cached
        may_be_own &= lifetimes.in_pools(PoolSet.named(failure.facts["pool"]))
        chosen = (chosen | lifetimes.in_pools(analysis.pools.driver)) & ~may_be_own
    frame = lifetimes.frame(chosen & lifetimes.live_before(failure.row))
    grouped = frame[on_device(frame, failure)].groupby(
        ["file", "line"], observed=True, dropna=False
    )
    sizes = grouped["bytes"].sum().nlargest(_MOST_HOLDERS)
    return [
        f"{format_bytes(size)} from {place(analysis, file, line)}"
        for (file, line), size in zip(sizes.index, sizes, strict=True)
    ]


def _device_holders(failure: FailedRequest, analysis: Analysis) -> pd.DataFrame:
    holders = analysis["holders"]
    return holders[
        on_device(holders, failure) & ~holders["pool"].isin(analysis.pools.arrays(HOST).names)
    ]


def _holder_lines(failure: FailedRequest, analysis: Analysis) -> list[str]:
    """The items of one container count together, as a list of a thousand arrays is one holder."""
    holders = _device_holders(failure, analysis)
    paths = holders["path"].fillna("something unknown")
    is_item = holders["kind"].isin(["variable", "view"])
    groups = paths.where(~is_item, paths.str.replace(r"\[\d+\]", "[*]", regex=True))
    # A traceback's path is long, and its last step says the most.
    paths = paths.str.replace(r'^.*\.f_locals\["(\w+)"\]', r"the local \1", regex=True)
    grouped = holders.assign(path=paths).groupby(groups, sort=False)
    lines = []
    for name, size in grouped["bytes"].sum().nlargest(_MOST_HOLDERS).items():
        members = grouped.get_group(name)
        first = members.iloc[0]
        notes = (
            [] if first["kind"] in ("variable", "unknown") else [first["kind"].replace("_", " ")]
        )
        if len(members) > 1:
            notes.append(format_count(len(members), "block"))
        if pd.notna(first["file"]):
            notes.append(f"from {place(analysis, first['file'], first['line'])}")
        label = first["path"] if len(members) == 1 else name
        lines.append(f"{format_bytes(size):>9}  {label}" + f" ({', '.join(notes)})" * bool(notes))
    return lines


def _hidden_bytes(failure: FailedRequest, analysis: Analysis) -> int:
    """The traceback's arrays are left out: they belong to the call that has just failed."""
    holders = _device_holders(failure, analysis)
    return int(holders.loc[holders["kind"].isin(_HIDDEN_KINDS), "bytes"].sum())
