"""Questions about time, asked of many streams or threads at once without a loop over them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz.trace.columns import Ints
from cudaviz.trace.intervals import union

_SCATTER = 0x2545F4914F6CDD1D
_PAIRS_AT_ONCE = 2**20


def within(process: Ints, ids: Ints) -> Ints:
    """One number for an id that is unique only within its process."""
    return process * _SCATTER + ids if process.any() else ids


def sums(groups: Ints, values: Ints, size: int) -> Ints:
    """The exact total of `values` in each of `size` groups."""
    totals = np.zeros(size, np.int64)
    np.add.at(totals, groups, values)
    return totals


def largest(groups: Ints, values: Ints, size: int) -> Ints:
    """Where in `values` each group has its largest, or -1 if it has none."""
    best = np.full(size, np.iinfo(np.int64).min)
    np.maximum.at(best, groups, values)
    (winners,) = np.nonzero(values == best[groups])
    where = np.full(size, -1)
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
        stop = max(int(np.searchsorted(ends, done + _PAIRS_AT_ONCE)), begin + 1)
        owners = np.repeat(np.arange(begin, stop), counts[begin:stop])
        yield owners, np.arange(done, ends[stop - 1]) - ends[owners] + lasts[owners]
        begin = stop


class _Axis:
    """The groups' stretches of time laid end to end, so that one search serves them all."""

    def __init__(self, groups: Ints, earliest: Ints, latest: Ints) -> None:
        alike = not len(groups) or groups.min() == groups.max()
        self._groups = pd.Index(groups[:1] if alike else pd.unique(groups))
        self._low = int(earliest.min()) - 1 if len(groups) else 0
        self._high = int(latest.max()) + 1 if len(groups) else 0
        # Only a long recording of very many streams has to give up its last bits.
        room = (self._high - self._low + 1) * (len(self._groups) + 1)
        self._shift = max(room.bit_length() - 62, 0)
        self._stride = ((self._high - self._low) >> self._shift) + 1

    def _key(self, groups: Ints, times: Ints) -> Ints:
        keys: Ints = np.clip(times, self._low, self._high)
        keys -= self._low
        if self._shift:
            keys >>= self._shift
        if len(self._groups) != 1 or (groups != self._groups[0]).any():
            # A group that was never seen lands before all the others.
            keys += self._groups.get_indexer(pd.Index(groups)) * self._stride
        return keys


class Ordering(_Axis):
    """Events in order of group, then time. `order` holds their indices."""

    def __init__(self, groups: Ints, times: Ints) -> None:
        super().__init__(groups, times, times)
        keys = self._key(groups, times)
        self.order: Ints = np.argsort(keys, kind="stable")
        self._keys = keys[self.order]
        self._members = groups

    def count_until(self, groups: Ints, times: Ints) -> Ints:
        """The position in `order` just past each group's events at or before each time."""
        return np.searchsorted(self._keys, self._key(groups, times), side="right")

    def last_until(self, groups: Ints, times: Ints) -> Ints:
        """The group's latest event at or before each time, or -1."""
        return self._at(self.count_until(groups, times) - 1, groups)

    def first_after(self, groups: Ints, times: Ints) -> Ints:
        """The group's earliest event after each time, or -1."""
        return self._at(self.count_until(groups, times), groups)

    def previous(self) -> Ints:
        """For each event, the one before it in its group, or -1."""
        members = self._members[self.order]
        before = np.full(len(members), -1)
        before[self.order[1:]] = np.where(members[1:] == members[:-1], self.order[:-1], -1)
        return before

    def _at(self, positions: Ints, groups: Ints) -> Ints:
        if not len(self.order):
            return np.full(len(positions), -1)
        events = self.order.take(positions, mode="clip")
        inside = (positions >= 0) & (positions < len(self.order))
        return np.where(inside & (self._members[events] == groups), events, -1)


class Coverage(_Axis):
    """The time that each group's spans cover, with overlaps counted once."""

    def __init__(self, groups: Ints, starts: Ints, ends: Ints) -> None:
        super().__init__(groups, starts, ends)
        starts, ends = union(self._key(groups, starts), self._key(groups, ends))
        self._starts = starts
        self._ends = np.append(np.iinfo(np.int64).min // 2, ends)
        self._totals = np.append(0, np.cumsum(ends - starts))

    def between(self, groups: Ints, starts: Ints, ends: Ints) -> Ints:
        """How much of each span is covered."""
        return np.maximum(self._until(groups, ends) - self._until(groups, starts), 0) << self._shift

    def _until(self, groups: Ints, times: Ints) -> Ints:
        keys = self._key(groups, times)
        begun = np.searchsorted(self._starts, keys, side="right")
        return self._totals[begun] - np.maximum(self._ends[begun] - keys, 0)
