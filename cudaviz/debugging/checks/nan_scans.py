"""The scans around one operation, and what they say of where a NaN or an infinity began."""

import cmath
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.driver import cuda
from cudaviz.debugging.checks import nan_words
from cudaviz.debugging.checks.cupy_calls import called_in_cupy
from cudaviz.debugging.checks.nan_words import INFINITY, NAN, Made
from cudaviz.debugging.checks.operations import overlap
from cudaviz.debugging.checks.probes import MOST_INPUTS, Job, Verdict, origin
from cudaviz.debugging.checks.reports import Reports
from cudaviz.debugging.checks.views import VIEW_BYTES, Views, float_bytes, views_of

# One NaN among the inputs settles the matter, so their scans may stop at it.
_RAISES_ALARM, _ONLY_ON_ALARM, _SKIPS_CONSTANTS, _STOPS_AT_NAN = 1, 2, 4, 8
_HEAD = struct.Struct("QII")
# An input up to this size is saved before it is overwritten, so that its values can be shown.
_SAVED_BYTES, _SAVING_STREAMS = 4 << 20, 8
_TOO_MANY_AXES = "An array with more than 6 axes that cannot be merged was not scanned for NaNs."
_tickets = itertools.count(1)


class Call(NamedTuple):
    """What an operation reads, and what is known beforehand of what it writes."""

    name: str
    # Arrays and numbers, each with its parameter's name if it has one.
    inputs: Sequence[tuple[str | None, Any]]
    # Arrays that it is given to write. Those that it returns are added afterwards.
    targets: Sequence[Any] = ()
    # Whether each element of a result comes from the inputs at its own index.
    is_elementwise: bool = False
    # Whether it may leave elements of `targets` as they were.
    is_partial: bool = False
    is_upload: bool = False
    stream: int | None = None
    # For a ufunc, the position of its first result among its kernel's arguments.
    result_at: int | None = None


class _Output(NamedTuple):
    scan: int
    # The scan of what it held before, if it may still hold some of that.
    before: int | None
    views: Views
    dtype: np.dtype[Any]
    # For each input: its name, and the number, or the view of the scan with its dtype, or None.
    inputs: list[tuple[str | None, Any]]


def has_floats(value: object) -> bool:
    return isinstance(value, cupy.ndarray) and value.dtype.kind in "fc" and value.size > 0


