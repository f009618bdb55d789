"""Guarding the arrays that one launch writes, and saying what it did to their guards."""

import threading
import time
from typing import Any, NamedTuple

import cupy

from cudaviz.capture import _native
from cudaviz.debugging.checks.blocks import Extent
from cudaviz.debugging.checks.guards import Damage, Guards
from cudaviz.debugging.checks.reports import Problem, Reports, name_argument

# A write leaves its last few bytes unchanged now and then, by chance.
_NEARLY = 16


class _Guarded(NamedTuple):
    extent: Extent
    argument: int
    parameter: str | None
    allocation_stack_id: int | None


class Watch:
    """`add` each array before the launch, then `finish` after it."""

    def __init__(
        self, guards: Guards, reports: Reports, kernel: str, handle: int, stream_id: int
    ) -> None:
        self._guards = guards
        self._reports = reports
        self._kernel = kernel
        self._handle = handle
        self._guarded: list[_Guarded] = []
        self._columns: dict[str, Any] = dict(kernel=kernel, stream=stream_id)

    def add(
        self, extent: Extent | None, stack_id: int | None, argument: int, parameter: str | None
    ) -> None:
        if extent and all(extent != guarded.extent for guarded in self._guarded):
            self._guards.fill(extent, self._handle)
            self._guarded.append(_Guarded(extent, argument, parameter, stack_id))

    def finish(self, generation: int | None) -> None:
        if self._guarded:
            # The verdict may be picked up much later, and on another thread.
            self._columns.update(
                generation=generation,
                time_ns=time.time_ns(),
                thread=threading.get_native_id(),
                device=cupy.cuda.runtime.getDevice(),
                stack_id=_native.current_stack(),
            )
            extents = [guarded.extent for guarded in self._guarded]
            self._guards.read(extents, self._handle, self._report)

    def _report(self, damages: list[Damage]) -> None:
        spilling = False
        for guarded, damage in sorted(zip(self._guarded, damages, strict=True)):
            extent = guarded.extent
            # An overrun that outruns its guard enters the next array's from the far side.
            if damage.before and not (spilling and damage.before > extent.before - _NEARLY):
                self._add(guarded, "before the start", damage.before, extent.before)
            if damage.after:
                self._add(guarded, "past the end", damage.after, extent.after)
            spilling = spilling or damage.after > max(0, extent.after - _NEARLY)

    def _add(self, guarded: _Guarded, side: str, reach: int, width: int) -> None:
        argument = name_argument(guarded.argument, guarded.parameter)
        message = (
            f"`{self._kernel}` wrote at least {reach:,} bytes {side} of a "
            f"{guarded.extent.size:,}-byte array, its {argument}."
        )
        if reach > width - _NEARLY:
            message += " That is the whole guard, so other arrays may be damaged too."
        overrun = side == "past the end"
        fix = (
            "Return early from threads whose index is beyond the array, "
            "and check the length and the grid that the launch is given."
            if overrun
            else "Look for an index that goes below 0, as `i - 1` does in the first thread."
        )
        self._reports.add(
            "out_of_bounds",
            Problem("overrun" if overrun else "underrun", "error", message, fix),
            bytes=reach,
            argument=guarded.argument,
            parameter=guarded.parameter,
            allocation_stack_id=guarded.allocation_stack_id,
            **self._columns,
        )
