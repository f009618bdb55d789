"""A failed request in words: the cause, the figures that prove it, and what would make it fit."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis import caches, live_shares
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.live_shares import Share
from cudaviz.analysis.memory.dataflow import array_in_words, listed_blocks
from cudaviz.analysis.memory.oom_causes import NOTABLE_SHARE, FailedRequest, on_device
from cudaviz.analysis.memory.peak import Moment
from cudaviz.analysis.memory.segments import origin, split_segments
from cudaviz.analysis.stale import at_refusal
from cudaviz.trace.arrays import WORKSPACE
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.gpus import owner_of
from cudaviz.trace.pools import DEVICE, PoolSet
from cudaviz.trace.stacks import place

MOST_HOLDERS = 5
FREE_ARRAYS = "use smaller batches, or a smaller dtype if its precision will do."
OTHER_PROCESSES = (
    "(nvidia-smi lists them; look for an idle notebook kernel), or choose another GPU with "
    "CUDA_VISIBLE_DEVICES."
)
_MOST_LINES_IN_A_MESSAGE = 3
# A block below this part of the request is not worth naming.
_NOTABLE_PARTS = 20
_HIDDEN_KINDS = ("output_history", "fft_plan", "cycle")


class Words(NamedTuple):
    cause: str
    fix: str


def verdict(analysis: Analysis, failure: FailedRequest | None = None) -> str | None:
    """The text that goes under the traceback of a failed request, by default the latest."""
    if not analysis.failed_requests:
        return None
    failure = failure or analysis.failed_requests[-1]
    words = _explained(failure, analysis)
    if analysis.stored("holders").num_rows or analysis.stored("ledger").num_rows:
        words = _with_graphs(words, failure, analysis)
        shares = live_shares.by_holder(failure, analysis)
        shares = live_shares.largest(shares, MOST_HOLDERS, failure.used)
        heading, listed = "Largest holders", listing(shares)
    else:
        shares = _by_line(failure, analysis, MOST_HOLDERS)
        heading, listed = "Largest live allocations", [f"    {_words(each)}" for each in shares]
    lines = [f"cudaviz: {_headline(failure, analysis)}", f"  Why: {words.cause}"]
    if shares:
        lines += [f"  {heading}{_other_pools(shares, failure)}:", *listed]
    lines.append(f"  To make it fit: {words.fix}")
    if failure.kind != "oom_too_large":
        stale = at_refusal(analysis.of_owner(owner_of(failure.facts)), failure)
        lines += [f"  {each.message} {each.fix}" for each in stale][:_MOST_LINES_IN_A_MESSAGE]
        lines += _ways_to_release(failure, analysis)
    return "\n".join(lines)


def describe(failure: FailedRequest, analysis: Analysis) -> Words:
    """The whole message of a finding, and its fix."""
    words = _explained(failure, analysis)
    message = f"{_headline(failure, analysis)} {words.cause}"
    if shares := _by_line(failure, analysis, _MOST_LINES_IN_A_MESSAGE):
        message += f" Largest live allocations{_other_pools(shares, failure)}: "
        message += f"{'; '.join(map(_words, shares))}."
    return Words(message, words.fix)


def listing(shares: list[Share]) -> list[str]:
    return [f"    {format_bytes(share.bytes):>9}  {share.label}" for share in shares]


def _headline(failure: FailedRequest, analysis: Analysis) -> str:
    where = place(analysis, failure.facts["file"], failure.facts["line"])
    gpu = analysis.gpus.named([owner_of(failure.facts)])
    headline = f"{format_bytes(failure.request)} was refused{f' on {gpu}' * bool(gpu)} at {where}."
    if failure.contents == WORKSPACE:
        return f"{headline} It was for a library's workspace."
    return headline + f" It was for {failure.contents}." * bool(failure.contents)


def _explained(failure: FailedRequest, analysis: Analysis) -> Words:
    """The words of its kind, and what the failing line had already made for itself."""
    words = _with_other_caches(_WORDS[failure.kind](failure, analysis), failure, analysis)
    if failure.contents is None or failure.kind == "oom_too_large":
        return words
    analysis = analysis.of_owner(owner_of(failure.facts))
    moment = Moment(analysis.uses, analysis.line_runs, DEVICE, failure.row)
    own = np.flatnonzero(moment.live & moment.of_this_run)
    own = own[analysis.blocks.columns.bytes[own] >= failure.request / _NOTABLE_PARTS]
    if not len(own):
        return words
    called = analysis.libraries.function_below_line(failure.facts["stack_id"])
    made = listed_blocks(analysis.blocks.frame(own))
    if len(own) == 1 and (original := _copied_from(analysis, int(own[0]))) is not None:
        size = format_bytes(analysis.blocks.columns.bytes[own[0]])
        made = f"a copy of {array_in_words(analysis.uses, original)} ({size})"
    fix = words.fix
    if instead := analysis.libraries.of_pool(failure.facts).in_place.get(called or ""):
        fix = f"{fix} Or {instead}."
    who = f"`{called}`" if called else "This line"
    return Words(f"{words.cause} {who} had already made {made}.", fix)


def _with_other_caches(words: Words, failure: FailedRequest, analysis: Analysis) -> Words:
    if failure.free is None or failure.is_by_limit or failure.kind == "oom_too_large":
        return words
    # Its own cache did not serve, so the driver must have all of the request.
    others, needed = caches.beside(failure, analysis), max(failure.request - failure.free, 1)
    if found := caches.enough(others, needed):
        what, remedy = caches.in_words(found)
        cause = f"{words.cause} The room is there: {what}."
        if failure.kind == "oom_outside_pool":
            return Words(cause, remedy)
        return Words(cause, f"{remedy} Or {words.fix[0].lower()}{words.fix[1:]}")
    if found := [each for each in others if each.spare >= needed * NOTABLE_SHARE]:
        what, remedy = caches.in_words(found)
        return Words(
            f"{words.cause} Of the room, only a part is there: {what}.", f"{words.fix} {remedy}"
        )
    return words


def _with_graphs(words: Words, failure: FailedRequest, analysis: Analysis) -> Words:
    """Only the holders tell that a container keeps results, and each result its activations."""
    graphs = live_shares.kept_graphs(failure, analysis)
    if graphs is None or graphs.bytes < failure.used * NOTABLE_SHARE:
        return words
    name, size = graphs.name, format_bytes(graphs.bytes)
    if graphs.results == 1:
        return words._replace(
            cause=f"{words.cause} `{name}` holds {size} of activations through its graph."
        )
    held = f"{graphs.results:,} items of `{name}` hold {size} of activations through their graphs."
    fix = analysis.libraries.of_pool(failure.facts).kept_graphs.format(name=name)
    # A higher limit or a tidier pool would only put the failure off.
    is_whole_cause = failure.kind in ("oom_pool_limit", "oom_full", "oom_fragmentation")
    return Words(f"{words.cause} {held}", fix if is_whole_cause else f"{words.fix} {fix}")


def _copied_from(analysis: Analysis, block: int) -> int | None:
    """The array of its size that a block was first copied from, also by a kernel."""
    uses, sizes = analysis.uses, analysis.blocks.columns.bytes
    if uses.first[block] < 0:
        return None
    (first,) = uses.operands.slice(uses.first[block], 1).to_pylist()
    others = set(uses.block[ints(uses.operands, "correlation", -1) == first["correlation"]]) - {
        block
    }
    operands = analysis.kernel_operands
    is_placing = analysis.timeline.kernels_like(e.placing_kernels for e in libraries().values())
    copies = (
        first["kind"] == "copy"
        or is_placing[operands["item"][operands["row"] == uses.first[block]]].any()
    )
    return next(
        (int(other) for other in others if copies and other >= 0 and sizes[other] == sizes[block]),
        None,
    )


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
        f"Work in {parts}, or use a smaller dtype if its precision will do. If the size surprises "
        "you, look for a broadcast that builds a temporary with one more axis than its inputs.",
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
    # Where gaps or the rounding of a segment made the difference, no smaller amount is sure to do.
    excess = needed - failure.limit if needed > failure.limit else failure.request
    gaps = f" and {format_bytes(failure.cached)} in gaps" * (
        needed <= failure.limit and failure.cached > 0
    )
    fix = f"Free {format_bytes(excess)} of arrays"
    if (failure.shortfall or 0) > 0:
        fix += ". The GPU has no room for a higher limit."
    else:
        fix += f", or raise the limit: {advice.set_limit.format(size=needed + failure.cached)}."
    return Words(
        f"With {format_bytes(failure.used)} live{gaps} it would pass "
        f"the pool's limit of {format_bytes(failure.limit)}.{free}",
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
    shares = _segments_outside(failure, analysis)
    origin = f" ({'; '.join(map(_words, shares))})" if shares else ""
    amount = _to_free(failure)
    fix = f"Have the other allocator give back {amount} of its arrays or its cache"
    largest = max(caches.beside(failure, analysis), key=lambda each: each.used, default=None)
    if largest and 2 * largest.used > failure.outside:
        origin += f", {format_bytes(largest.used)} of it in {largest.whose} live arrays"
        fix = f"Free {amount} of {largest.whose} arrays and have that given back to the driver"
    return Words(
        f"{_shortage(failure)} This process holds {format_bytes(failure.outside)} outside the "
        f"pool{origin}, against {format_bytes(failure.used)} live in it.",
        f"{fix}, or let both share one pool.",
    )


def _other_process(failure: FailedRequest, analysis: Analysis) -> Words:
    return Words(
        f"{_shortage(failure)} Other processes hold {format_bytes(failure.others)} of it, against "
        f"{format_bytes(failure.used)} live in this pool.",
        f"Have those processes free {_to_free(failure)} {OTHER_PROCESSES}",
    )


def _full(failure: FailedRequest, analysis: Analysis) -> Words:
    if not failure.used:
        return Words(
            f"{_shortage(failure)} No array is live in this pool, so the request is too large, or "
            "others fill the GPU.".lstrip(),
            f"Ask for less at once, or have other processes free some {OTHER_PROCESSES}",
        )
    shortfall = failure.shortfall or 0
    amount = f"at least {format_bytes(shortfall)} of " if shortfall > 0 else ""
    return Words(
        f"{_shortage(failure)} Live arrays take {format_bytes(failure.used)}.".lstrip(),
        f"Free {amount}arrays first, or {FREE_ARRAYS}",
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


def _to_free(failure: FailedRequest) -> str:
    """With no shortfall, the pool's gaps did not serve, and only the whole request is sure to."""
    return format_bytes(max(failure.shortfall or 0, 0) or failure.request)