class Scans:
    """Make it before the operation, and `finish` it afterwards. It holds no array after that."""

    def __init__(self, job: Job, call: Call, reports: Reports, note: Callable[[str], None]) -> None:
        self._job, self._call, self._reports, self._note = job, call, reports, note
        self._ticket, self._generation = next(_tickets), _native.last_generation()
        # The scans of whole inputs, and the inputs that the operation overwrites.
        self._given: list[int] = []
        self._lost: set[int] = set()
        self._saved: dict[int, int] = {}
        self._before: dict[int, int | None] = {}
        # Other types, such as bfloat16, may hold NaNs that no scan sees.
        arrays = (value for _, value in call.inputs if isinstance(value, cupy.ndarray))
        self._is_blind = any(each.dtype.kind not in "biufc" for each in arrays)
        for target in filter(has_floats, call.targets):
            for _, value in call.inputs:
                if has_floats(value) and overlap(value, target):
                    self._keep(value)
            # What a target held is known already if it is an input too.
            if call.is_partial and id(target) not in {*self._lost, *self._saved}:
                self._before[id(target)] = self._scan(target, views_of(target), _SKIPS_CONSTANTS)

    def finish(self, results: Sequence[Any]) -> None:
        call, job = self._call, self._job
        arrays = {id(each): each for each in (*call.targets, *results) if has_floats(each)}
        operands = [
            value
            for _, value in call.inputs
            if isinstance(value, cupy.ndarray) and id(value) not in self._lost
        ]
        by_element = call.is_elementwise and len(operands) <= MOST_INPUTS
        outputs = [self._output(each, operands if by_element else None) for each in arrays.values()]
        if outputs and not by_element:
            for value in {id(each): each for each in operands if has_floats(each)}.values():
                self._given.append(
                    self._scan(value, views_of(value), _ONLY_ON_ALARM | _STOPS_AT_NAN)
                )
        if self._is_blind:
            return job.finish(None)
        generation = _native.last_generation()
        columns = dict(origin(job), kernel=call.name, argument=call.result_at)
        columns["generation"] = None if generation == self._generation else generation
        numbers = [
            value for _, value in call.inputs if isinstance(value, float | complex | np.inexact)
        ]
        reading = _Reading(
            call.name, call.is_upload, outputs, self._given, numbers, columns, called_in_cupy()
        )
        reports, note = self._reports, self._note
        return job.finish(lambda verdicts: reading.report(verdicts, reports, note))

    def abandon(self) -> None:
        self._job.finish(None)

    def _keep(self, value: Any) -> None:
        """Of an input that is about to be overwritten: a copy, or else whether it has any."""
        if id(value) in self._saved or id(value) in self._lost:
            return
        job, is_dense = self._job, value._c_contiguous or value._f_contiguous
        fits = (
            self._call.is_elementwise
            and is_dense
            and value.nbytes <= _SAVED_BYTES
            and not self._saved
        )
        if (
            fits
            and len(self._call.inputs) <= MOST_INPUTS
            and (address := job.probes.scratch(job.stream_id, _SAVED_BYTES, _SAVING_STREAMS))
        ):
            cuda.ask(
                cuda.driver.cuMemcpyDtoDAsync, address, value.data.ptr, value.nbytes, job.stream
            )
            self._saved[id(value)] = address
        else:
            self._lost.add(id(value))
            self._given.append(self._scan(value, views_of(value), _STOPS_AT_NAN))

    def _output(self, array: Any, operands: list[Any] | None) -> _Output:
        addresses = [self._saved.get(id(each), each.data.ptr) for each in operands or ()]
        views = views_of(array, operands or (), addresses)
        before = self._before.get(id(array))
        scan = self._scan(array, views, _RAISES_ALARM | _SKIPS_CONSTANTS * (before is not None))
        numbers = itertools.count(1)
        inputs = [
            (
                name,
                value
                if not isinstance(value, cupy.ndarray)
                else None
                if id(value) in self._lost
                else _InView(next(numbers), value.dtype),
            )
            for name, value in (self._call.inputs if operands is not None else ())
        ]
        return _Output(scan, before, views or Views([], (), ()), array.dtype, inputs)

    def _scan(self, array: Any, views: Views | None, flags: int) -> int:
        """Returns the number of its verdict."""
        if views is None:
            self._note(_TOO_MANY_AXES)
        if views is None or array.data.device_id != self._job.probes.device:
            self._is_blind = True
            return 0
        inputs = len(views.packed) - 1
        argument = b"".join(views.packed).ljust((1 + MOST_INPUTS) * VIEW_BYTES, b"\0")
        kernel = f"scan_floats{float_bytes(array.dtype)}"
        self._job.ask(kernel, _HEAD.pack(self._ticket, flags, inputs) + argument, array.nbytes)
        return len(self._job.slots) - 1


class _InView(NamedTuple):
    number: int
    dtype: np.dtype[Any]


class _Reading(NamedTuple):
    name: str
    is_upload: bool
    outputs: list[_Output]
    given: list[int]
    numbers: list[Any]
    columns: dict[str, Any]
    # The module and the function of CuPy's that the user called, if it is written in Python.
    called: tuple[str, str]

    def report(
        self, verdicts: list[Verdict], reports: Reports, note: Callable[[str], None]
    ) -> None:
        had = [any(verdicts[scan].counts[kind] for scan in self.given) for kind in (NAN, INFINITY)]
        has_nan, has_infinity = (
            any(map(test, self.numbers)) for test in (cmath.isnan, cmath.isinf)
        )
        for output, kind in itertools.product(self.outputs, (INFINITY, NAN)):
            verdict = verdicts[output.scan]
            if not verdict.counts[kind] or had[NAN] or had[kind]:
                continue
            earlier = 0 if output.before is None else verdicts[output.before].counts[kind]
            if (count := verdict.counts[kind] - earlier) <= 0:
                if not reports.has("nan", self.name):
                    note(nan_words.left_over(self.name))
                continue
            index = None if earlier else output.views.index_of(verdict.firsts[kind])
            inputs = [(name, _value(each, verdict, kind)) for name, each in output.inputs]
            made = Made(self.name, kind, count, output.views.shape, output.dtype, index, inputs)
            if self.is_upload or has_nan or (has_infinity and kind == INFINITY):
                if self.called[0].startswith("cupyx") or self.called[1].startswith("nan"):
                    # These fill their own arrays with them.
                    continue
                problem = nan_words.put_in(made, self.is_upload)
            else:
                problem = nan_words.made(made, had[INFINITY] or has_infinity)
                if self.called[0].startswith("cupyx.scipy.interpolate"):
                    problem = nan_words.within_an_interpolator(problem)
            reports.add("nan", problem, elements=count, index=index and list(index), **self.columns)


def _value(given: Any, verdict: Verdict, kind: int) -> Any:
    if not isinstance(given, _InView):
        return given
    data = verdict.value(kind, given.number)
    return np.frombuffer(data, given.dtype, 1)[0] if given.dtype.kind in "biufc" else None
