"""What each allocator is. Code asks here, and never tells pools apart by their names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from cudaviz.trace.columns import Mask, is_label
from cudaviz.trace.tables import Tables

# Kinds of memory.
DEVICE, PINNED, HOST = "device", "pinned", "host"


class Pool(NamedTuple):
    """A row of the `pools` frame. The defaults are what is assumed of a pool that has none."""

    name: str | None = None
    library: str | None = None
    memory: str = DEVICE
    draws_on: str | None = None
    holds_arrays: bool = True
    splits_segments: bool = False


DRIVER = Pool("driver", "cuda", holds_arrays=False)
# Files from before the `pools` frame have only these.
_OF_OLDER_FILES = (
    Pool("cupy", "cupy", draws_on=DRIVER.name, splits_segments=True),
    Pool("async", "cupy", draws_on=DRIVER.name),
    Pool("unpooled", "cupy", draws_on=DRIVER.name),
    Pool("custom", "cupy"),
    Pool("torch", "torch", draws_on=DRIVER.name, splits_segments=True),
    Pool("numpy", "numpy", HOST),
    Pool("pinned", "cupy", PINNED),
    DRIVER,
)


@dataclass(frozen=True)
class PoolSet:
    """The pools with these names, or all others."""

    names: frozenset[str]
    is_inverted: bool = False

    @classmethod
    def named(cls, name: str) -> "PoolSet":
        return cls(frozenset([name]))

    def __contains__(self, name: object) -> bool:
        return (name in self.names) != self.is_inverted

    def rows_in(self, rows: pa.Table) -> Mask:
        named = is_label(rows, "pool", *self.names)
        return ~named if self.is_inverted else named


class Pools:
    """The pools of one trace. Processes may differ in a pool's library, and in nothing else."""

    def __init__(self, tables: Tables) -> None:
        self._by_name = {pool.name: pool for pool in _OF_OLDER_FILES}
        self._by_process: dict[tuple[str | None, int | None], Pool] = {}
        for row in tables.stored("pools").to_pylist():
            process = row.pop("process")
            pool = Pool(**{column: value for column, value in row.items() if value is not None})
            self._by_name[pool.name] = self._by_process[pool.name, process] = pool

    @property
    def names(self) -> list[str]:
        return [name for name in self._by_name if name is not None]

    def get(self, name: Any, process: Any = None) -> Pool:
        """From the `pool` and `process` of a row, which may be null."""
        name = name if isinstance(name, str) else None
        return self._by_process.get((name, process)) or self._by_name.get(name) or Pool(name)

    def where(self, test: Callable[[Pool], bool]) -> PoolSet:
        others = test(Pool())
        return PoolSet(frozenset(n for n in self.names if test(self._by_name[n]) != others), others)

    def arrays(self, memory: str = DEVICE) -> PoolSet:
        """The allocators of arrays in one kind of memory."""
        return self.where(lambda pool: pool.holds_arrays and pool.memory == memory)


def with_pools(tables: Tables) -> Tables:
    """`tables`, with the `pools` frame that an older file, or another tool's, lacks."""
    if "pools" in tables.filled:
        return tables
    pools, rows = Pools(tables), []
    used: set[tuple[str, int | None]] = set()
    for frame in ("baseline", "allocator", "ooms"):
        owners = tables.stored(frame).select(["pool", "process"]).unify_dictionaries()
        distinct = owners.group_by(["pool", "process"], use_threads=False).aggregate([])
        used.update((row["pool"], row["process"]) for row in distinct.to_pylist() if row["pool"])
    # PyTorch's files are the only ones in which its pool appears, and its pinned memory with it.
    torchs = {process for name, process in used if name == "torch"}
    for name, process in sorted(used, key=str):
        pool = pools.get(name)
        if pool.memory == PINNED and (process in torchs or tables.info.source == "snapshot"):
            pool = pool._replace(library="torch")
        rows.append(dict(pool._asdict(), process=process))
    return tables.replace(pools=rows) if used else tables
