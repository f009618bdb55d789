"""PyTorch's allocators, backward passes and compiles, followed once the user has imported it."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.compiles import Compiled, time_compiles
from cudaviz.capture.core.source import Cause, News, Source
from cudaviz.capture.sources.torch.allocator import LACK, Allocator


def _of_frame(code: Any, _globals: Any, names: Any, *_: Any, **__: Any) -> Compiled:
    # One function of PyTorch's stands in for each of its own modules that is compiled.
    if code.co_filename.endswith("_dynamo/external_utils.py") and "fn" in names:
        return Compiled(type(names["fn"]).__name__, id(names["fn"]))
    return Compiled.of_code(code)


def _of_graph(graph: Any, *_: Any, **options: Any) -> Compiled:
    name = "backward" if options.get("is_backward") else "graph"
    return Compiled(name, (name, [str(node.target) for node in graph.graph.nodes]))


# The second is reached alone for a backward pass, which is compiled when it first runs.
_COMPILERS = (
    ("torch._dynamo.convert_frame", "_compile", _of_frame),
    ("torch._inductor.compile_fx", "_compile_fx_inner", _of_graph),
)


class TorchSource(Source):
    _allocator: Allocator | None = None

    def attach(self) -> None:
        self.follow("torch", self._hook, or_lack=LACK)
        for module, function, subject in _COMPILERS:
            hook = partial(self._time, module, function, subject)
            self.follow(module, hook, or_lack="torch_compiles")

    def before_collecting(self) -> None:
        if self._allocator:
            self._allocator.read_counters()

    def collect(self, news: News) -> None:
        if self._allocator:
            self._allocator.collect(news)

    def explain(self, error: BaseException) -> Cause | None:
        refusal = getattr(sys.modules.get("torch.cuda"), "OutOfMemoryError", ())
        return "out_of_memory" if isinstance(error, refusal) else None

    def _hook(self, undo: ExitStack) -> None:
        torch = sys.modules["torch"]
        self.context.versions["torch"] = str(torch.__version__)
        if torch.version.cuda is None:
            return
        undo.callback(_native.restore_torch)
        allocator = Allocator(undo, self.context)
        _native.watch_torch_backward(torch._C._ImperativeEngine.run_backward)
        self._allocator, self.is_polled = allocator, allocator.has_only_counters

    def _time(self, module: str, function: str, subject: Any, undo: ExitStack) -> None:
        time_compiles(undo, self.context, sys.modules[module], function, subject)
