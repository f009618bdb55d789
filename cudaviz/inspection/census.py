"""Every library's blocks and pools, with each byte counted once."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from cudaviz._util.heap_scan import HeapScan
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.inspection.library import Claim, Contents, Library, Memory, PoolFigures, Standing
from cudaviz.trace.arrays import shapes_of
from cudaviz.trace.columns import Row, is_label, known
from cudaviz.trace.pools import Pools
from cudaviz.trace.tables import Tables

# CuPy's name for its blocks in the driver's stream-ordered pool.
_ASYNC = "async"


@dataclass
class Block:
    # None if only the recording knows of it.
    library: Library | None
    pool: str
    device: int | None
    addr: int
    bytes: int
    requested: int | None = None
    is_on_device: bool = True
    # The objects that point into it, by position in the heap scan, with what each array shows.
    nodes: dict[int, Contents | None] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.addr + self.bytes

    @property
    def contents(self) -> Contents | None:
        """Those of the array that owns it, if one does. Plain bytes say the least."""
        owners = (self.nodes[node] for node in sorted(self.nodes))
        whole = [each for each in owners if each and not each.is_view]
        return min(whole, key=lambda each: each.is_buffer, default=None)

    def join(self, library: Library | None, claim: Claim) -> None:
        self.library = self.library or library
        self.is_on_device &= claim.is_on_device
        if (claim.addr, claim.bytes) == (self.addr, self.bytes):
            self.requested = self.requested or claim.requested
        if claim.node is None:
            return
        contents = claim.contents
        if contents and claim.bytes < (self.requested or self.bytes):
            contents = contents._replace(is_view=True)
        self.nodes[claim.node] = contents


class Share(NamedTuple):
    """What one library has of one device."""

    library: Library
    # With their rounding.
    blocks: int = 0
    rounding: int = 0
    releasable: int = 0
    # Cached, and not to be had back.
    split: int = 0


class Census:
    """`recorded` has the running recording's blocks, of which some have no Python object."""

    def __init__(self, memories: dict[Library, Memory], recorded: Iterable[Row] = ()) -> None:
        self.memories = memories
        self._cached = _Spans(span for memory in memories.values() for span in memory.cached)
        self.blocks: list[Block] = []
        # Blocks that another pool has as its segments. Their bytes count in that pool.
        self._lent: list[Block] = []
        claims: dict[Standing, list[tuple[Library | None, Claim]]] = {each: [] for each in Standing}
        claims[Standing.RECORDED] += [(None, _recorded_claim(row)) for row in recorded]
        for library, memory in memories.items():
            for claim in memory.claims:
                if claim.addr and claim.bytes:
                    claims[claim.standing].append((library, claim))
        for standing, each in claims.items():
            each.sort(key=lambda pair: (pair[1].addr, -pair[1].bytes))
            if standing == Standing.OWNS:
                self._add_owners(each)
            else:
                self._add_others(each)

    @classmethod
    def of(cls, scan: HeapScan, devices: Sequence[int], recorded: Iterable[Row] = ()) -> "Census":
        return cls({library: library.memory(scan, devices) for library in LIBRARIES}, recorded)

    def _add_owners(self, claims: list[tuple[Library | None, Claim]]) -> None:
        """Where one allocator draws on another, the block is that of the inner one."""
        found: dict[tuple[str, int], Block] = {}
        for library, claim in claims:
            if (key := (claim.pool, claim.addr)) not in found:
                found[key] = _block(library, claim)
            found[key].join(library, claim)
        # Of two that are alike, the inner is the one from a pool that names its free stretches.
        blocks = sorted(found.values(), key=lambda b: (b.addr, -b.bytes, b.pool == "cupy"))
        for block, following in zip(blocks, [*blocks[1:], None], strict=False):
            has_block = following is not None and following.addr < block.end
            is_lent = has_block or self._cached.lies_in(block.addr, block.end)
            (self._lent if is_lent else self.blocks).append(block)

    def _add_others(self, claims: list[tuple[Library | None, Claim]]) -> None:
        spans, added = _Spans((block.addr, block.bytes) for block in self.blocks), list[Block]()
        for library, claim in claims:
            end = claim.addr + (claim.requested or claim.bytes)
            if (position := spans.overlap(claim.addr, end)) is not None:
                # What reaches beyond the block is a whole segment, and holds no one block.
                if (block := self.blocks[position]).addr <= claim.addr and end <= block.end:
                    block.join(library, claim)
            elif added and claim.addr < added[-1].end:
                added[-1].bytes = max(added[-1].bytes, end - added[-1].addr)
                added[-1].join(library, claim)
            elif self._cached.overlap(claim.addr, end) is None:
                added.append(_block(library, claim))
                added[-1].join(library, claim)
        self.blocks = sorted(self.blocks + added, key=attrgetter("addr"))

    def pools(self) -> Iterator[tuple[Library, PoolFigures]]:
        return ((library, pool) for library, each in self.memories.items() for pool in each.pools)

    def unlisted(self) -> Iterator[tuple[Library, PoolFigures, int]]:
        """The bytes that a pool counts as used, and that no block shows."""
        listed = _sizes([*self.blocks, *self._lent])
        for library, pool in self._totals(lambda pool: pool.used is not None):
            rest = (pool.used or 0) - listed[pool.pool, pool.device]
            rest -= listed[_ASYNC, pool.device] * pool.is_default_async_pool
            if rest > 0:
                yield library, pool, rest

    def addresses(self) -> list[int]:
        """At least one in every segment, where a pool names any."""
        return [block.addr for block in self.blocks] + self._cached.starts

    def shares(self, device: int, async_cached: int = 0) -> list[Share]:
        """Of each library that has any of the device's own memory.

        `async_cached` is the cache of the driver's stream-ordered pool, which they may share.
        """
        blocks = [block for block in self.blocks if block.device == device and block.is_on_device]
        listed, lent = _sizes(blocks), _sizes(self._lent)
        used, rounding, releasable, split = (Counter[Library]() for _ in range(4))
        counted, named = dict[str, Library](), {each.name: each for each in self.memories}
        async_user = named.get("cupy")
        for library, pool in self._totals(lambda pool: pool.device == device and pool.is_on_device):
            counted[pool.pool], key = library, (pool.pool, device)
            taken = listed[key] + lent[key] if pool.used is None else pool.used
            if pool.is_default_async_pool:
                taken, async_user = taken - listed[_ASYNC, device], library
            used[library] += max(0, taken - lent[key])
            cached = max(0, (pool.reserved or 0) - taken)
            releasable[library] += min(cached, pool.releasable)
            split[library] += max(0, cached - pool.releasable)
        if async_user:
            releasable[async_user] += async_cached
        for block in blocks:
            if owner := counted.get(block.pool) or named.get(block.pool) or block.library:
                used[owner] += block.bytes * (block.pool not in counted)
                rounding[owner] += block.bytes - (block.requested or block.bytes)
        return [
            Share(each, used[each], min(rounding[each], used[each]), releasable[each], split[each])
            for each in self.memories
            if used[each] or releasable[each] or split[each]
        ]

    def _totals(self, test: Callable[[PoolFigures], bool]) -> list[tuple[Library, PoolFigures]]:
        """Blocks cannot tell two pools of one name apart, so those count as one."""
        totals: dict[tuple[str, int], tuple[Library, PoolFigures]] = {}
        for library, pool in self.pools():
            if not test(pool):
                continue
            if (key := (pool.pool, pool.device)) in totals:
                other = totals[key][1]
                pool = pool._replace(
                    used=None if pool.used is None else pool.used + (other.used or 0),
                    reserved=(pool.reserved or 0) + (other.reserved or 0),
                    releasable=pool.releasable + other.releasable,
                )
            totals[key] = library, pool
        return list(totals.values())


