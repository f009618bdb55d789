"""Questions about time, asked of many streams or threads at once without a loop over them.

On millions of events, touching fresh memory costs more than the arithmetic. So work is done in
blocks, and a column that holds one value is a `constant`, which takes no memory.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.trace.columns import Ints, Mask, ints

_SCATTER = 0x2545F4914F6CDD1D
_BLOCK = 2**16


def constant(value: int, length: int) -> Ints:
    return np.broadcast_to(np.int64(value), length)


def is_constant(values: Ints) -> bool:
    if not len(values) or values.strides == (0,):
        return True
    return bool(values[0] == values[-1] and values.min() == values.max())


def compact(rows: pa.Table, column: str, null: int = 0) -> Ints:
    """An integer column, as a constant if it is one. It may be read-only."""
    values = rows[column]
    if values.null_count == len(values):
        return constant(null, len(values))
    if not values.null_count and is_constant(plain := values.to_numpy()):
        return constant(plain[0], len(values))
    return ints(rows, column, null)


def pick(values: Ints, indices: Ints) -> Ints:
    """`values[indices]`, with a constant kept as one."""
    if len(values) and values.strides == (0,):
        return constant(values[0], len(indices))
    return values[indices]


def joined(*parts: Ints) -> Ints:
    """The parts end to end, without a copy where that can be helped."""
    filled = [part for part in parts if len(part)] or [parts[0]]
    if len(filled) == 1:
        return filled[0]
    if all(part.strides == (0,) and part[0] == filled[0][0] for part in filled):
        return constant(filled[0][0], sum(map(len, filled)))
    return np.concatenate(filled)


def blocks(length: int) -> Iterator[slice]:
    return (slice(first, min(first + _BLOCK, length)) for first in range(0, length, _BLOCK))


def in_blocks(function: Callable[..., Ints], *columns: Ints) -> Ints:
    """`function(*columns)` for one that works row by row, without its full-length temporaries."""
    result = np.empty(len(columns[0]), np.int64)
    for block in blocks(len(result)):
        result[block] = function(*(column[block] for column in columns))
    return result


def within(outer: Ints, ids: Ints) -> Ints:
    """One number for an id that is unique only within something else, such as its process."""
    if not len(ids) or (is_constant(outer) and outer[0] == 0):
        return ids
    return in_blocks(lambda a, b: a * _SCATTER + b, outer, ids)


def numbered(values: Ints) -> tuple[Ints, Ints]:
    """Each value's place among the distinct ones, and those."""
    if is_constant(values):
        return constant(0, len(values)), values[:1]
    codes, distinct = pd.factorize(values)
    return codes, distinct


def for_each_value(values: Ints, test: Callable[[int], bool]) -> Mask:
    """`test` of every value, called once for each distinct one."""
    codes, distinct = numbered(values)
    return np.array([test(int(value)) for value in distinct], np.bool_)[codes]


def sums(groups: Ints, values: Ints, size: int) -> Ints:
    """The exact total of `values` in each of `size` groups."""
    if size == 1:
        return np.array([values.sum(dtype=np.int64)])
    totals = np.zeros(size, np.int64)
    np.add.at(totals, groups, values)
    return totals


def largest(groups: Ints, values: Ints, size: int) -> Ints:
    """Where in `values` each group has its largest, or -1 if it has none."""
    if size == 1 and len(values):
        return np.array([len(values) - 1 - values[::-1].argmax()])
    best = np.full(size, np.iinfo(np.int64).min)
    np.maximum.at(best, groups, values)
    where = np.full(size, -1)
    for block in blocks(len(groups)):
        winners = np.flatnonzero(values[block] == best[groups[block]]) + block.start
        where[groups[winners]] = winners
    return where


def reach_in_order(groups: Ints, starts: Ints, ends: Ints) -> Ints:
    """For spans in order of group and start, the latest end before each, or else its own start."""
    follows = groups[1:] == groups[:-1]
    if follows.all():
        reach = np.maximum.accumulate(ends)
    else:
        reach = pd.Series(ends).groupby(groups, sort=False).cummax().to_numpy()
    before = starts.copy()
    np.copyto(before[1:], reach[:-1], where=follows)
    return before


