"""NVRTC, called directly so that these compilations stay out of CuPy's cache and the trace."""

from collections.abc import Iterable

from cuda.bindings import nvrtc

from cudaviz.errors import CudavizError


class CompileError(CudavizError):
    """NVRTC refused a source."""


def compile_source(
    source: str, options: Iterable[str], expressions: Iterable[str] = (), *, cubin: bool = False
) -> bytes:
    """The PTX, or the cubin, of `source`. `expressions` name templates to instantiate."""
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
