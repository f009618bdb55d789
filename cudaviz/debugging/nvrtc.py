"""Compiling a source for cudaviz's own use."""

import re
from collections.abc import Iterable

from cuda.bindings import nvrtc

from cudaviz.errors import CudavizError

# These would leave no PTX, or PTX in which nothing is inlined.
_UNWANTED_OPTIONS = re.compile(
    r"-(G|-device-debug|-?dlto|-dlink-time-opt|arch|-gpu-architecture|Xptxas|-ptxas-options)\b"
)


class CompileError(CudavizError):
    """NVRTC refused a source."""


def compile_source(
    source: str, options: Iterable[str], expressions: Iterable[str] = (), *, cubin: bool = False
) -> bytes:
    """The PTX or the cubin, unseen by CuPy's cache and the trace. `expressions` name templates."""
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise CompileError(status.name)
    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        if status:
            raise CompileError(_output(program, "ProgramLog").decode(errors="replace"))
        return _output(program, "CUBIN" if cubin else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: object, name: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{name}Size")(program)
    output = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{name}")(program, output)
    return bytes(output)


def for_ptx(options: Iterable[str], arch: str) -> list[str]:
    """A kernel's own options, changed so that they give PTX that can be read."""
    return [
        *(each for each in options if not _UNWANTED_OPTIONS.match(each)),
        f"-arch=compute_{arch}",
    ]
