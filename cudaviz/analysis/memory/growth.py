"""The statements whose live bytes grow, round after round, and whether that is of any use.

A round is a run of a cell, or a turn of a loop, which shows in the arrays that it makes and frees.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from cudaviz.analysis.memory.histories import History, among
from cudaviz.analysis.memory.uses import Uses
from cudaviz.analysis.memory.work_on_blocks import WorkOnBlocks
from cudaviz.trace.arrays import SMALLEST_OPERAND
from cudaviz.trace.columns import Ints, Mask, ints
from cudaviz.trace.pools import DEVICE

FEWEST_ROUNDS = 3
# Smaller blocks are scalars, which come and go in any code and so show no loop.
SMALLEST_ARRAY = 1024


class Growth(NamedTuple):
    # The blocks that stayed, and in how many rounds they came about.
    kept: History
    rounds: int
    by_cell: bool
    # False where the program may be setting something up.
    is_clear: bool
    # "joined" is one array, which each round replaces with a longer one.
    shape: Literal["blocks", "joined", "librarys"] = "blocks"
    # Whether the trace shows that nothing has used them since.
    is_unused: bool = False


def growths(blocks: History, work: WorkOnBlocks, smallest_bytes: int) -> Iterator[Growth]:
    """Among one process's blocks in one kind of memory."""
    totals = np.bincount(blocks.kept.statement + 1, blocks.kept.bytes)[1:]
    suspects = blocks[among(blocks.statement, np.flatnonzero(totals >= smallest_bytes))]
    order, loops = np.argsort(suspects.statement, kind="stable"), _Loops(blocks, work)
    starts = np.flatnonzero(np.diff(suspects.statement[order], prepend=-1))
    for part in np.split(order, starts)[1:]:
        own = suspects[part]
        growth = _of_many_blocks(own, loops) or _of_one_array(own, loops)
        if not growth and (latest := own.cell_runs() == own[-1:].cell_runs()).sum() < len(own):
            # An array that starts anew with each run of its cell outgrows none of an earlier run.
            growth = _of_one_array(own[latest], loops)
        if not growth or (kept := growth.kept).bytes.sum() < smallest_bytes:
            continue
        # A call's last block is its result. What else stays is the library's, such as an FFT plan.
        is_librarys = kept.call("in_library").all() and kept.positions[-1] != own.positions[-1]
        is_librarys &= bool(kept.column("workspace").all())
        yield growth._replace(is_clear=False, shape="librarys") if is_librarys else growth


class _Loops:
    """What went on around a statement."""

    def __init__(self, blocks: History, work: WorkOnBlocks, first_row: int = 0) -> None:
        self.blocks, self.work, self.uses = blocks, work, work.uses
        self._first_row = first_row
        self._passing = dict[bytes, History]()
        self._latest_since: tuple[int, _Loops] | None = None
        statements, counts = np.unique(blocks.kept.statement, return_counts=True)
        # The statements that hold many blocks.
        self.holding = statements[counts >= FEWEST_ROUNDS]

    def since(self, kept: History) -> "_Loops":
        """As if no cell had run before the one that began `kept`, but for the arrays it was given.

        So a loop gets one verdict, in its first run and its later ones, with or without the rest
        of the notebook in the trace.
        """
        blocks, run = self.blocks, int(kept.cell_runs().min())
        if run <= 0:
            return self
        if self._latest_since is None or self._latest_since[0] != run:
            is_new = blocks.cell_runs() >= run
            is_replaced = ~blocks.live & among(blocks.statement, blocks.statement[is_new])
            first_row = max(int(blocks.allocated[is_new].min()), 0)
            is_given = (blocks.freed >= first_row) & ~is_replaced
            self._latest_since = run, _Loops(blocks[is_new | is_given], self.work, first_row)
        return self._latest_since[1]

    def passing(self, kept: History) -> History:
        """The arrays that come and go, and so mark the rounds of the loop around `kept`."""
        # A pool of workers deals the rounds out among its threads.
        blocks, threads = self.blocks, np.unique(kept.column("thread"))
        if (key := threads.tobytes()) not in self._passing:
            # The last one or two of a statement's may still be there.
            is_array = blocks.bytes >= SMALLEST_ARRAY
            goes = among(blocks.statement, blocks.statement[is_array & ~blocks.live])
            goes &= ~among(blocks.statement, self.holding)
            passing = blocks[(goes | ~blocks.live) & is_array]
            self._passing[key] = passing[np.isin(passing.column("thread"), threads)]
        return self._passing[key]

    def older(self, kept: History, passing: History) -> History:
        """The arrays that were there as the first round began."""
        first = passing.count_until(kept)[0] - 1
        began = max(kept.allocated[0] if first < 0 else passing.allocated[first], self._first_row)
        blocks = self.blocks
        older = blocks[(blocks.allocated < began) & (blocks.freed >= began)]
        # The baseline may also have what came after the first of `kept`.
        if kept.allocated[0] < 0 and (first_ns := kept[:1].column("time_ns")[0]) > 0:
            older = older[older.column("time_ns") <= first_ns]
        return older[(older.statement != kept.statement[0]) & (older.bytes >= SMALLEST_ARRAY)]


