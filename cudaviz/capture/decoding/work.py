"""Pairs what the host asked for with what the GPU later says it ran."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudaviz.capture import _native
from cudaviz.capture._native import ActivityKind, CallKind
from cudaviz.capture.native import UNKNOWN
from cudaviz.trace.columns import Ints, Mask

Records: TypeAlias = NDArray[np.void]

# A call is journalled when it returns, which can be after its work is reported.
_ROUNDS_TO_AWAIT_A_CALL = 5
# Far more than CUDA's queues hold. Past these, the GPU's records are not coming.
_MAX_PENDING_LAUNCHES = 100_000
_MAX_PENDING_OTHERS = 20_000
# A graph launch or a batched copy is answered by many records, over time.
_ANSWERED_CALLS_KEPT = 4096


@dataclass(frozen=True)
class Work:
    """Calls and activities, side by side. Either may be blank where it never came."""

    calls: Records
    activities: Records
    reported: Mask

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, rows: Mask | Ints | slice) -> "Work":
        return Work(self.calls[rows], self.activities[rows], self.reported[rows])

    @property
    def is_kernel(self) -> Mask:
        return np.asarray(self.activities["kind"] == ActivityKind.kernel)

    @property
    def is_timed(self) -> Mask:
        return np.asarray(self.activities["end_ns"] > 0)


def join_work(*parts: Work) -> Work:
    filled = [part for part in parts if len(part)] or [unanswered(no_calls())]
    if len(filled) == 1:
        return filled[0]
    return Work(
        _joined(*(part.calls for part in filled)),
        _joined(*(part.activities for part in filled)),
        np.concatenate([part.reported for part in filled]),
    )


def no_calls() -> Records:
    return np.zeros(0, _native.CALL)


def unanswered(calls: Records) -> Work:
    """Launches that the GPU has said nothing of."""
    activities = np.zeros(len(calls), _native.ACTIVITY)
    activities["name"] = calls["name"]
    return Work(calls, activities, np.zeros(len(calls), bool))


def uncalled(activities: Records) -> Work:
    """Work that came from a call which the recorder does not listen to."""
    calls = np.zeros(len(activities), _native.CALL)
    for field in ("start_ns", "end_ns", "generation", "stream", "context", "thread", "device"):
        calls[field] = UNKNOWN
    return Work(calls, activities, np.ones(len(activities), bool))


class WorkJoiner:
    def __init__(self) -> None:
        self.pending = no_calls()
        self._answered = no_calls()
        self._early = [np.zeros(0, _native.ACTIVITY)] * _ROUNDS_TO_AWAIT_A_CALL

    def add(self, calls: Records, activities: Records) -> Work:
        """The work that is now complete."""
        pending = _joined(self.pending, _rows(calls, calls["kind"] <= CallKind.own_work))
        arrivals = [*self._early, activities]
        if not any(len(arrival) for arrival in arrivals):
            return self._keep_pending(pending)

        known = _joined(pending, self._answered)
        order = np.argsort(known["correlation"], kind="stable")
        correlations = known["correlation"][order]
        answered = np.zeros(len(known), bool)
        done, early = [], []
        for arrival in arrivals:
            _adopt_conditional_bodies(arrival, known)
            found, rows = _look_up(correlations, arrival["correlation"])
            answered[order[rows]] = True
            matched = _rows(known, order[rows])
            done.append(Work(matched, _rows(arrival, found), np.ones(len(rows), bool)))
            early.append(_rows(arrival, ~found))
        self._early = early[1:]

        answered = answered[: len(pending)]
        lasting = _rows(pending, answered & (pending["kind"] != CallKind.launch))
        self._answered = _joined(self._answered, lasting)[-_ANSWERED_CALLS_KEPT:]
        work = join_work(*done, uncalled(early[0]), self._keep_pending(_rows(pending, ~answered)))
        own = work.calls["kind"] == CallKind.own_work
        return work[~own] if own.any() else work

    def outstanding(self) -> Work:
        """What is still waiting for its other half, as far as it is known."""
        launches = self.pending[self.pending["kind"] == CallKind.launch]
        return join_work(unanswered(launches), *map(uncalled, self._early))

    def _keep_pending(self, pending: Records) -> Work:
        """Returns the launches that it gives up on."""
        is_launch = pending["kind"] == CallKind.launch
        excess = np.zeros(len(pending), bool)
        excess[np.flatnonzero(is_launch)[:-_MAX_PENDING_LAUNCHES]] = True
        excess[np.flatnonzero(~is_launch)[:-_MAX_PENDING_OTHERS]] = True
        self.pending = _rows(pending, ~excess)
        return unanswered(_rows(pending, excess & is_launch))


def _adopt_conditional_bodies(activities: Records, calls: Records) -> None:
    """The GPU launches these itself, so CUPTI ties them to no call. Take the latest graph launch."""
    orphans = np.flatnonzero((activities["correlation"] == 0) & (activities["graph"] != 0))
    if not len(orphans):
        return
    launches = np.sort(calls[calls["kind"] == CallKind.graph_launch], order="start_ns")
    latest = np.searchsorted(launches["start_ns"], activities["start_ns"][orphans]) - 1
    activities["correlation"][orphans[latest >= 0]] = launches["correlation"][latest[latest >= 0]]


def _look_up(ordered: NDArray[np.uint32], wanted: NDArray[np.uint32]) -> tuple[Mask, Ints]:
    """Which of `wanted` are in `ordered`, and where those are."""
    rows = np.searchsorted(ordered, wanted)
    found = rows < len(ordered)
    found[found] = ordered[rows[found]] == wanted[found]
    return found, rows[found]


# NumPy copies structured arrays field by field. As plain bytes they move many times quicker.
def _as_bytes(records: Records) -> Records:
    return records.view(np.dtype((np.void, records.itemsize)))


def _rows(records: Records, rows: Mask | Ints) -> Records:
    return _as_bytes(records)[rows].view(records.dtype)


def _joined(*parts: Records) -> Records:
    return np.concatenate([_as_bytes(part) for part in parts]).view(parts[0].dtype)
