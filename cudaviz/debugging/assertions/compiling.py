"""Makes CuPy compile sources so that their assertions report."""

import inspect
import io
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cudaviz._util import internal_errors
from cudaviz.capture.core.patching import wrap_function
from cudaviz.debugging.assertions import prelude
from cudaviz.debugging.assertions.monitor import monitor

# What CuPy 14 and 13 call when their disk cache misses.
_NVRTC = ("_compile_using_nvrtc_no_warning", "compile_using_nvrtc")


def install(undo: ExitStack) -> None:
    compiler = sys.modules["cupy.cuda.compiler"]
    nvrtc = next(name for name in _NVRTC if hasattr(compiler, name))
    undo.callback(wrap_function(compiler, nvrtc, _decide_with_nvrtc))
    undo.callback(wrap_function(compiler, "compile_using_nvcc", _decide_with_nvcc))
    undo.callback(wrap_function(compiler, "_compile_module_with_cache", _instrument))


def _decide_with_nvrtc(plain: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any) -> Any:
    if prelude.is_undecided(source):
        compiler = sys.modules["cupy.cuda.compiler"]
        given = inspect.signature(plain).bind(source, *args, **kwargs).arguments
        options, name = (*given["options"], f"-arch=compute_{given['arch']}"), given["filename"]
        if given["jitify"]:
            options, *headers = compiler._jitify_prep(source, options, name or "kernel.cu")
        else:
            options, headers = (*options, "--device-as-default-execution-space"), []
        program = compiler._NVRTCProgram(
            source, name, *headers, name_expressions=given["name_expressions"]
        )
        source = prelude.decided(source, program.compile(options)[0].decode(errors="replace"))
    return plain(source, *args, **kwargs)


def _decide_with_nvcc(plain: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any) -> Any:
    if prelude.is_undecided(source):
        as_ptx = dict(code_type="ptx", separate_compilation=False, log_stream=None)
        compiled = plain(source, *args, **kwargs | as_ptx)
        source = prelude.decided(source, compiled.decode(errors="replace"))
    return plain(source, *args, **kwargs)


def _instrument(
    compile_module: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any
) -> Any:
    """CuPy's `_compile_module_with_cache`, whose arguments differ between its releases."""
    # LTO IR is linked elsewhere, where the mailbox cannot be set.
    if not monitor.is_listening or kwargs.get("to_ltoir"):
        return compile_module(source, *args, **kwargs)
    log = io.StringIO()
    try:
        changed = prelude.instrumented(source, args[0] if args else kwargs.get("options", ()))
        if changed is not None:
            module = compile_module(changed, *args, **kwargs | {"log_stream": log})
            monitor.connect(module, source)
    except Exception as error:
        # Its frames would make a cycle that keeps the user's.
        fault = error.with_traceback(None)
        fault.__context__ = fault.__cause__ = None
    else:
        if changed is None:
            return compile_module(source, *args, **kwargs)
        if users_log := kwargs.get("log_stream"):
            users_log.write(log.getvalue())
        return module

    # If the fault is the source's own, this raises it just as it would be without cudaviz.
    module = compile_module(source, *args, **kwargs)
    internal_errors.report("compiling a kernel's assertions", fault)
    cause = f"{type(fault).__name__}: {str(fault)[:300]}"
    message = f"cudaviz left a kernel's assertions as they are, so a failure is fatal. {cause}"
    internal_errors.warn(message)
    return module