def _of_many_blocks(own: History, loops: _Loops) -> Growth | None:
    # A statement may reach many places: a model's activations live their own lives, and a library
    # makes its workspace once.
    paths, counts = np.unique(own.kept.call("path"), return_counts=True)
    if counts[counts > 1].sum() < FEWEST_ROUNDS:
        return None
    alike = own[among(own.call("path"), paths[counts > 1])]
    kept, uses = alike.kept, loops.uses
    has_uses = bool(
        uses.is_recorded[kept.positions[0]] and (uses.last_ns[kept.positions] >= 0).any()
    )
    # Small blocks have no uses, and a layer keeps a few beside its activations.
    small_bytes = kept.bytes[kept.bytes < SMALLEST_OPERAND].sum()
    has_uses &= kept.memory == DEVICE and bool(8 * small_bytes < kept.bytes.sum())
    if has_uses and _is_used_again(kept, loops.work.last_use_ns(kept.positions)):
        return None
    is_unused = has_uses and not _is_used_again(kept, uses.last_ns[kept.positions])
    # What can be reached unseen may be in use.
    is_seen = not uses.is_exposed[kept.positions].all()
    if rounds := _growing_rounds(alike, alike.cell_runs()):
        return Growth(kept, rounds, by_cell=True, is_clear=is_seen, is_unused=is_unused and is_seen)
    loops, own, alike = loops.since(kept), _since(own, kept), _since(alike, kept)
    passing = loops.passing(kept)
    # One round may take a statement many temporaries, so its own mark rounds only if no others do.
    choices = passing[~among(passing.statement, loops.holding)], passing, own[~own.live]
    for marks in (*choices, alike) if has_uses else choices:
        if _changes(marks.count_until(alike)).sum() >= FEWEST_ROUNDS:
            break
    rounds = _growing_rounds(alike, marks.count_until(alike))
    if not rounds or (not has_uses and _loop_went_on(kept, marks)):
        return None
    # A call into a model frees arrays between its layers, which mark no rounds.
    rounds = min(rounds, max(int(np.median(counts[counts > 1])), FEWEST_ROUNDS))
    older, steps = loops.older(kept, passing), passing.between(kept)
    if has_uses:
        read_in = _rounds_reading(older, kept, marks, uses)
        # A forward pass has weights for each layer, and a conversion an array for each result.
        if 2 * (read_in == 1).sum() >= rounds and _reads_in_turn(older[read_in == 1], kept, uses):
            return None
        is_clear = read_in.any() or not _only_makes(kept, steps, loops)
    else:
        has_input = bool(np.isin(_kinds(kept), _kinds(older)).any())
        is_clear = not _matches(older, kept) and (has_input or not _only_makes(kept, steps, loops))
    # Ever smaller arrays, as the levels of a pyramid, have a bound.
    is_bounded = 2 * kept.bytes[0] > kept.bytes.sum()
    is_clear = bool(is_clear and is_seen and not is_bounded)
    return Growth(kept, rounds, False, is_clear, is_unused=is_unused and is_seen)


