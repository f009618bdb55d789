"""What each allocator of one GPU keeps cached, and the words for having it given back."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes
from cudaviz.analysis.advice import advice_for
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.libraries import library_name
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.memory.oom_causes import FailedRequest
from cudaviz.analysis.memory.segments import split_segments
from cudaviz.trace.columns import Mask, label_codes
from cudaviz.trace.gpus import UNKNOWN, owner_of
from cudaviz.trace.info import BLOCKS_OF
from cudaviz.trace.memory import Owner
from cudaviz.trace.pools import Pool


class Cache(NamedTuple):
    pool: Pool
    used: int
    cached: int
    # Of `cached`, what lies in no segment beside a live block, and so can go back to the driver.
    spare: int
    # As "PyTorch's".
    whose: str
    # Whether it can be taken for the pool that its library starts with.
    is_default: bool

    @property
    def words(self) -> str:
        if advice_for(self.pool.library).smaller_pool:
            return f"{self.whose} pool has {format_bytes(self.spare)} unused"
        return f"{self.whose} cache has {format_bytes(self.spare)} to give back"

    @property
    def remedy(self) -> str:
        advice = advice_for(self.pool.library)
        if advice.smaller_pool:
            how = advice.smaller_pool.rstrip(".")
            return f"No call frees {self.whose} pool, so start with a smaller one: {how}."
        call = (self.is_default and advice.empty_default_cache) or advice.empty_cache
        return f"Empty {self.whose} cache first: call {call}."


def caches(analysis: Analysis, owner: Owner, row: int) -> list[Cache]:
    """Of each allocator of arrays, once `row` allocator rows have happened. Most spare first."""
    used, reserved = (_by_pool(each, owner, row) for each in (analysis.blocks, analysis.segments))
    split = split_segments(analysis.blocks, analysis.segments, row)
    split = split[np.array([_is_of(owner, each) for _, each in split.iterrows()], bool)]
    stuck = split.groupby("pool", observed=True)["free_bytes"].sum()
    found = []
    for name in sorted(used.keys() | reserved.keys()):
        pool = analysis.pools.get(name, owner[0])
        if f"{BLOCKS_OF}{pool.library}" in analysis.info.lacks:
            continue  # Nothing tells its cache from its arrays.
        cached = max(reserved.get(name, 0) - used.get(name, 0), 0)
        spare = max(cached - int(stuck.get(name, 0)), 0)
        whose = f"{library_name(pool.library or name)}'s"
        found.append(Cache(pool, used.get(name, 0), cached, spare, whose, name == pool.library))
    return sorted(found, key=lambda cache: -cache.spare)


def beside(failure: FailedRequest, analysis: Analysis) -> list[Cache]:
    """The other allocators that compete with the one that refused."""
    owner = owner_of(failure.facts)
    own = analysis.pools.get(failure.facts["pool"], owner[0])
    found = []
    for cache in caches(analysis, owner, failure.row):
        supplier = analysis.pools.get(cache.pool.draws_on, owner[0])
        if cache.pool.name == own.name:
            # Pools of one kind share a name. The one that refused has told its own figures.
            spare = min(cache.spare, cache.cached - failure.cached)
            whose = f"another {library_name(own.library or str(own.name))} pool's"
            if own.splits_segments and spare > 0:
                found.append(cache._replace(used=0, spare=spare, whose=whose, is_default=False))
        # What goes back to a third allocator does not reach the one that refused.
        elif cache.pool.name != own.draws_on and (
            supplier.name in (None, own.name, own.draws_on) or not supplier.holds_arrays
        ):
            found.append(cache)
    return sorted(found, key=lambda cache: -cache.spare)


def enough(found: list[Cache], needed: int) -> list[Cache]:
    """The fewest that have `needed` to spare, or none. A call is better than starting again."""
    by_call = [cache for cache in found if not advice_for(cache.pool.library).smaller_pool]
    for choice in (by_call, found):
        totals = np.cumsum([cache.spare for cache in choice])
        if len(totals) and totals[-1] >= needed > 0:
            return choice[: int(np.searchsorted(totals, needed)) + 1]
    return []


def in_words(found: list[Cache]) -> tuple[str, str]:
    """What they have, as a clause, and the sentences that free it."""
    return " and ".join(each.words for each in found), " ".join(each.remedy for each in found)


def _is_of(owner: Owner, row: "pd.Series[int]") -> bool:
    process, device = owner_of(row)
    return process == owner[0] and (UNKNOWN in (device, owner[1]) or device == owner[1])


def _by_pool(lifetimes: Lifetimes, owner: Owner, row: int) -> dict[str, int]:
    chosen: Mask = lifetimes.live_before(row) & lifetimes.in_pools(lifetimes.pools.arrays())
    chosen &= np.maximum(lifetimes.values("process"), 0) == owner[0]
    if owner[1] != UNKNOWN:
        chosen &= np.isin(lifetimes.values("device"), (owner[1], UNKNOWN))
    codes, names = label_codes(lifetimes.rows, "pool")
    sizes = pd.Series(lifetimes.columns.bytes[chosen])
    totals = sizes.groupby(codes[lifetimes.columns.source[chosen]]).sum()
    return {
        names[code]: int(size) for code, size in zip(totals.index, totals, strict=True) if code >= 0
    }