def pairs(firsts: Ints, lasts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Every (i, j) with `firsts[i] <= j < lasts[i]`, in batches that never split an i."""
    counts = np.maximum(lasts - firsts, 0)
    ends = np.cumsum(counts)
    begin = 0
    while begin < len(counts):
        done = ends[begin] - counts[begin]
        stop = max(int(np.searchsorted(ends, done + _BLOCK)), begin + 1)
        owners = np.repeat(np.arange(begin, stop), counts[begin:stop])
        if len(owners):
            yield owners, np.arange(done, ends[stop - 1]) - ends[owners] + lasts[owners]
        begin = stop


def _search(keys: Ints, sought: Ints) -> Ints:
    """`searchsorted` from the right, in only the stretch of `keys` that `sought` can fall in."""
    first, last = np.searchsorted(keys, [sought.min(), sought.max()], side="right")
    if first == last:
        return constant(first, len(sought))
    found: Ints = np.searchsorted(keys[first:last], sought, side="right") + first
    return found


class _Axis:
    """The groups' stretches of time laid end to end, so that one search serves them all."""

    def __init__(self, groups: Ints, earliest: Ints, latest: Ints) -> None:
        self._groups = pd.Index(groups[:1] if is_constant(groups) else pd.unique(groups))
        self._low = int(earliest.min()) - 1 if len(groups) else 0
        self._high = int(latest.max()) + 1 if len(groups) else 0
        # Only a long recording of very many streams has to give up its last bits.
        room = (self._high - self._low + 1) * (len(self._groups) + 1)
        self._shift = max(room.bit_length() - 62, 0)
        self._stride = ((self._high - self._low) >> self._shift) + 1

    def _key(self, groups: Ints, times: Ints) -> Ints:
        keys: Ints = np.maximum(times, self._low)
        np.minimum(keys, self._high, out=keys)
        keys -= self._low
        if self._shift:
            keys >>= self._shift
        # A group that was never seen has the index -1, and lands before all the others.
        distinct = groups[:1] if is_constant(groups) else groups
        keys += self._groups.get_indexer(pd.Index(distinct, copy=False)) * self._stride
        return keys


class TimeIndex(_Axis):
    """Events in order of group, then time."""

    def __init__(self, groups: Ints, times: Ints) -> None:
        super().__init__(groups, times, times)
        self._members = groups
        self._keys = in_blocks(self._key, groups, times)
        self._order = None
        if (self._keys[1:] < self._keys[:-1]).any():
            self._order = np.argsort(self._keys, kind="stable")
            self._keys = self._keys[self._order]

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def order(self) -> Ints:
        """The events' indices."""
        return np.arange(len(self)) if self._order is None else self._order

    def events_at(self, positions: Ints) -> Ints:
        return positions if self._order is None else self._order[positions]

    def arranged(self, values: Ints) -> Ints:
        """A value for each event, in the events' order."""
        return values if self._order is None else pick(values, self._order)

    def count_until(self, groups: Ints, times: Ints) -> Ints:
        """The position just past each group's events at or before each time."""
        return in_blocks(self._count_until, groups, times)

    def last_until(self, groups: Ints, times: Ints) -> Ints:
        """The group's latest event at or before each time, or -1."""
        return in_blocks(lambda g, t: self._at(self._count_until(g, t) - 1, g), groups, times)

    def first_after(self, groups: Ints, times: Ints) -> Ints:
        """The group's earliest event after each time, or -1."""
        return in_blocks(lambda g, t: self._at(self._count_until(g, t), g), groups, times)

    def previous(self) -> Ints:
        """For each event, the one before it in its group, or -1."""
        previous = np.empty(len(self), np.int64)
        for block in blocks(len(self)):
            positions = np.arange(block.start, block.stop)
            events = self.events_at(positions)
            previous[events] = self._at(positions - 1, self._members[events])
        return previous

    def _count_until(self, groups: Ints, times: Ints) -> Ints:
        return _search(self._keys, self._key(groups, times))

    def _at(self, positions: Ints, groups: Ints) -> Ints:
        if not len(self):
            return constant(-1, len(positions))
        inside = positions.clip(0, len(self) - 1)
        events = self.events_at(inside)
        return np.where((inside == positions) & (self._members[events] == groups), events, -1)


class Coverage(_Axis):
    """The time that each group's spans cover, with overlaps counted once."""

    def __init__(self, groups: Ints, starts: Ints, ends: Ints) -> None:
        index = TimeIndex(groups, starts)
        super().__init__(groups, starts, ends)
        # Each span is cut to what it adds to those before it, so that none overlap.
        self._starts = np.empty(len(groups), np.int64)
        self._totals = np.zeros(len(groups) + 1, np.int64)
        reach = 0
        for block in blocks(len(groups)):
            spans = index.events_at(np.arange(block.start, block.stop))
            owners = pick(groups, spans)
            reaches = np.maximum.accumulate(np.append(reach, self._key(owners, ends[spans])))
            self._starts[block] = np.maximum(self._key(owners, starts[spans]), reaches[:-1])
            self._totals[1:][block] = np.maximum(reaches[1:] - self._starts[block], 0)
            reach = reaches[-1]
        np.cumsum(self._totals, out=self._totals)

    def between(self, groups: Ints, starts: Ints, ends: Ints) -> Ints:
        """How much of each span is covered."""
        if not len(self._starts):
            return constant(0, len(groups))
        return in_blocks(self._between, groups, starts, ends)

    def _between(self, groups: Ints, starts: Ints, ends: Ints) -> Ints:
        covered: Ints = np.maximum(self._until(groups, ends) - self._until(groups, starts), 0)
        return covered << self._shift

    def _until(self, groups: Ints, times: Ints) -> Ints:
        keys = self._key(groups, times)
        latest = np.maximum(_search(self._starts, keys) - 1, 0)
        before, after = self._totals[latest], self._totals[latest + 1]
        total: Ints = np.clip(before + keys - self._starts[latest], before, after)
        return total