def _since(own: History, kept: History) -> History:
    """Without what earlier runs of a cell made, unless `kept` pushed it out, as in a queue."""
    if (run := kept.cell_runs().min()) <= 0:
        return own
    is_pushed_out = (kept.allocated[0] < own.freed) & (own.freed < kept.allocated[-1])
    return own[(own.cell_runs() >= run) | is_pushed_out]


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
    is_copied = loops.uses.last_ns[chain.positions[:-1]] >= chain.column("time_ns")[1:]
    is_clear = bool(is_join or is_copied.all())
    if (runs := int(_changes(chain.cell_runs()).sum())) >= FEWEST_ROUNDS:
        return Growth(chain.kept, runs, by_cell=True, is_clear=is_clear, shape="joined")
    passing = loops.since(chain).passing(chain.kept)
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
    # Nor is a library's workspace, which it may free as the loop ends.
    has_shape = blocks.labels("shape") >= 0
    if has_shape[blocks.live].any():
        gone &= has_shape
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


def _is_used_again(kept: History, last_ns: Ints) -> bool:
    """Whether most of the older half was used once the newest was there."""
    sizes = kept.bytes[: len(kept) // 2]
    is_used = last_ns[: len(sizes)] >= kept[-1:].column("time_ns")[0]
    return bool(2 * sizes[is_used].sum() > sizes.sum())


def _rounds_reading(older: History, kept: History, marks: History, uses: Uses) -> Ints:
    """In how many rounds between the first and the last of `kept` each older array was used."""
    times, ends = ints(uses.operands, "time_ns"), kept.column("time_ns")
    ends = ends[_changes(marks.count_until(kept))]
    rows = np.isin(uses.block, older.positions) & (ends[0] < times) & (times <= ends[-1])
    pairs = np.unique([uses.block[rows], np.searchsorted(ends, times[rows])], axis=1)
    return np.bincount(np.searchsorted(older.positions, pairs[0]), minlength=len(older))


def _reads_in_turn(older: History, kept: History, uses: Uses) -> bool:
    """Whether these were not all used in the first rounds, as a loop's first inputs are."""
    return bool(uses.last_ns[older.positions].max() > kept.column("time_ns")[len(kept) // 2])


def _matches(older: History, kept: History) -> bool:
    """Whether there is one for each of a set of older arrays, as in an optimiser's state."""
    has_their_sizes = Counter(kept.bytes.tolist()) <= Counter(older.bytes.tolist())
    counts = np.unique(older.statement, return_counts=True)[1]
    return bool(len(kept) in counts or (has_their_sizes and np.ptp(kept.bytes)))


def _kinds(blocks: History) -> Ints:
    """Equal for arrays of one shape, or where that is unknown, of one size."""
    shapes = blocks.labels("shape")
    return np.where(shapes < 0, -blocks.bytes, shapes)


def _only_makes(kept: History, steps: History, loops: _Loops) -> bool:
    """Whether the loop does nothing but draw, or load and convert, what it keeps."""
    # The steps of the rounds before the trace are unknown.
    if len(seen := kept[kept.allocated >= 0]) > 1:
        kept, steps = seen, steps.between(seen)
    others = steps[~among(steps.statement, loops.holding)]
    if len(others) != len(steps) or len(others) != len(kept) - 1:
        return not others
    results = kept[1:]
    if np.isin(results.stacks, loops.work.computing_stacks).any():
        return False
    if (results.labels("shape") < 0).any():
        return bool(np.isin(others.requested / results.requested, (2, 4, 8)).all())
    is_other_type = others.labels("dtype") != results.labels("dtype")
    return bool((is_other_type & (_kinds(others) == _kinds(results))).all())


def _changes(values: Ints) -> Mask:
    return np.append(True, values[1:] != values[:-1])