def recorded_blocks(live: Tables, memory: str) -> list[Row]:
    """The blocks of arrays in a running recording's baseline, in one kind of memory."""
    rows = live.arrow("baseline")
    wanted = is_label(rows, "level", "block") & known(rows, "addr")
    rows = rows.filter(wanted & Pools(live).arrays(memory).rows_in(rows))
    columns = ["pool", "device", "addr", "bytes", "requested_bytes"]
    columns += ["file", "line", "dtype", "workspace"]
    return list(rows.select(columns).append_column("shape", shapes_of(rows)).to_pylist())


def _recorded_claim(row: Row) -> Claim:
    place = (row["pool"], row["device"], row["addr"], row["bytes"])
    return Claim(Standing.RECORDED, *place, requested=row.get("requested_bytes"))


def _block(library: Library | None, claim: Claim) -> Block:
    place = (claim.pool, claim.device, claim.addr, claim.bytes)
    return Block(library, *place, claim.requested, claim.is_on_device)


def _sizes(blocks: Iterable[Block]) -> Counter[tuple[object, ...]]:
    """Bytes by pool and device."""
    sizes = Counter[tuple[object, ...]]()
    for block in blocks:
        sizes[block.pool, block.device] += block.bytes
    return sizes


class _Spans:
    """Stretches of memory that do not overlap, each as an address and a size."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(spans)
        self.starts = [addr for addr, _ in ordered]
        self._ends = [addr + size for addr, size in ordered]

    def overlap(self, start: int, end: int) -> int | None:
        """The position of the first that shares a byte with this one."""
        position = bisect_right(self._ends, start)
        return position if position < len(self._ends) and self.starts[position] < end else None

    def lies_in(self, start: int, end: int) -> bool:
        position = bisect_left(self.starts, start)
        return position < len(self._ends) and self._ends[position] <= end
