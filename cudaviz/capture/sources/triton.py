"""Times what Triton compiles."""

import sys
from contextlib import ExitStack
from typing import Any

from cudaviz.capture.core.compiles import Compiled, notice_builds, time_compiles
from cudaviz.capture.core.source import Source


class TritonSource(Source):
    def attach(self) -> None:
        self.follow("triton", self._hook, or_lack="triton_compiles")

    def _hook(self, undo: ExitStack) -> None:
        self.context.versions["triton"] = sys.modules["triton"].__version__
        kernels = sys.modules["triton.runtime.jit"].JITFunction
        notice_builds(undo, sys.modules["triton.compiler.compiler"].ASTSource, "make_ir")
        time_compiles(undo, self.context, kernels, "_do_compile", _of_kernel, tells_builds=True)
        self.follow("triton.runtime.build", self._time_launchers, or_lack="triton_compiles")

    def _time_launchers(self, undo: ExitStack) -> None:
        """Triton has the host's C compiler build the code that launches each kernel."""
        module = sys.modules["triton.runtime.build"]
        time_compiles(undo, self.context, module, "_build", _of_launcher)


def _of_kernel(kernel: Any, *_: Any, **__: Any) -> Compiled:
    return Compiled.of_code(kernel.fn.__code__)


def _of_launcher(name: str, source_file: str, *_: Any, **__: Any) -> Compiled:
    return Compiled(name, source_file)
