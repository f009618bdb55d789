"""Lets the notebooks run anywhere: live on a GPU, and from real recordings without one."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import cudaviz

try:
    import cupy as cp

    GPU = cp.cuda.runtime.getDeviceCount() > 0
except (ImportError, RuntimeError):
    cp, GPU = None, False

RECORDINGS = Path(__file__).parent / "recordings"


def pytorch() -> ModuleType | None:
    """PyTorch, if it is installed and can use the GPU."""
    try:
        import torch
    except ImportError:
        return None
    return torch if GPU and torch.cuda.is_available() else None


def record_or_load(name: str, program: Callable[[], object], can_run: bool = GPU) -> cudaviz.Trace:
    """A recording of `program`: made now if there is a GPU, or else the one made earlier."""
    if not can_run:
        trace = cudaviz.load(RECORDINGS / f"{name}.cudaviz")
        gpu = trace.info.devices[0]["name"]
        missing = "PyTorch" if GPU else "GPU"
        print(
            f"No {missing} here, so this did not run. Loaded a recording of it, made on an {gpu}."
        )
        return trace
    # A first run compiles the kernels, which would drown the comparison.
    _run(program)
    cp.get_default_memory_pool().free_all_blocks()
    with cudaviz.record() as recording:
        failure = _run(program)
    if failure:
        print(failure)
    return recording.trace


def _run(program: Callable[[], object]) -> str | None:
    """The text of the failure that an example is about. The exception would keep arrays alive."""
    try:
        program()
        cp.cuda.Device().synchronize()
    except (MemoryError, cudaviz.DeviceAssertionError) as error:
        return f"{type(error).__name__}: {error}"
    return None
