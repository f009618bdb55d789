"""What each allocator is. Code asks here, and never tells pools apart by their names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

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
TORCH = Pool("torch", "torch", draws_on=DRIVER.name, splits_segments=True)
# Files from before the `pools` frame have only these.
_OF_OLDER_FILES = (
    Pool("cupy", "cupy", draws_on=DRIVER.name, splits_segments=True),
    Pool("async", "cupy", draws_on=DRIVER.name),
    Pool("unpooled", "cupy", draws_on=DRIVER.name),
    Pool("custom", "cupy"),
    TORCH,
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

    @property
    def host_libraries(self) -> str:
        """Whose arrays the host's are, as a view names them."""
        hosts = (pool for pool in self._by_process.values() if pool.name in self.arrays(HOST))
        names = sorted({pool.library or str(pool.name) for pool in hosts}) or ["numpy"]
        # Any other library may have arrays on the GPU too.
        return " and ".join("NumPy" if name == "numpy" else f"{name} (host)" for name in names)

    def get(self, name: Any, process: Any = None) -> Pool:
        """From the `pool` and `process` of a row, which may be null."""
        name = name if isinstance(name, str) else None
        return self._by_process.get((name, process)) or self._by_name.get(name) or Pool(name)

    def where(self, test: Callable[[Pool], bool]) -> PoolSet:
        others = test(Pool())
        return PoolSet(frozenset(n for n in self.names if test(self._by_name[n]) != others), others)

    @property
    def splitting(self) -> PoolSet:
        """Those that cut blocks out of segments, and can return a segment only whole."""
        return self.where(lambda pool: pool.splits_segments)

    @property
    def driver(self) -> PoolSet:
        """Device memory that no allocator of arrays reported."""
        return self.where(lambda pool: not pool.holds_arrays and pool.memory == DEVICE)

    def arrays(self, memory: str = DEVICE) -> PoolSet:
        """The allocators of arrays in one kind of memory."""
        return self.where(lambda pool: pool.holds_arrays and pool.memory == memory)


def with_pools(tables: Tables) -> Tables:
    """`tables`, with the `pools` frame that an older file lacks."""
    if "pools" in tables.filled:
        return tables
    used, pools, rows = pools_in_use(tables), Pools(tables), []
    for name, process in sorted(used, key=str):
        pool = pools.get(name)
        # PyTorch's pool appears only in its own files, and there the pinned memory is its too.
        is_torchs = (TORCH.name, process) in used or tables.info.source == "snapshot"
        if pool.memory == PINNED and is_torchs:
            pool = pool._replace(library=TORCH.library)
        rows.append(dict(pool._asdict(), process=process))
    return tables.replace(pools=rows) if used else tables


def pools_in_use(tables: Tables) -> set[tuple[str, int | None]]:
    """Each pool that has a row, with the row's process."""
    return {o for frame in ("baseline", "allocator", "ooms") for o in _owners(tables.stored(frame))}


def _owners(rows: pa.Table) -> list[tuple[str, int | None]]:
    first, last = pc.min_max(rows["process"]).as_py().values()
    if first == last and not rows["process"].null_count:
        # A search ends at its first match, where grouping reads millions of rows.
        pools = rows["pool"].combine_chunks()
        names = enumerate(pools.dictionary.to_pylist())
        return [(name, first) for code, name in names if pools.indices.index(code).as_py() >= 0]
    owners = rows.select(["pool", "process"]).unify_dictionaries()
    distinct = owners.group_by(["pool", "process"], use_threads=False).aggregate([])
    return [(row["pool"], row["process"]) for row in distinct.to_pylist() if row["pool"]]
