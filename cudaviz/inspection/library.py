"""What a library tells of its live objects and its pools. Each has a file in `libraries/`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from cudaviz._util.heap_scan import HeapScan

# The pool of memory whose allocator is unknown.
CUSTOM = "custom"


class Standing(IntEnum):
    """Why a claim is made. Where claims overlap, the block is that of the lowest."""

    # The library's allocator handed it out.
    OWNS = 0
    RECORDED = 1
    # Its own, unless another library owns it.
    MAY_OWN = 2
    BORROWS = 3


class Contents(NamedTuple):
    """What an array shows of its block."""

    shape: Sequence[int]
    dtype: Any
    bytes: int
    is_view: bool = False
    # The call that gives a view a block of its own, if there is one.
    copy: str | None = ".copy()"
    # Plain bytes, of which another library's array may say more.
    is_buffer: bool = False


class Claim(NamedTuple):
    """A stretch of device memory that an allocator handed out, or that an object points to."""

    standing: Standing
    pool: str
    device: int | None
    addr: int
    bytes: int
    # The bytes before the allocator rounded them.
    requested: int | None = None
    # The object's position in the heap scan, and what it shows if it is an array.
    node: int | None = None
    contents: Contents | None = None
    # False for managed memory, whose pages may be on the host.
    is_on_device: bool = True


class PoolFigures(NamedTuple):
    """One pool on one device."""

    pool: str
    device: int
    # None without a counter. The pool's blocks then stand for it.
    used: int | None = None
    # None if it keeps nothing beyond what is used, or leaves that to the driver's own pool.
    reserved: int | None = None
    # The part of its cache that the library's `empty_cache` returns.
    releasable: int = 0
    is_on_device: bool = True
    # Whether it counts the driver's stream-ordered pool, which other libraries use too.
    is_default_async_pool: bool = False
    # What it has in stream-ordered pools of its own, which no probe of the driver finds.
    own_async_bytes: int = 0


@dataclass
class Memory:
    claims: list[Claim] = field(default_factory=list)
    pools: list[PoolFigures] = field(default_factory=list)
    # The address and size of each free stretch of its pools, as far as they are known.
    cached: list[tuple[int, int]] = field(default_factory=list)


class Link(NamedTuple):
    """A reference that the collector misses, or that reads better than the one it sees."""

    parent: Any
    child: Any
    # As in `holders.steps.Step`.
    suffix: str | None = None
    drop: str | None = None
    opening: str = ""
    is_detour: bool = False
    seals: bool = False


@dataclass
class References:
    links: list[Link] = field(default_factory=list)
    # Parents and children in an autograd graph. No path leads through one.
    kept: list[tuple[Any, Any]] = field(default_factory=list)
    # Objects that hold nothing in their own right, or for which links stand in.
    muted: list[Any] = field(default_factory=list)
    # Types of objects that the collector does not track, and that make claims.
    leaves: list[type] = field(default_factory=list)


class Library:
    """No method may import the library, initialise CUDA, add GPU work or call the user's code."""

    # As in a trace's `pools`, and as it is written in a sentence.
    name: str
    title: str
    # Its packages on PyPI, as a regular expression, for `doctor` to name.
    packages: str | None = None
    # The calls that return its caches.
    empty_cache: str | None = None
    empty_pinned_cache: str | None = None
    # Ends the sentence "8 MiB stays cached, ...".
    why_cached: str = "in segments shared with live arrays"
    # Whether it knows which bytes of its pools are in use.
    counts_its_use: bool = True
    # For its blocks that no object shows: what they may be, and what to do.
    unseen: tuple[str, str] | None = None

    def references(self, scan: HeapScan) -> References:
        return References()

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        """`devices` are those that have a context."""
        return Memory()

    def pinned_bytes(self, scan: HeapScan) -> tuple[int, int]:
        """The page-locked host bytes in use, and those cached."""
        return 0, 0

    def give_back(self, devices: Iterable[int]) -> None:
        """Return its caches, pinned ones too."""

    def graph_keeper(self, value: Any) -> "Keeper | None":
        """How to part `value` from its autograd graph, if it is an array of this library."""
        return None


class Keeper(NamedTuple):
    """Calls on an array that has an autograd graph."""

    # What to keep in its place.
    instead: str
    # Gives the same array without a graph.
    detached: str
    # Parts the array itself from its graph, if that is possible.
    detach: str | None
