"""The GPUs of a trace: which processes share one, what each is called, and its rows alone.

A device's number means something only inside its process. Two workers may each call their own
card 0, and two processes on one card fill it together.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util.units import format_list, is_integer
from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import Ints, Mask, conform, ints, known, with_columns
from cudaviz.trace.info import Dropped
from cudaviz.trace.memory import Owner, peaks_and_finals
from cudaviz.trace.pools import DEVICE, Pools
from cudaviz.trace.tables import Tables

UNKNOWN = -1
# The threads that run in step, on every card.
WARP = 32
PEAKS = ("peak_used_bytes", "peak_reserved_bytes", "peak_unfollowed_bytes")
_OF_MEMORY = ("baseline", "allocator", "ooms")
_OF_WORK = ("launches", "copies", "assertions", "faults", "checks", "dropped_peaks")
_DEVICES = 2**32


@dataclass(frozen=True)
class Gpu:
    name: str
    # Each process that uses it, with that process's number for it.
    owners: tuple[Owner, ...]

    @property
    def device(self) -> int | None:
        return common_device(self.owners)

    @property
    def by_process(self) -> list[tuple[Owner, ...]]:
        """A process has two owners if some of its rows do not say which device they are of."""
        return [tuple(o for o in self.owners if o[0] == process) for process in dict(self.owners)]


class _Clues(NamedTuple):
    """What tells one card from another. Any of it may be unknown."""

    card: int | None
    host: str | None
    device: int | None

    def fits(self, other: "_Clues") -> bool:
        if self.card is not None and other.card is not None:
            return self.card == other.card
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))


class Gpus:
    """Those that have memory, work or a failure, by host and number."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._processes = {row["id"]: row for row in tables.stored("processes").to_pylist()}
        self._on_device = Pools(tables).where(lambda pool: pool.memory == DEVICE)
        self.owners = sorted(
            {o for name in (*_OF_MEMORY, *_OF_WORK) for o in self._owners_in(name)}
        )
        cards = self._cards()
        self.all = list(map(Gpu, self._names(cards), map(tuple, cards)))
        self.are_several = len(self.all) > 1

    def of(self, owner: Owner) -> Gpu | None:
        return next((gpu for gpu in self.all if owner in gpu.owners), None)

    def chosen(self, device: object) -> Gpu:
        """The one that the user's argument `device` names."""
        fitting = [gpu for gpu in self.all if isinstance(device, str) and gpu.name == device]
        if is_integer(device):
            fitting = [gpu for gpu in self.all if device in {number for _, number in gpu.owners}]
        if len(fitting) == 1:
            return fitting[0]
        names = ", ".join(repr(gpu.name) for gpu in fitting or self.all)
        if fitting:
            raise ArgumentError(f"Several GPUs have the number {device}. Give one of {names}.")
        choices = f"Give the number or the name of one of {names}, or leave" if names else "Leave"
        raise ArgumentError(f"This trace has no device {device!r}. {choices} it out.")

    def named(self, owners: Iterable[Owner]) -> str:
        """As "GPU 0 and GPU 1". It is empty in a trace with one GPU, which needs no name."""
        wanted = set(owners)
        names = [gpu.name for gpu in self.all if self.are_several and wanted & {*gpu.owners}]
        if len(names) > 3:
            return f"{'all ' * (len(names) == len(self.all))}{len(names)} GPUs"
        return format_list(names)

    def only(self, owners: Collection[Owner]) -> Tables:
        """The trace without the memory, work and failures of other owners.

        Their allocator rows stay, with no action, so that row numbers and the runs of lines hold.
        """
        tables, frames = self._tables, {}
        if set(owners) >= set(self.owners):
            return tables
        wanted = [process * _DEVICES + device - UNKNOWN for process, device in owners]
        for name in (*_OF_MEMORY, *_OF_WORK):
            rows = tables.stored(name)
            is_other = self._counted(name) & ~np.isin(_codes(rows), wanted)
            if name == "allocator":
                frames[name] = with_columns(rows, action=pc.if_else(is_other, None, rows["action"]))
            else:
                frames[name] = rows.filter(~is_other)
        for name in ("holders", "ledger"):
            devices = ints(tables.stored(name), "device", UNKNOWN)
            frames[name] = tables.stored(name).filter(np.isin(devices, [d for _, d in owners]))
        if not any(set(owners) >= set(gpu.owners) for gpu in self.all):
            earlier = frames["dropped_peaks"]
            frames["dropped_peaks"] = earlier.filter(ints(earlier, "is_shared") == 0)
        peaks = {
            name: max(ints(frames["dropped_peaks"], name).max(initial=0), self._unplaced(name))
            for name in PEAKS
        }
        # A span may have left the dropped events behind.
        peaks = {name: min(int(p), getattr(tables.info.dropped, name)) for name, p in peaks.items()}
        dropped = msgspec.structs.replace(tables.info.dropped, **peaks)
        return tables.replace(tables.info.replace(dropped=dropped), **frames)

    @property
    def has_unplaced_peak(self) -> bool:
        """Whether an older file has the peak of its dropped events only for all owners together."""
        return len(self.owners) > 1 and bool(self._unplaced(PEAKS[0]))

    def _unplaced(self, name: str) -> int:
        peak: int = getattr(self._tables.info.dropped, name)
        return peak * (peak > int(ints(self._tables.stored("dropped_peaks"), name).max(initial=0)))

    def _counted(self, name: str) -> Mask:
        """The rows of a frame that are about a GPU."""
        rows = self._tables.stored(name)
        if name not in _OF_MEMORY:
            return np.ones(rows.num_rows, bool)
        counted = self._on_device.rows_in(rows)
        return counted & known(rows, "action") if name == "allocator" else counted

    def _owners_in(self, name: str) -> list[Owner]:
        rows = self._tables.stored(name).select(["process", "device"])
        if not rows.num_rows:
            return []
        if not (counted := self._counted(name)).all():
            rows = rows.filter(counted)
        if all(map(_is_constant, rows.columns)):
            rows = rows.slice(0, 1)
        codes = (divmod(code, _DEVICES) for code in pd.unique(_codes(rows)).tolist())
        return [(process, device + UNKNOWN) for process, device in codes]

    def _clues(self, owner: Owner) -> _Clues:
        process, device = self._processes.get(owner[0], {}), owner[1]
        cards = dict(enumerate(process.get("gpus") or ()))
        return _Clues(cards.get(device), process.get("host"), None if device < 0 else device)

    def _cards(self) -> list[list[Owner]]:
        """An owner of which less is known joins the only card that it can be on."""
        clues = {owner: self._clues(owner) for owner in self.owners}
        cards: dict[_Clues, list[Owner]] = {}
        for owner in sorted(clues, key=lambda o: (o[1] < 0, clues[o].count(None))):
            fitting = [card for card in cards if card.fits(clues[owner])]
            if len(fitting) > 1 and owner[1] < 0:
                fitting = [card for card in fitting if owner[0] in dict(cards[card])]
            cards.setdefault(fitting[0] if len(fitting) == 1 else clues[owner], []).append(owner)
        order = sorted(cards, key=lambda c: (c.device is None, c.host or "", c.device, cards[c]))
        return [cards[card] for card in order]

    def _names(self, cards: list[list[Owner]]) -> list[str]:
        firsts = [self._clues(owners[0]) for owners in cards]
        has_hosts = len({first.host for first in firsts} - {None}) > 1
        names = [
            ("an unknown GPU" if first.device is None else f"GPU {first.device}")
            + f" on {first.host}" * bool(has_hosts and first.host)
            for first in firsts
        ]
        counts = Counter(names)
        return [
            name if counts[name] == 1 else f"{name} of {self._process_name(owners[0][0])}"
            for name, owners in zip(names, cards, strict=True)
        ]

    def _process_name(self, process: int) -> str:
        return self._processes.get(process, {}).get("name") or f"process {process}"


