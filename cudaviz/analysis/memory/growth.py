"""The statements whose live bytes grow, round after round.

A round is a run of a cell, or a turn of a loop, which shows in the arrays that it makes and frees.
Growth counts while it persists. It is clear unless the loop may be setting something up.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.once import computed_once
from cudaviz.trace.columns import Ints, Mask, ints, is_label, label_codes
from cudaviz.trace.lines import same_lines
from cudaviz.trace.pools import DEVICE, HOST, PINNED
from cudaviz.trace.tables import Tables

# CuPy's FFT code, with or without its folder, and the libraries' functions that join arrays.
_FFT_FILE = re.compile(r"(^|/)_fft\.py( \(\d+\))?$")
_JOINING = ("concatenate", "append", "vstack", "hstack", "dstack")
# The kernels with which CuPy and PyTorch convert an array.
_COPYING = re.compile(r"^cupy_copy|at::native::(direct_)?copy_")
_BUILDER = re.compile(r"_*(post_)?(init|initiali[sz]e|build|setup|reset_parameters)(_|$)")
_LARGEST_SCALAR = 16
FEWEST_ROUNDS = 3
# Smaller blocks are scalars, which come and go in any code and so show no loop.
SMALLEST_ARRAY = 1024
# To draw, scale and convert an array takes no more temporaries. A library's own count half.
MOST_STEPS_TO_SET_UP = 5


class _Call(NamedTuple):
    """Numbers that are equal for stacks that are alike in one way, and -1 where none applies."""

    # The same lines in all frames, in the user's frames, and in the innermost of those.
    path: int = -1
    statement: int = -1
    line: int = -1
    # The same outermost line of the user's, and the same function of theirs that it calls.
    top_call: int = -1
    # The outermost call that, by its name, builds something.
    builder: int = -1
    # The file of the cell that is running, which some shells name anew for each run.
    cell_file: int = -1
    # What the frames are below the user's line.
    in_library: bool = False
    in_join: bool = False
    in_fft: bool = False


def _calls_of(tables: Tables) -> Ints:
    """A `_Call` for each stack id. The last is for an unknown stack."""
    same, cells = same_lines(tables), set(tables.stored("files")["file"].to_pylist())
    calls, numbers = dict[int, _Call](), dict[object, int]()

    def number(*key: object) -> int:
        return numbers.setdefault(key, len(numbers))

    # Callers are interned before their callees.
    for frame in tables.stored("stacks").sort_by("id").to_pylist():
        call, file, function = calls.get(frame["parent"], _Call()), frame["file"], frame["function"]
        line = number(same.get((file, frame["line"]), (file, frame["line"])))
        if frame["site"] != frame["id"]:
            call = call._replace(in_library=True, in_join=call.in_join or function in _JOINING)
            call = call._replace(in_fft=bool(_FFT_FILE.search(file or "")))
        # What called a cell, or the user's code at all, is no part of the statement.
        elif file in cells and (function or "").startswith(("<module>", "<cell line: ")):
            call = _Call(-1, line, line, line, cell_file=number(file))
        elif call.line < 0:
            call = _Call(-1, line, line, line)
        else:
            top = number(call.line, function) if call.statement == call.line else call.top_call
            # A library that calls the user's code, as multiprocessing does, builds none of it.
            builder = -1 if call.in_library else call.builder
            call = _Call(
                call.path, number(call.statement, line), line, top, builder, call.cell_file
            )
        if call.builder < 0 and _BUILDER.match(function or ""):
            call = call._replace(builder=number("builder", call.path, function))
        calls[frame["id"]] = call._replace(path=number("path", call.path, line))
    by_id = np.full((max(calls, default=0) + 2, len(_Call._fields)), _Call(), np.int64)
    by_id[list(calls)] = np.reshape(list(calls.values()), (-1, len(_Call._fields)))
    return by_id


@dataclass(frozen=True)
class History:
    """Some of `lifetimes`, oldest first, as things stood once `row` allocator rows had happened.

    Columns are read when first needed: most statements are cleared by a look at two of them.
    """

    lifetimes: Lifetimes
    calls: Ints
    row: int
    memory: str
    positions: Ints

    @property
    def is_on_host(self) -> bool:
        return self.memory == HOST

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Mask | Ints | slice) -> "History":
        return replace(self, positions=self.positions[chosen])

    @computed_once
    def bytes(self) -> Ints:
        return self.lifetimes.columns.bytes[self.positions]

    @computed_once
    def allocated(self) -> Ints:
        """All of the baseline is at -1: a snapshot orders it by address, not by age."""
        return np.maximum(self.lifetimes.columns.allocated[self.positions], -1)

    @computed_once
    def freed(self) -> Ints:
        return self.lifetimes.columns.freed[self.positions]

    @computed_once
    def live(self) -> Mask:
        return self.freed >= self.row

    @computed_once
    def kept(self) -> "History":
        return self[self.live]

    @computed_once
    def requested(self) -> Ints:
        """The bytes before the pool rounded them up, where that is known."""
        requested = self.column("requested_bytes")
        return np.where(requested > 0, requested, self.bytes)

    @computed_once
    def stacks(self) -> Ints:
        return self.column("stack_id")

    @computed_once
    def statement(self) -> Ints:
        return self.call("statement")

    def call(self, field: str) -> Ints:
        """A field of `_Call` for each block."""
        by_stack: Ints = self.calls[:, _Call._fields.index(field)]
        return by_stack[np.minimum(self.stacks, len(by_stack) - 1)]

    def column(self, name: str) -> Ints:
        return self.lifetimes.column(name, self.positions)

    def count_until(self, others: "History") -> Ints:
        """How many of these had been made once each of `others` was."""
        return np.searchsorted(self.allocated, others.allocated, side="right")

    def between(self, others: "History") -> "History":
        """Those made after the first of `others`, up to the last."""
        return self[slice(*self.count_until(others)[[0, -1]])]

    def is_computed(self, all_blocks: "History") -> Mask:
        """Which came of the user's arithmetic: it launches a kernel, or in NumPy makes a scalar."""
        if self.is_on_host:
            # One that is still there: a random draw has two, for its parameters.
            before = (all_blocks[(all_blocks.count_until(self) - n).clip(0)] for n in (2, 3))
            computed: Mask = np.logical_xor(*(self._has_operand(each) for each in before))
        else:
            launches = self.lifetimes.tables.stored("launches")
            copying = filter(_COPYING.search, label_codes(launches, "kernel")[1])
            stacks = ints(launches, "stack_id", -1)[~is_label(launches, "kernel", *copying)]
            computed = among(self.stacks, stacks)
        return computed & np.logical_not(self.call("in_library"))

    def _has_operand(self, scalars: "History") -> Mask:
        is_own: Mask = (scalars.stacks == self.stacks) & (scalars.freed > self.allocated)
        return is_own & (scalars.bytes <= _LARGEST_SCALAR)

    def cell_runs(self) -> Ints:
        """A number that changes whenever another run of a cell begins."""
        ranges = self.lifetimes.tables.stored("ranges")
        starts = np.sort(ints(ranges, "start_ns")[is_label(ranges, "kind", "cell")])
        run = np.searchsorted(starts, self.column("time_ns"), side="right")
        # Without ranges, or where they were dropped, a new file name still shows a new run.
        return np.where(run > 0, run, -2 - self.call("cell_file"))


def histories(lifetimes: Lifetimes, row: int, smallest_bytes: int) -> Iterator[History]:
    """One for each process and kind of memory, unless less than `smallest_bytes` is live."""
    tables, columns, live = lifetimes.tables, lifetimes.columns, lifetimes.live_before(row)
    if columns.bytes[live].sum() < smallest_bytes:
        return
    calls, followed = _calls_of(tables), (columns.allocated < row) & lifetimes.has_address()
    for memory in (DEVICE, HOST, PINNED):
        chosen = followed & lifetimes.in_pools(lifetimes.pools.arrays(memory))
        blocks = History(lifetimes, calls, row, memory, np.flatnonzero(chosen))
        processes = np.unique(blocks.kept.column("process"))
        is_alone = tables.stored("processes").num_rows <= 1 and len(processes) == 1
        for process in processes:
            yield blocks if is_alone else blocks[blocks.column("process") == process]


def among(numbers: Ints, chosen: Ints) -> Mask:
    """`np.isin` for small numbers from -1 up, which is several times quicker."""
    table = np.zeros(max(numbers.max(initial=0), chosen.max(initial=0)) + 2, dtype=bool)
    table[chosen] = True
    return table[numbers]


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
