"""One allocator's state before its history, found by undoing the history from the end.

Nothing in a snapshot marks a ring that wrapped, a late start or actions that were skipped.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from cudaviz.formats.snapshot.records import Entry, Inferred, Segment
from cudaviz.trace.memory import net_ranges

_MAPPING_SIGNS = {"segment_map": 1, "segment_unmap": -1}
_ADDRESSED = {"alloc", "free_requested", "free_completed", "segment_alloc", "segment_free"}


@dataclass(frozen=True)
class Rewound:
    """What was live at the start, and a history that leads from there to the final state."""

    blocks: list[Entry]
    segments: list[Entry]
    history: list[Entry]


def rewind(segments: list[Segment], history: list[Entry]) -> Rewound:
    """Raises ValueError for an entry that cannot be undone."""
    for entry in history:
        addressed = entry.action in _ADDRESSED or entry.action in _MAPPING_SIGNS
        if addressed and (entry.addr is None or entry.size is None):
            raise ValueError(f"an entry of the action {entry.action} has no address or size")
    mappings = [entry for entry in history if entry.action in _MAPPING_SIGNS]
    fixed: list[Entry] = []
    expandable: list[Entry] = []
    for segment in segments:
        entry = Entry(
            "segment_alloc",
            segment.total_size,
            segment.address,
            segment.stream,
            frames=segment.frames,
        )
        (expandable if mappings and segment.is_expandable else fixed).append(entry)
    blocks, history = _undo(_live_blocks(segments), history, "alloc", "free_completed")
    fixed, history = _undo(fixed, history, "segment_alloc", "segment_free")
    return Rewound(blocks, fixed + _mapped_before(expandable, mappings), history)


def _live_blocks(segments: list[Segment]) -> list[Entry]:
    live = []
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            address = address if block.address is None else block.address
            if block.state != "inactive":
                size, frames = block.size, block.frames
                if block.history:
                    size, frames = block.history[0].real_size, frames or block.history[0].frames
                size = block.requested_size or size
                live.append(Entry("alloc", size, address, segment.stream, frames=frames))
            address += block.size
    return live


def _undo(
    final: list[Entry], history: list[Entry], take: str, give_back: str
) -> tuple[list[Entry], list[Entry]]:
    """What was live at the start, and the history with the entries that it must have skipped."""
    live = {entry.addr: entry for entry in final}
    if len(live) < len(final):
        raise ValueError("two of its blocks or segments have the same address")
    # A skipped free goes just before its address is taken again, a skipped allocation just
    # before its free. `missing` is by the index that they precede, latest first.
    next_use: dict[int | None, int] = {}
    missing: defaultdict[int, list[Entry]] = defaultdict(list)
    freed_at: dict[int | None, int] = {}
    for index in range(len(history) - 1, -1, -1):
        entry = history[index]
        action, address = entry.action, entry.addr
        if action == take:
            later = live.pop(address, None)
            if later is None:
                missing[next_use.get(address, len(history))].append(_infer(give_back, entry))
            elif later.size != entry.size:
                gap = [_infer(take, later), _infer(give_back, entry)]
                missing[freed_at.get(address, len(history))] += gap
            next_use[address] = index
            freed_at.pop(address, None)
        elif action == give_back:
            if address in live:
                before = freed_at.get(address, len(history))
                missing[before].append(_infer(take, live[address]))
            live[address], freed_at[address] = _infer(take, entry), index
        elif action == "free_requested" and take == "alloc" and address not in live:
            missing[index + 1].append(_infer(give_back, entry))
            live[address], freed_at[address] = _infer(take, entry), index
    return list(live.values()), _with_missing(history, missing)


def _infer(action: str, like: Entry) -> Entry:
    return Inferred(action, like.size, like.addr, like.stream)


def _with_missing(history: list[Entry], missing: dict[int, list[Entry]]) -> list[Entry]:
    if not missing:
        return history
    whole = []
    for index, entry in enumerate(history, 1):
        whole.append(entry)
        whole.extend(replace(gap, time_us=entry.time_us) for gap in missing.get(index, ())[::-1])
    return whole


def _mapped_before(final: list[Entry], mappings: list[Entry]) -> list[Entry]:
    """Expandable segments are mapped and unmapped in pieces that need not match."""
    by_stream: defaultdict[int | None, list[tuple[int | None, ...]]] = defaultdict(list)
    for entry in (*final, *mappings):
        by_stream[entry.stream].append(
            (entry.addr, entry.size, -_MAPPING_SIGNS.get(entry.action, -1))
        )
    mapped: list[Entry] = []
    for stream, ranges in by_stream.items():
        for start, size, count in zip(*net_ranges(*np.array(ranges).T), strict=True):
            if count != 1:
                raise ValueError(f"its history and its segments disagree at {start:#x}")
            mapped.append(Inferred("segment_map", int(size), int(start), stream))
    return mapped
