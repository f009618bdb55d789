"""Finding the statements whose live blocks pile up, round after round."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cudaviz.analysis.blocks import Lives
from cudaviz.analysis.statements import Statements
from cudaviz.trace.columns import Ints, Mask, ints, is_label
from cudaviz.trace.schema import HOST_POOL, PINNED_POOL

FEWEST_ROUNDS = 3
# Scalars come and go in any code. Only a freed array of this size shows a loop at work.
SMALLEST_OTHER_ARRAY = 1024


class Growth(NamedTuple):
    # Numbers that tell kinds of memory and processes apart, and lines.
    memory: int
    line: int
    # Positions in `Lives` of the blocks that stayed, and in how many rounds they were made.
    kept: Ints
    rounds: int
    by_cell: bool
    # False where it may as well be plain accumulation: only the line's own temporaries were freed.
    is_clear: bool
    all_live_bytes: int


def growths(lives: Lives, row: int, smallest_bytes: int) -> Iterator[Growth]:
    """What had piled up once `row` allocator rows had happened."""
    live = lives.live_before(row)
    if live.sum() < FEWEST_ROUNDS or lives.pieces.bytes[live].sum() < smallest_bytes:
        return
    blocks = _blocks(lives, row)
    for memory, same_memory in blocks.groupby("memory"):
        survivors = same_memory[same_memory["live"] & (same_memory["statement"] >= 0)]
        totals = survivors.groupby("statement")["bytes"].agg(["size", "sum"])
        piling = totals[totals["size"] >= FEWEST_ROUNDS]
        suspects = piling.index[piling["sum"] >= smallest_bytes]
        if suspects.empty:
            continue
        others = _OtherArrays(same_memory, piling.index.to_numpy())
        all_live_bytes = int(same_memory["bytes"][same_memory["live"]].sum())
        for _, own in same_memory[same_memory["statement"].isin(suspects)].groupby("statement"):
            if verdict := _judge(own, others):
                kept = own.index[own["live"]].to_numpy()
                yield Growth(int(memory), own["line"].iloc[0], kept, *verdict, all_live_bytes)  # type: ignore[call-overload]


def _blocks(lives: Lives, row: int) -> pd.DataFrame:
    """Those allocated before `row` that can be followed, oldest first, by position in `lives`."""
    pieces, stacks = lives.pieces, lives.column("stack_id")
    statement, line, cell_file, in_constructor = Statements(lives.tables).of(stacks)
    ranges = lives.tables.stored("ranges")
    cell_starts = np.sort(ints(ranges, "start_ns")[is_label(ranges, "kind", "cell")])
    cell_run = np.searchsorted(cell_starts, lives.column("time_ns"), side="right")
    kind = lives.in_pools(HOST_POOL) + 2 * lives.in_pools(PINNED_POOL)
    columns = dict(
        memory=3 * lives.column("process") + kind,
        thread=lives.column("thread"),
        stack=stacks,
        statement=statement,
        line=line,
        # Without ranges, or where they were dropped, a new file name still shows a new run.
        run=np.where(cell_run > 0, cell_run, -2 - cell_file),
        in_constructor=in_constructor,
        bytes=pieces.bytes,
        allocated=pieces.allocated,
        freed=pieces.freed,
        live=pieces.freed >= row,
    )
    chosen = np.flatnonzero((pieces.allocated < row) & (lives.column("addr") >= 0))
    return pd.DataFrame({name: values[chosen] for name, values in columns.items()}, index=chosen)


class _OtherArrays:
    """Freed arrays from statements that keep nothing. They mark where one round of a loop ends.

    A constructor's temporaries are left out: it is building something, not working.
    """

    def __init__(self, blocks: pd.DataFrame, piling: Ints) -> None:
        is_other = ~blocks["live"] & ~blocks["in_constructor"] & ~blocks["statement"].isin(piling)
        others = blocks.loc[
            is_other & (blocks["bytes"] >= SMALLEST_OTHER_ARRAY), ["thread", "allocated", "statement"]
        ]
        self._by_thread = dict(iter(others.groupby("thread")))

    def of_thread(self, thread: int) -> tuple[Ints, Ints]:
        """Their allocation rows in order, and their statements."""
        if (others := self._by_thread.get(thread)) is None:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        return others["allocated"].to_numpy(), others["statement"].to_numpy()


def _judge(own: pd.DataFrame, others: _OtherArrays) -> tuple[int, bool, bool] | None:
    """The rounds of growth, whether they are runs of a cell, and whether the case is clear."""
    live = own["live"].to_numpy()
    # Blocks from other places inside the statement, such as a model's activations, live their own
    # lives. A rerun may have new stacks, so its blocks are told by size.
    alike = own[own["stack"].isin(own["stack"][live]) | own["bytes"].isin(own["bytes"][live])]
    if rounds := _growing_rounds(alike, _changes(alike["run"].to_numpy())):
        return rounds, True, True

    alike = own[own["stack"].isin(own["stack"][live])]
    other_rows, other_statements = others.of_thread(own["thread"].iloc[-1])
    passed = np.searchsorted(other_rows, alike["allocated"].to_numpy())
    starts = _changes(passed)
    if starts.sum() >= FEWEST_ROUNDS:
        rounds = _growing_rounds(alike, starts)
        if rounds and not _loop_went_on(passed[alike["live"].to_numpy()], other_statements):
            return rounds, False, True
        return None

    if live.all() or own["in_constructor"].any():
        return None
    # Each round ends with the block that stays, after its temporaries.
    starts = np.append(True, live[:-1] & ~live[1:])
    rounds = _growing_rounds(own, starts)
    return (rounds, False, False) if rounds else None


def _changes(values: Ints) -> Mask:
    return np.append(True, values[1:] != values[:-1])


def _growing_rounds(blocks: pd.DataFrame, starts: Mask) -> int:
    """In how many rounds the live blocks were made, or 0 if they are not piling up.

    `starts` marks each round's first block.
    """
    allocated, freed, live = (blocks[name].to_numpy() for name in ("allocated", "freed", "live"))
    round_of = np.cumsum(starts) - 1
    kept = np.unique(round_of[live])
    # A queue or a forward pass also has blocks of many rounds, but has freed some as old before.
    ages = np.searchsorted(allocated[starts], freed[~live]) - 1 - round_of[~live]
    longest = ages.max(initial=0)
    if len(kept) < FEWEST_ROUNDS or len(kept) <= longest + 1:
        return 0
    # A cache that has filled up: the statement ran on for long, and kept nothing more.
    settled = kept[kept <= round_of[-1] - longest]
    if round_of[-1] - longest - settled[-1] > 2 * np.diff(settled).max(initial=1):
        return 0
    return len(kept)


def _loop_went_on(passed: Ints, other_statements: Ints) -> bool:
    """Whether the same loop ran as long again without this statement, as after filling a cache.

    `passed` is how many other arrays came before each kept block.
    """
    during = other_statements[passed[0] : passed[-1]]
    after = other_statements[passed[-1] :]
    return bool(np.isin(after, during).sum() > 2 * len(during))
