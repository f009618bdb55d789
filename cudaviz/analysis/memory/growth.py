"""The statements whose live bytes grow, round after round.

A round is a run of a cell, or a turn of a loop, which shows in the arrays that it makes and frees.
Growth counts while it persists. It is clear unless the loop may be setting something up.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from cudaviz.analysis.memory.history import History, among
from cudaviz.trace.columns import Ints, Mask

FEWEST_ROUNDS = 3
# Smaller blocks are scalars, which come and go in any code and so show no loop.
SMALLEST_ARRAY = 1024
# To draw, scale and convert an array takes no more temporaries. A library's own count half.
MOST_STEPS_TO_SET_UP = 5


class Growth(NamedTuple):
    # The blocks that stayed, and in how many rounds they came about.
    kept: History
    rounds: int
    by_cell: bool
    is_clear: bool
    # "joined" is one array, which each round replaces with a longer one.
    shape: Literal["blocks", "joined", "fft_plans"] = "blocks"


def growths(blocks: History, smallest_bytes: int) -> Iterator[Growth]:
    """Among one process's blocks in one kind of memory."""
    totals = np.bincount(blocks.kept.statement + 1, blocks.kept.bytes)[1:]
    suspects = blocks[among(blocks.statement, np.flatnonzero(totals >= smallest_bytes))]
    order, loops = np.argsort(suspects.statement, kind="stable"), _Loops(blocks)
    starts = np.flatnonzero(np.diff(suspects.statement[order], prepend=-1))
    for part in np.split(order, starts)[1:]:
        own = suspects[part]
        growth = _of_many_blocks(own, loops) or _of_one_array(own, loops)
        if not growth or (kept := growth.kept).bytes.sum() < smallest_bytes:
            continue
        # A transform makes its plan, which goes to a bounded cache, and then its result.
        is_plan = kept.call("in_fft").all() and kept.positions[-1] != own.positions[-1]
        yield growth._replace(is_clear=False, shape="fft_plans") if is_plan else growth


class _Loops:
    """What went on around a statement."""

    def __init__(self, blocks: History) -> None:
        self.blocks, self._passing = blocks, dict[bytes, History]()
        statements, counts = np.unique(blocks.kept.statement, return_counts=True)
        # The statements that hold many blocks.
        self.holding = statements[counts >= FEWEST_ROUNDS]

    def passing(self, kept: History) -> History:
        """The arrays that come and go, and so mark the rounds of the loop around `kept`."""
        # A pool of workers deals the rounds out among its threads.
        blocks, threads = self.blocks, np.unique(kept.column("thread"))
        if (key := threads.tobytes()) not in self._passing:
            # The last one or two of a statement's may still be there.
            goes = among(blocks.statement, blocks.statement[~blocks.live])
            goes &= ~among(blocks.statement, self.holding)
            passing = blocks[(goes | ~blocks.live) & (blocks.bytes >= SMALLEST_ARRAY)]
            self._passing[key] = passing[np.isin(passing.column("thread"), threads)]
        return self._passing[key]


def _of_many_blocks(own: History, loops: _Loops) -> Growth | None:
    # A statement may reach many places: a model's activations live their own lives, and a library
    # makes its workspace once.
    paths, counts = np.unique(own.kept.call("path"), return_counts=True)
    if counts[counts > 1].sum() < FEWEST_ROUNDS:
        return None
    alike = own[among(own.call("path"), paths[counts > 1])]
    if rounds := _growing_rounds(alike, alike.cell_runs()):
        return Growth(alike.kept, rounds, by_cell=True, is_clear=True)
    kept, passing = alike.kept, loops.passing(alike.kept)
    # One round may take a statement many temporaries, so its own mark rounds only if no others do.
    for marks in (passing[~among(passing.statement, loops.holding)], passing, own[~own.live]):
        if _changes(marks.count_until(alike)).sum() >= FEWEST_ROUNDS:
            break
    rounds = _growing_rounds(alike, marks.count_until(alike))
    if not rounds or _loop_went_on(kept, marks) or _replaces(kept, loops.blocks):
        return None
    return Growth(kept, rounds, by_cell=False, is_clear=not _may_set_up(kept, passing, loops))


def _of_one_array(own: History, loops: _Loops) -> Growth | None:
    """As in `log = concatenate([log, batch])`: each is the largest yet, and ends the last."""
    chain = own[_changes(np.maximum.accumulate(own.bytes))]
    is_link = (chain.freed[:-1] > chain.allocated[1:]) & ~chain.live[:-1]
    chain = chain[np.flatnonzero(~is_link).max(initial=-1) + 1 :]
    if len(chain) < FEWEST_ROUNDS or not chain.live[-1]:
        return None
    others = loops.blocks[~np.isin(loops.blocks.positions, chain.positions)]
    link, added = chain.count_until(others), np.diff(chain.requested)
    first, last = others.bytes[link == 1], others.bytes[link == len(added)]
    # A join adds an array of its round. A sweep over sizes doubles them, or all its arrays grow.
    is_piece = others.requested == np.r_[-1, added, -1][link]
    is_join = np.isin(np.arange(2, len(chain)), link[is_piece]).all()
    is_sweep = added[-1] >= chain.bytes[-2] or last.max(initial=0) >= chain.bytes[-1]
    if is_sweep or (not is_join and last.sum() > first.sum()):
        return None
    is_clear = bool(is_join or chain.call("in_join").all())
    if (runs := int(_changes(chain.cell_runs()).sum())) >= FEWEST_ROUNDS:
        return Growth(chain.kept, runs, by_cell=True, is_clear=is_clear, shape="joined")
    passing = loops.passing(chain.kept)
    passing = passing[passing.statement != chain.statement[0]]
    is_clear &= int(_changes(passing.count_until(chain)).sum()) >= FEWEST_ROUNDS
    growth = Growth(chain.kept, len(chain), by_cell=False, is_clear=is_clear, shape="joined")
    return None if _loop_went_on(chain, passing) else growth


