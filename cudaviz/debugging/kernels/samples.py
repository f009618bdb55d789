"""Turns samples of program counters into rows about the lines of the user's kernels."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.core.source import News
from cudaviz.debugging.kernels import recipes
from cudaviz.debugging.kernels.lines import Line, LineMap, line_map
from cudaviz.trace.columns import Row

_LOST = "Some samples of the lines inside kernels were lost, as they came too quickly."
_NO_LINES = (
    "`{}` has no lines. They need a RawKernel, RawModule, ElementwiseKernel or ReductionKernel "
    "that CuPy compiles from source to a cubin."
)


@dataclass
class UsersFunction:
    row: Row
    module: int
    # By the checksum of a cubin that was sampled. None if that is not this function's.
    maps: dict[int, LineMap | None] = field(default_factory=dict)


class LineSamples:
    def __init__(self, functions: dict[int, UsersFunction], note: Callable[[str], None]) -> None:
        self._functions, self._note = functions, note
        # When each kernel has run since its last samples came, by its name.
        self._spans: dict[str | None, tuple[int, int]] = {}

    def note_launches(self, news: News) -> None:
        ran = news.kernels["activity"]
        ran = ran[ran["end_ns"] > 0]
        for code in np.unique(ran["name"]).tolist():
            own, name = ran[ran["name"] == code], news.decoder.name(code)
            start_ns, end_ns = int(own["start_ns"].min()), int(own["end_ns"].max())
            self._spans[name] = self._spans.get(name, (start_ns,))[0], end_ns

    def add_rows(self, news: News, *, is_idle: bool) -> None:
        totals = Counter[tuple[int, Line | None, str]]()
        owners: dict[tuple[int, str], tuple[int, LineMap] | None] = {}
        for (checksum, symbol, offset, stall), count in _native.take_pc_samples(is_idle).items():
            if (checksum, symbol) not in owners:
                owners[checksum, symbol] = self._owner(checksum, symbol, news)
            if owner := owners[checksum, symbol]:
                id, lines = owner
                # A warp waits at the kernel's end for the stores of the line before.
                find = lines.line_before if stall == "drain" else lines.line_at
                totals[id, find(symbol, offset), stall] += count
        if _native.take_pc_sampling_losses():
            self._note(_LOST)
        now = _native.now_ns()
        for (id, line, stall), count in totals.items():
            start_ns, end_ns = self._spans.get(self._functions[id].row["kernel"], (now, now))
            part, number = line or (None, None)
            row = dict(function=id, part=part, line_number=number, stall=stall, samples=count)
            news.rows["kernel_samples"].append(
                row | dict(start_ns=start_ns, end_ns=end_ns, process=os.getpid())
            )
        if is_idle:
            self._spans.clear()

    def _owner(self, checksum: int, symbol: str, news: News) -> tuple[int, LineMap] | None:
        """The user's function that a sample is of. Several may have one name."""
        name = _native.demangle(symbol)
        candidates = [
            (id, each) for id, each in self._functions.items() if each.row["kernel"] == name
        ]
        candidates.sort(key=lambda each: (not each[1].maps.get(checksum), -each[0]))
        for id, function in candidates:
            if checksum not in function.maps:
                function.maps[checksum] = None
                function.maps[checksum] = self._map(id, function, checksum, symbol, news)
            if lines := function.maps[checksum]:
                return id, lines
        if candidates:
            self._note(_NO_LINES.format(name))
        return None

    def _map(
        self, id: int, function: UsersFunction, checksum: int, symbol: str, news: News
    ) -> LineMap | None:
        with _native.quiet():
            recipe = recipes.recipe_of(function.module)
            lines = recipe and line_map(recipe, checksum)
        if not (lines and lines.fits(symbol)):
            return None
        rows = [
            dict(process=os.getpid(), function=id, part=part, line_number=number, source=text)
            for (part, number), text in lines.listing(symbol).items()
        ]
        news.rows["kernel_sources"] += rows
        return lines
