"""Compiles a source with the prelude where it has assertions, and connects the module."""

import io
import warnings
from collections.abc import Callable
from typing import Any

from cudaviz.debugging.assertions import prelude
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.errors import CudavizWarning


def compile_with_assertions(
    compile_module: Callable[..., Any], source: str, *args: Any, **kwargs: Any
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
        cause = f"{type(error).__name__}: {str(error)[:300]}"
    else:
        if changed is None:
            return compile_module(source, *args, **kwargs)
        if users_log := kwargs.get("log_stream"):
            users_log.write(log.getvalue())
        return module

    # If the fault is the source's own, this raises it just as it would be without cudaviz.
    module = compile_module(source, *args, **kwargs)
    message = f"cudaviz left a kernel's assertions as they are, so a failure is fatal. {cause}"
    warnings.warn(message, CudavizWarning, stacklevel=1)
    return module