def _growing_rounds(blocks: History, rounds: Ints) -> int:
    """In how many `rounds` the live blocks were made, or 0 if their growth does not persist."""
    starts = _changes(rounds)
    round_of = np.cumsum(starts) - 1
    kept = np.unique(round_of[blocks.live])
    # NumPy's scalar operands are no queue, however long their thread was kept waiting.
    gone = ~blocks.live & (blocks.bytes >= min(SMALLEST_ARRAY, blocks.kept.bytes.min()))
    # A queue or a forward pass also has blocks of many rounds, but has freed some as old before.
    ages = np.searchsorted(blocks.allocated[starts], blocks.freed[gone]) - 1 - round_of[gone]
    longest = ages.max(initial=0)
    # Their length may vary, as with the size of a batch or of a solver's basis.
    if len(kept) <= max(FEWEST_ROUNDS - 1, longest + 1, 2 * longest - 2):
        return 0
    # A cache that has filled up: the statement ran on for long, and kept nothing more.
    settled = kept[kept <= round_of[-1] - longest]
    is_full = round_of[-1] - longest - settled[-1] > 2 * np.diff(settled).max(initial=1)
    return 0 if is_full else len(kept)


def _loop_went_on(grown: History, passing: History) -> bool:
    """Whether the same loop ran twice as long again without growing, as after filling a cache."""
    during = passing.between(grown).statement
    after = passing.statement[passing.count_until(grown)[-1] :]
    return bool(among(after, during).sum() > 2 * len(during))


def _replaces(kept: History, blocks: History) -> bool:
    """Whether older arrays went as these came, as when an optimiser updates each weight."""
    # What the first round used is freed during the second, so only the later half shows it.
    later = kept[len(kept) // 2 :]
    since, until = later.allocated[[0, -1]]
    is_older = blocks.allocated < max(kept.allocated[0], 0)
    went, came = blocks.bytes[is_older & (since < blocks.freed) & (blocks.freed < until)], later[1:]
    return bool(2 * len(went) >= len(came) and 2 * went.sum() >= came.bytes.sum())


def _may_set_up(kept: History, passing: History, loops: _Loops) -> bool:
    """Whether a loop that builds something, such as a model, would leave the same record."""
    blocks, steps = loops.blocks, passing.between(kept)
    # A layer's constructor and a step that makes its own input leave one record. Only a name tells
    # them apart, so it may lower a warning, and never removes the finding.
    builder = kept.call("builder")[-1]
    if builder >= 0 and (steps.call("builder") == builder).all():
        return True
    first_step = max(passing.count_until(kept)[0] - 1, 0)
    began = passing.allocated[first_step] if steps else kept.allocated[0]
    older = blocks[(blocks.allocated < max(began, 0)) & (blocks.freed >= began)]
    made = blocks.kept[among(blocks.kept.statement, loops.holding)].between(kept)
    # A call or a single statement leaves none of its temporaries to the next round.
    fresh = np.flatnonzero(np.maximum.accumulate(steps.freed)[:-1] < steps.allocated[1:]) + 1
    is_call = bool(len(fresh) and among(steps.call("top_call"), made.call("top_call")).all())
    # One for each older array, as an optimiser's state, or a bounded sum, as a pyramid's levels.
    mirrors = Counter(kept.bytes.tolist()) <= Counter(older.kept.bytes.tolist())
    if (mirrors and (is_call or np.ptp(kept.bytes))) or 2 * kept.bytes[0] > kept.bytes.sum():
        return True
    is_step = is_call and not among(steps.statement, loops.holding).all()
    if is_step or not _is_raw_material(steps, made, is_call):
        return False
    # Work has an input of its size that was there before, and does arithmetic.
    makers = np.union1d(loops.holding, steps.statement)
    inputs = older.bytes[~among(older.statement, makers[makers >= 0])]
    if is_call or not steps:
        starts = steps[fresh] if is_call else kept
        has_input = np.isin(starts.bytes, np.intersect1d(inputs, kept.bytes))
        return not (has_input & starts.is_computed(blocks)).all()
    if np.isin(steps.bytes, inputs).any() or kept.is_computed(blocks).any():
        return False
    # A conversion changes the size. In NumPy one that does not looks like any function of an array.
    is_bare = blocks.is_on_host and len(blocks.between(kept)) < 2 * len(kept)
    return is_bare or not np.isin(steps.bytes, kept.bytes).any()


def _is_raw_material(steps: History, made: History, is_call: bool) -> bool:
    """Whether there are few temporaries, and most are what was `made`, in one type or another."""
    may_widen = (is_call or made.is_on_host) and not made.call("in_library").any()
    is_raw = np.isin(steps.requested, np.outer(made.requested, np.exp2(range(-3 * may_widen, 4))))
    count = len(steps) - steps.call("in_library").sum() / 2
    are_few = count <= MOST_STEPS_TO_SET_UP * len(made) if is_call else len(steps) <= len(made)
    return bool(are_few and 2 * steps.bytes[is_raw].sum() >= steps.bytes.sum())


def _changes(values: Ints) -> Mask:
    return np.append(True, values[1:] != values[:-1])