def _room_now(failure: FailedRequest) -> int | None:
    under_limit = None if failure.limit is None else failure.limit - failure.used - failure.cached
    rooms = [room for room in (failure.free, under_limit) if room is not None]
    return max(0, min(rooms)) if rooms else None


def _by_line(failure: FailedRequest, analysis: Analysis, most: int) -> list[Share]:
    shares = live_shares.by_line(live_shares.live_blocks(failure, analysis), analysis)
    return live_shares.largest(shares, most, failure.used)


def _segments_outside(failure: FailedRequest, analysis: Analysis) -> list[Share]:
    segments, pools = analysis.segments, analysis.pools
    # A second pool of the same kind shows only by segments too large to be this one's.
    may_be_own = segments.columns.bytes <= failure.used + failure.cached
    may_be_own &= segments.in_pools(PoolSet.named(failure.facts["pool"]))
    chosen = (segments.in_pools(pools.arrays()) | segments.in_pools(pools.driver)) & ~may_be_own
    frame = segments.frame(chosen & segments.live_before(failure.row))
    shares = live_shares.by_line(frame[on_device(frame, failure)], analysis)
    return shares and live_shares.largest(shares, _MOST_LINES_IN_A_MESSAGE, failure.outside)


def _words(share: Share) -> str:
    return f"{format_bytes(share.bytes)} {share.label}"


