"""Looks inside the user's kernels: at their code always, and at their lines on request."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Drain, Source, SourceContext
from cudaviz.debugging.kernels import code, counters, recipes
from cudaviz.debugging.kernels.lines import Line, LineMap, line_map
from cudaviz.debugging.nvrtc import CompileError
from cudaviz.trace.columns import Row
from cudaviz.trace.info import KERNEL_LINES

# The code of a kernel that is shorter, or has one warp, decides no figure and no finding.
_SHORTEST_NS, _WARP = 15_000, 32
_LOST = "Some samples of the lines inside kernels were lost, as they came too quickly."
_NO_LINES = (
    "`{}` has no lines. They need a RawKernel, RawModule, ElementwiseKernel or ReductionKernel "
    "that CuPy compiles from source to a cubin."
)


@dataclass
class _UsersFunction:
    row: Row
    module: int
    # By the checksum of a cubin that was sampled. None if that is not this function's.
    maps: dict[int, LineMap | None] = field(default_factory=dict)


class KernelSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._functions: dict[int, _UsersFunction] = {}
        self._unread: set[int] = set()
        self._is_hooked = self._is_asked_for_all = False
        self._counters: counters.Counters | None = None
        self._while_sampling = ExitStack()

    def attach(self) -> None:
        self.follow("cupy", self._hook, or_lack=KERNEL_LINES)
        self.undo.callback(self.adjust, [])

    def adjust(self, running: Sequence[Settings]) -> None:
        is_wanted = any(settings.kernel_lines for settings in running)
        if is_wanted and not _native.hears_driver_calls():
            self.context.note(f"{counters.NOT_SAMPLED} That needs CUPTI.")
        if not (is_wanted and _native.hears_driver_calls()):
            self._counters = None
            self._while_sampling.close()
        elif self._counters is None:
            self._counters = counters.Counters(self.context)
            self._while_sampling.callback(self._counters.close)
            self._follow_launches()
            self._counters.cover_this_context()

    def _hook(self, undo: ExitStack) -> None:
        recipes.install(undo)
        self._is_hooked = True
        self._follow_launches()

    def _follow_launches(self) -> None:
        if self._counters and self._is_hooked:
            self._counters.follow_cupy()
            self._while_sampling.callback(recipes.note_reductions())

    def flush(self) -> None:
        self._is_asked_for_all = not _native.any_capture()

    def collect(self, drain: Drain) -> None:
        for module, id, *_ in drain.functions.tolist():
            if module and self._is_hooked:
                row = drain.decoder.rows.functions(drain.functions[drain.functions["id"] == id])[0]
                self._functions[id] = _UsersFunction(row, module)
                self._unread.add(id)
        if self._unread and len(drain.kernels):
            self._read_code(drain)
        with internal_errors.suppressed("finding the lines inside kernels"):
            self._add_samples(drain)

    def _read_code(self, drain: Drain) -> None:
        ran, ids = drain.kernels["activity"], drain.kernels["call"]["function"]
        long = np.flatnonzero(ran["end_ns"] - ran["start_ns"] >= _SHORTEST_NS)
        sizes = [ran[f"{part}_{axis}"][long] for part in ("grid", "block") for axis in "xyz"]
        for id in self._unread.intersection(
            ids[long][np.prod(sizes, axis=0, dtype=float) > _WARP].tolist()
        ):
            self._unread.discard(id)
            function = self._functions[id]
            with (
                internal_errors.suppressed("reading a kernel's code"),
                suppress(CompileError),
                _native.quiet(),
            ):
                if recipe := recipes.recipe_of(function.module):
                    function.row = function.row | dict(made_by=recipe.made_by)
                    kernels = (
                        {} if recipe.made_by == "ReductionKernel" else recipes.kernels_of(recipe)
                    )
                    for symbol, kernel in kernels.items():
                        if _native.demangle(symbol) == function.row["kernel"]:
                            function.row |= code.facts(kernel)
            drain.rows["functions"] += drain.decoder.lasting("functions", [function.row])

    def _add_samples(self, drain: Drain) -> None:
        # CUPTI holds samples back until it is stopped, which is harmless only with the GPU idle.
        is_asked, self._is_asked_for_all = self._is_asked_for_all, False
        is_idle = drain.is_final or (is_asked and not drain.decoder.pairing.pending_count())
        totals = Counter[tuple[int, Line | None, str]]()
        owners: dict[tuple[int, str], tuple[int, LineMap] | None] = {}
        for (checksum, symbol, offset, stall), count in _native.take_pc_samples(
            is_idle and not drain.new_fault
        ).items():
            if (checksum, symbol) not in owners:
                owners[checksum, symbol] = self._owner(checksum, symbol, drain)
            if owner := owners[checksum, symbol]:
                id, lines = owner
                # A warp waits at the kernel's end for the stores of the line before.
                find = lines.line_before if stall == "drain" else lines.line_at
                totals[id, find(symbol, offset), stall] += count
        if _native.take_pc_sampling_losses():
            self.context.note(_LOST)
        when = dict(time_ns=time.time_ns(), process=os.getpid())
        for (id, line, stall), count in totals.items():
            part, number = line or (None, None)
            row = dict(when, function=id, part=part, line_number=number, stall=stall, samples=count)
            drain.rows["kernel_samples"].append(row)

    def _owner(self, checksum: int, symbol: str, drain: Drain) -> tuple[int, LineMap] | None:
        """The user's function that a sample is of. Several may have one name."""
        name = _native.demangle(symbol)
        candidates = [
            (id, each) for id, each in self._functions.items() if each.row["kernel"] == name
        ]
        candidates.sort(key=lambda each: (not each[1].maps.get(checksum), -each[0]))
        for id, function in candidates:
            if checksum not in function.maps:
                function.maps[checksum] = None
                function.maps[checksum] = self._map(id, function, checksum, symbol, drain)
            if lines := function.maps[checksum]:
                return id, lines
        if candidates:
            self.context.note(_NO_LINES.format(name))
        return None

    def _map(
        self, id: int, function: _UsersFunction, checksum: int, symbol: str, drain: Drain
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
        drain.rows["kernel_sources"] += drain.decoder.lasting("kernel_sources", rows)
        return lines
