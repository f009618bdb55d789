"""The verdict for a request that no recorded allocator saw, such as cuBLAS's or JAX's.

Its size is unknown, so the ledger says who has the GPU's memory just after the error.
"""

from collections.abc import Iterable

from cudaviz._util.units import format_bytes
from cudaviz.analysis import caches, live_shares
from cudaviz.analysis.advice import advice_for, libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.memory.oom_causes import NOTABLE_SHARE
from cudaviz.analysis.oom_verdict import FREE_ARRAYS, MOST_HOLDERS, OTHER_PROCESSES, listing

# With less free than this, a library may fail to start and call that an internal error.
NEARLY_FULL = 256 * 2**20
_ARRAYS = ("live_arrays", "rounding")


def verdict(analysis: Analysis, where: str, library: str | None, is_certain: bool) -> str | None:
    """`is_certain` tells whether the error names a lack of memory as its cause."""
    by_device: dict[int, dict[str, int]] = {}
    for row in analysis.arrow("ledger").to_pylist():
        by_device.setdefault(row["device"], {})[row["part"]] = row["bytes"] or 0
    if not by_device:
        return _without_figures(where) if is_certain else None
    device, parts = min(by_device.items(), key=lambda item: item[1].get("free", 0))
    total, free = sum(parts.values()), parts.get("free", 0)
    if not is_certain and free >= NEARLY_FULL:
        return None

    arrays = sum(parts.get(part, 0) for part in _ARRAYS)
    releasable, others = parts.get("cached_releasable", 0), parts.get("other_processes", 0)
    cached = releasable + parts.get("cached_split", 0)
    process = next(iter(analysis.stored("processes")["id"].to_pylist()), 0)
    pools = caches.caches(analysis, (process, device), analysis.blocks.end_row)
    shares = {
        f"in {_whose(pool for pool in pools if pool.used)}arrays": arrays,
        f"cached by {_whose(pool for pool in pools if pool.cached)}pools": cached,
        "in other allocators and the context": total - free - arrays - cached - others,
        "with other processes": others,
    }
    taken = ", ".join(f"{format_bytes(size)} {whose}" for whose, size in shares.items() if size > 0)
    by_package = {name: each for each in libraries().values() for name in each.packages}
    advice = by_package.get(library or "") or advice_for(library)
    # A smaller pool is no cure for the library that has run out of it.
    own = [p for p in pools if advice.smaller_pool and p.pool.library == advice.library]
    spare = [pool for pool in pools if pool.spare and pool not in own]
    spare = [pool for pool in spare if pool.spare >= NOTABLE_SHARE * spare[0].spare]
    room, remedy = caches.in_words(spare)
    _, fix = max(
        (sum(pool.spare for pool in spare), f"{room}. {remedy}" * bool(spare)),
        (releasable * (not pools), f"Call {advice_for('cupy').empty_cache} first."),
        (arrays, f"Free arrays first, or {FREE_ARRAYS}"),
        (others, f"Have other processes free some {OTHER_PROCESSES}"),
        (parts.get("other_allocators", 0), advice.own_memory),
        (free, "Ask for less at once: the request was larger than what is free, or met a limit."),
    )
    inside = ", outside the allocators that cudaviz follows"
    if any(pool.used or pool.cached for pool in own):
        inside = f" in {own[0].whose} pool"
        # Such a pool has a limit, and nothing tells whether it has reached that.
        fix = advice.own_memory + f" If its pool may still grow: {room}. {remedy}" * bool(spare)
    what = "ran out of GPU memory" if is_certain else "failed with the GPU's memory nearly full"
    lines = [
        f"cudaviz: A call at {where} {what}{inside}.",
        f"  Why: GPU {device} now has {format_bytes(free)} of {format_bytes(total)} free. "
        f"The rest is {taken}.",
    ]
    holders = live_shares.array_holders(analysis)
    held = live_shares.of_holders(holders[holders["device"].isin([device])], analysis)
    if listed := live_shares.largest(held, MOST_HOLDERS, arrays):
        lines += ["  Largest holders:", *listing(listed)]
    return "\n".join([*lines, f"  To make it fit: {fix}"])


def _whose(pools: Iterable[caches.Cache]) -> str:
    """As "CuPy's and PyTorch's ", or nothing where the trace does not tell."""
    names = " and ".join(sorted({pool.whose for pool in pools}))
    return names and f"{names} "


def _without_figures(where: str) -> str:
    return (
        f"cudaviz: A call at {where} ran out of GPU memory.\n"
        "  Why: The GPU's figures cannot be read, as when it has no room for this process's "
        "context.\n"
        f"  To make it fit: Have other processes free some {OTHER_PROCESSES}"
    )