def owner_of(row: Any) -> Owner:
    """From the `process` and `device` of a row, which may be null."""
    process, device = row["process"], row["device"]
    return 0 if pd.isna(process) else int(process), UNKNOWN if pd.isna(device) else int(device)


def common_device(owners: Iterable[Owner]) -> int | None:
    """The number that all of them have for their GPU, if there is one."""
    devices = {device for _, device in owners} - {UNKNOWN}
    return devices.pop() if len(devices) == 1 else None


def highest(figures: Iterable[dict[str, int]]) -> dict[str, int]:
    """Each figure of the GPU that has most of it."""
    most: dict[str, int] = {}
    for each in figures:
        most = {name: max(figure, most.get(name, figure)) for name, figure in each.items()}
    return most


def with_dropped_peaks(
    earlier: pa.Table, dropped: Dropped, oldest: Tables
) -> tuple[pa.Table, dict[str, int]]:
    """The frame `dropped_peaks` and the peaks of `Dropped`, once the events `oldest` go too."""
    gpus, each = Gpus(oldest), []
    peaks = {(owner_of(row), row["is_shared"]): row for row in earlier.to_pylist()}
    for gpu in gpus.all:
        for owners in dict.fromkeys([gpu.owners, *gpu.by_process]):
            each.append(peaks_and_finals(gpus.only(owners)))
            (process, device), is_shared = owners[0], owners not in gpu.by_process
            new = dict(process=process, device=None if device < 0 else device, is_shared=is_shared)
            row = peaks.setdefault((owners[0], is_shared), new)
            row |= {name: max(each[-1][name], row.get(name, 0)) for name in PEAKS}
    most = highest(each or [peaks_and_finals(oldest)])
    return conform("dropped_peaks", list(peaks.values())), {
        name: max(getattr(dropped, name), most[name]) for name in (*PEAKS, "peak_host_bytes")
    }


def cards_of(tables: Tables, process: int) -> list[dict[str, Any]]:
    """The entries of `info.devices` for a process, by its own device numbers, as far as known."""
    cards, processes = tables.info.devices, tables.stored("processes")
    own = processes["cards"].filter(pc.equal(processes["id"], process)).drop_null().to_pylist()
    if own:
        return [cards[at] if at in range(len(cards)) else {} for at in own[0]]
    is_known = processes.num_rows <= 1 or len({str(card.get("name")) for card in cards}) == 1
    return list(cards) if is_known else []


def with_numbered_cards(tables: Tables) -> Tables:
    """With small numbers in `processes.gpus`, which tell the cards apart without their hosts."""
    cards = {o: number for number, gpu in enumerate(Gpus(tables).all) for o in gpu.owners}
    processes = tables.stored("processes")
    numbers = [
        [cards.get((process, device)) for device in range(max(devices, default=UNKNOWN) + 1)]
        for process in processes["id"].to_pylist()
        for devices in [[device for owner, device in cards if owner == process]]
    ]
    return tables.replace(processes=with_columns(processes, gpus=numbers))


def _codes(rows: pa.Table) -> Ints:
    """One number for each owner."""
    return ints(rows, "process") * _DEVICES + np.maximum(ints(rows, "device", UNKNOWN), UNKNOWN) + 1


def _is_constant(column: pa.ChunkedArray) -> bool:
    """Most traces have one owner, and this is quicker than looking for others."""
    least, most = pc.min_max(column).as_py().values()
    return bool(least == most and column.null_count in (0, len(column)))
