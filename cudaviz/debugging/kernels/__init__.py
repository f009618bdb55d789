"""Looks inside the user's kernels: at their code always, and at their lines on request."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import News, Source, SourceContext
from cudaviz.debugging.kernels import code, counters, recipes
from cudaviz.debugging.kernels.samples import LineSamples, UsersFunction
from cudaviz.trace.columns import Row
from cudaviz.trace.info import KERNEL_LINES


class KernelSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._functions: dict[int, UsersFunction] = {}
        self._unread: set[int] = set()
        self._samples = LineSamples(self._functions, context.note)
        self._is_hooked = self._is_asked_for_all = self._may_have_samples = False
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
            self._counters, self._may_have_samples = counters.Counters(self.context), True
            self._while_sampling.callback(self._counters.close)
            self._follow_launches()
            self._counters.cover_this_context()
        self.is_polled = self._counters is not None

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

    def collect(self, news: News) -> None:
        for id, module, name, local_bytes, carveout in news.functions if self._is_hooked else ():
            row = dict(id=id, process=os.getpid(), kernel=news.decoder.name(name))
            sizes = dict(local_bytes=local_bytes, carveout=carveout)
            row |= {column: size for column, size in sizes.items() if size >= 0}
            self._functions[id] = UsersFunction(row, module)
            self._unread.add(id)
        for id in self._unread & news.long_functions:
            self._read_code(id, news)
        if self._may_have_samples:
            self._take_samples(news)

    def _take_samples(self, news: News) -> None:
        # CUPTI holds samples back until it is stopped, which is harmless only with the GPU idle.
        is_asked, self._is_asked_for_all = self._is_asked_for_all, False
        is_idle = news.is_final or (is_asked and not news.decoder.pending_count())
        with internal_errors.suppressed("finding the lines inside kernels"):
            if self._counters:
                self._samples.note_launches(news)
            self._samples.add_rows(news, is_idle=is_idle and not news.new_fault)

    def _read_code(self, id: int, news: News) -> None:
        self._unread.discard(id)
        function = self._functions[id]
        with internal_errors.suppressed("reading a kernel's code"), _native.quiet():
            function.row = function.row | _facts_of(function)
        news.rows["functions"].append(function.row)


def _facts_of(function: UsersFunction) -> Row:
    if (recipe := recipes.recipe_of(function.module)) is None:
        return {}
    facts = dict(made_by=recipe.made_by)
    # All of these have CuPy's own loops.
    kernels = {} if recipe.made_by == "ReductionKernel" else recipes.kernels_of(recipe)
    own = (
        each
        for symbol, each in kernels.items()
        if _native.demangle(symbol) == function.row["kernel"]
    )
    return next((facts | code.facts(each) for each in own), facts)