def _other_pools(shares: list[Share], failure: FailedRequest) -> str:
    """A trace cannot tell the blocks of two pools of one kind apart."""
    total = sum(share.bytes for share in shares)
    if total <= failure.used:
        return ""
    return f" ({format_bytes(total)}, {format_bytes(total - failure.used)} of it in other pools)"


def _ways_to_release(failure: FailedRequest, analysis: Analysis) -> list[str]:
    """The traceback's arrays are left out: they belong to the call that has just failed."""
    holders = live_shares.array_holders(analysis)
    hidden = holders[on_device(holders, failure) & holders["kind"].isin(_HIDDEN_KINDS)]
    # Cells are recorded only where the magics are loaded. Elsewhere each holder has its own fix.
    has_magics = is_label(analysis.stored("ranges"), "kind", "cell").any()
    freed: Counter[str] = Counter()
    for kind, fix, size in zip(
        hidden["kind"], hidden["fix"].fillna(""), hidden["bytes"], strict=True
    ):
        if has_magics or (kind == "output_history" and not fix):
            freed["%cudaviz release"] += size
        elif fix:
            freed[" and then ".join(f"`{line.rstrip(';')}`" for line in fix.splitlines())] += size
    return [
        f"  {way} would free {format_bytes(size)} that no variable holds."
        for way, size in freed.most_common(_MOST_LINES_IN_A_MESSAGE)
    ]
