"""Finding the statements whose live bytes pile up, round after round."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from cudaviz.analysis.memory.blocks import Lifetimes
from cudaviz.analysis.memory.history import History
from cudaviz.analysis.memory.statements import Statements
from cudaviz.trace.columns import Ints, Mask
from cudaviz.trace.pools import DEVICE, HOST, PINNED

FEWEST_ROUNDS = 3
# Scalars come and go in any code. Only a freed array of this size shows a loop at work.
SMALLEST_OTHER_ARRAY = 1024


class Pile(NamedTuple):
    # The blocks that stayed, and in how many rounds they came about.
    kept: History
    rounds: int
    by_cell: bool
    # False where it may as well be plain accumulation.
    is_clear: bool
    # "joined" is one array, which each round replaces with a longer one.
    shape: Literal["blocks", "joined", "fft_plans"] = "blocks"


class Growth(NamedTuple):
    # Tells kinds of memory, processes and lines apart.
    place: tuple[str, int, int]
    pile: Pile
    all_live_bytes: int


def growths(lifetimes: Lifetimes, row: int, smallest_bytes: int) -> Iterator[Growth]:
    """What had piled up once `row` allocator rows had happened."""
    live = lifetimes.live_before(row)
    if lifetimes.columns.bytes[live].sum() < smallest_bytes:
        return
    statements = Statements(lifetimes.tables)
    followed = (lifetimes.columns.allocated < row) & lifetimes.has_address()
    for kind in (DEVICE, HOST, PINNED):
        chosen = followed & lifetimes.in_pools(lifetimes.pools.arrays(kind))
        processes = lifetimes.column("process", np.flatnonzero(chosen & live))
        for process in np.unique(processes).tolist():
            blocks = History(lifetimes, statements, row, np.flatnonzero(chosen))
            if lifetimes.tables.stored("processes").num_rows > 1 or np.ptp(processes):
                blocks = blocks.only(blocks.column("process") == process)
            memory = _Memory(blocks)
            for pile in memory.piles(smallest_bytes):
                place = (kind, process, int(pile.kept.trait("line")[0]))
                yield Growth(place, pile, int(memory.survivors.bytes.sum()))


class _Memory:
    """One process's device arrays, NumPy arrays or pinned blocks."""

    def __init__(self, blocks: History) -> None:
        self.blocks, self.survivors = blocks, blocks.only(blocks.live)
        frame = pd.DataFrame(
            {"bytes": self.survivors.bytes, "joins": self.survivors.trait("joins")}
        )
        self._totals = (
            frame.groupby(self.survivors.statement)
            .agg(blocks=("bytes", "size"), bytes=("bytes", "sum"), joins=("joins", "max"))
            .drop(-1, errors="ignore")
        )
        self._others: dict[tuple[tuple[int, ...], int], History] = {}

    def piles(self, smallest_bytes: int) -> Iterator[Pile]:
        totals = self._totals[self._totals["bytes"] >= smallest_bytes]
        totals = totals[(totals["blocks"] >= FEWEST_ROUNDS) | (totals["joins"] > 0)]
        if totals.empty:
            return
        suspects = self.blocks.only(_among(self.blocks.statement, totals.index.to_numpy()))
        order = np.argsort(suspects.statement, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(suspects.statement[order])) + 1):
            own = suspects.only(part)
            pile = self._of_many_blocks(own) or self._of_one_array(own)
            if pile and pile.kept.bytes.sum() >= smallest_bytes:
                yield _unless_fft_plans(pile, own)

    def _of_many_blocks(self, own: History) -> Pile | None:
        # A statement may reach many places: a model's activations live their own lives, and a
        # library makes its workspace once.
        paths = own.trait("path")
        kept_paths, counts = np.unique(paths[own.live], return_counts=True)
        alike = own.only(_among(paths, kept_paths[counts > 1]))
        kept = alike.only(alike.live)
        if len(kept) < FEWEST_ROUNDS:
            return None
        if rounds := _growing_rounds(alike, _changes(alike.cell_runs())):
            return Pile(kept, rounds, by_cell=True, is_clear=True)

        others = self._others_beside(kept)
        passed = np.searchsorted(others.allocated, alike.allocated)
        starts = _changes(passed)
        is_clear = int(starts.sum()) >= FEWEST_ROUNDS
        if is_clear:
            rounds = _growing_rounds(alike, starts)
        elif not own.live.all() and (kept.trait("constructor") < 0).all():
            # Only its own temporaries were freed. Each round ends with the block that stays.
            rounds = _growing_rounds(own, np.append(True, own.live[:-1] & ~own.live[1:]))
            is_clear = bool(kept.trait("computes").all()) and not self._has_twins(kept)
        if not rounds or _loop_went_on(passed[alike.live], others) or self._replaces(kept, rounds):
            return None
        is_state = np.ptp(kept.bytes) > 0 and self._has_twins(kept)
        # As in a pyramid of images, whose sizes have a bounded sum.
        dwindles = 2 * kept.bytes[0] > kept.bytes.sum()
        is_meant = is_state or dwindles or _only_loads(kept, others, passed[alike.live])
        return Pile(kept, rounds, by_cell=False, is_clear=is_clear and not is_meant)

    def _of_one_array(self, own: History) -> Pile | None:
        """As in `log = concatenate([log, batch])`: each is the largest yet, and ends the last."""
        own = own.only(own.trait("joins") > 0)
        if not own.live.any():
            return None
        chain = own.only(_changes(np.maximum.accumulate(own.bytes)))
        is_link = (chain.freed[:-1] > chain.allocated[1:]) & ~chain.live[:-1]
        chain = chain.only(slice(np.flatnonzero(~is_link).max(initial=-1) + 1, None))
        if len(chain) < FEWEST_ROUNDS or not chain.live[-1]:
            return None
        kept = chain.only(slice(-1, None))
        if kept.trait("ignores_target")[0] and not self._has_steady_inputs(chain):
            return None
        if (runs := int(_changes(chain.cell_runs()).sum())) >= FEWEST_ROUNDS:
            return Pile(kept, runs, by_cell=True, is_clear=True, shape="joined")
        others = self._others_beside(kept)
        others = others.only(others.statement != kept.statement[0])
        passed = np.searchsorted(others.allocated, chain.allocated)
        if _loop_went_on(passed, others):
            return None
        is_clear = int(_changes(passed).sum()) >= FEWEST_ROUNDS
        return Pile(kept, len(chain), by_cell=False, is_clear=is_clear, shape="joined")

    def _has_steady_inputs(self, chain: History) -> bool:
        """In a sweep over sizes, a join grows only because what it joins does."""
        blocks = self.blocks
        is_input = (blocks.statement != chain.statement[0]) & (blocks.bytes >= SMALLEST_OTHER_ARRAY)
        totals = np.append(0, np.cumsum(blocks.bytes[is_input]))
        by_round = np.diff(totals[np.searchsorted(blocks.allocated[is_input], chain.allocated)])
        return bool(0 < by_round[-1] <= by_round[0])

    @cached_property
    def _passing(self) -> History:
        """The arrays of statements that free what they make, but for the last one or two."""
        blocks, totals = self.blocks, self._totals
        piling = totals.index[totals["blocks"] >= FEWEST_ROUNDS]
        is_other = _among(blocks.statement, blocks.statement[~blocks.live])
        is_other &= ~_among(blocks.statement, piling.to_numpy())
        return blocks.only(is_other & (blocks.bytes >= SMALLEST_OTHER_ARRAY))

    def _others_beside(self, kept: History) -> History:
        """The passing arrays that mark the rounds of the loop around `kept`.

        A constructor's temporaries do not count against what it makes: it builds, not works.
        """
        # A pool of workers deals the rounds out among its threads.
        threads = tuple(np.unique(kept.column("thread")).tolist())
        constructor = kept.only(slice(-1, None)).trait("constructor")[0]
        if (key := (threads, constructor)) not in self._others:
            chosen = np.isin(self._passing.column("thread"), threads)
            if constructor >= 0:
                chosen &= self._passing.trait("constructor") != constructor
            self._others[key] = self._passing.only(chosen)
        return self._others[key]

    def _replaces(self, kept: History, rounds: int) -> bool:
        """Whether older arrays went as these came, as when an optimiser updates each weight."""
        if (seen := kept.allocated >= 0).any() and not seen.all():
            kept, rounds = kept.only(seen), rounds - 1
        # What the first round used is freed during the second, so those two show nothing.
        second = min(-(-2 * len(kept) // rounds), len(kept)) - 1
        older = self.blocks.allocated < kept.allocated[0]
        freed, sizes = self.blocks.freed[older], self.blocks.bytes[older]
        went = sizes[(freed > kept.allocated[second]) & (freed < kept.allocated[-1])]
        came = kept.bytes[second + 1 :]
        return bool(2 * len(went) >= max(rounds - 2, 1) and 2 * went.sum() >= came.sum())

    def _has_twins(self, kept: History) -> bool:
        """Whether each has an older twin in size, as an optimiser's state has in the weights."""
        older = self.survivors.allocated < max(kept.allocated[0], 0)
        older &= ~np.isin(self.survivors.positions, kept.positions)
        return Counter(kept.bytes.tolist()) <= Counter(self.survivors.bytes[older].tolist())


def _only_loads(kept: History, others: History, passed: Ints) -> bool:
    """Whether the loop only makes arrays and converts them, as in loading a model's weights."""
    during = others.only(slice(passed[0], passed[-1]))
    return bool(kept.trait("converts").all() and during.trait("creates").all())


def _unless_fft_plans(pile: Pile, own: History) -> Pile:
    """A transform makes its plan, which goes to a bounded cache, and then its result."""
    if pile.kept.trait("transforms").all() and pile.kept.positions[-1] != own.positions[-1]:
        return pile._replace(is_clear=False, shape="fft_plans")
    return pile


def _among(numbers: Ints, chosen: Ints) -> Mask:
    """`np.isin` for the small numbers of traits, which is several times quicker."""
    table = np.zeros(max(numbers.max(initial=0), chosen.max(initial=0)) + 2, dtype=bool)
    table[chosen] = True
    return table[numbers]


def _changes(values: Ints) -> Mask:
    return np.append(True, values[1:] != values[:-1])


def _growing_rounds(blocks: History, starts: Mask) -> int:
    """In how many rounds the live blocks were made, or 0 if they are not piling up.

    `starts` marks each round's first block.
    """
    round_of = np.cumsum(starts) - 1
    kept, gone = np.unique(round_of[blocks.live]), ~blocks.live
    if len(kept) < FEWEST_ROUNDS:
        return 0
    # NumPy's scalar operands are no queue, however long their thread was kept waiting.
    gone &= blocks.bytes >= min(SMALLEST_OTHER_ARRAY, int(blocks.bytes[blocks.live].min()))
    # A queue or a forward pass also has blocks of many rounds, but has freed some as old before.
    ages = np.searchsorted(blocks.allocated[starts], blocks.freed[gone]) - 1 - round_of[gone]
    longest = ages.max(initial=0)
    # Their length may vary, as with the size of a batch or of a solver's basis.
    if len(kept) <= max(longest + 1, 2 * longest - 2):
        return 0
    # A cache that has filled up: the statement ran on for long, and kept nothing more.
    settled = kept[kept <= round_of[-1] - longest]
    if round_of[-1] - longest - settled[-1] > 2 * np.diff(settled).max(initial=1):
        return 0
    return len(kept)


def _loop_went_on(passed: Ints, others: History) -> bool:
    """Whether the same loop ran twice as long again without growing, as after filling a cache.

    `passed` is how many of `others` came before each round's growth.
    """
    during, after = others.statement[passed[0] : passed[-1]], others.statement[passed[-1] :]
    return bool(_among(after, during).sum() > 2 * len(during))
