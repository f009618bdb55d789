"""The launch registry of the process, after c10's CUDAKernelLaunchRegistry."""

import os
import sys
import threading
from collections import deque
from typing import Any

import pandas as pd

from cudaviz._util.units import is_integer
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.stack_table import PACKAGE, format_frames
from cudaviz.capture.driver import cuda, gpus
from cudaviz.debugging.assertions.failure import Failure
from cudaviz.debugging.assertions.monitor import PATIENCE_S, monitor
from cudaviz.debugging.launch_log import Batch, launch_log
from cudaviz.errors import ArgumentError, CudavizError
from cudaviz.trace.columns import Row, conform, to_pandas
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.stacks import Frame, looks_like_user_file

_MAX_ANNOUNCED = 65_536
_FIRST_WITH_MANAGED_MEMORY = (6, 0)
_C10_NAMES = dict(
    generation_number="generation",
    kernel_name="kernel",
    launch_filename="file",
    launch_linenum="line",
)


class Registry:
    """The latest launches and every failed assertion, with or without a recording."""

    def __init__(self) -> None:
        self._announced: deque[Row] = deque(maxlen=_MAX_ANNOUNCED)
        self._cleared_up_to = 0

    def __repr__(self) -> str:
        return f"<cudaviz.registry: {'enabled' if self.enabled_at_runtime else 'disabled'}>"

    @property
    def enabled_at_runtime(self) -> bool:
        """While False, the registry takes no launches and an `assert` is CUDA's own."""
        return launch_log.enabled

    @enabled_at_runtime.setter
    def enabled_at_runtime(self, enabled: bool) -> None:
        _catch_up()
        launch_log.enabled = bool(enabled)
        monitor.set_enabled(bool(enabled))

    @property
    def gather_launch_stacktrace(self) -> bool:
        """Whether later launches get a `launch_stacktrace`."""
        return launch_log.with_stacks

    @gather_launch_stacktrace.setter
    def gather_launch_stacktrace(self, gather: bool) -> None:
        _catch_up()
        launch_log.with_stacks = bool(gather)

    @property
    def enabled_at_compile_time(self) -> bool:
        """Every build of cudaviz has device assertions."""
        return True

    @property
    def do_all_devices_support_managed_memory(self) -> bool:
        """By c10's test, and False with no GPU. cudaviz itself uses no managed memory."""
        found = gpus.machine().gpus
        return bool(found) and all(
            gpu.compute_capability >= _FIRST_WITH_MANAGED_MEMORY for gpu in found
        )

    def insert(
        self,
        launch_filename: str,
        launch_function: str,
        launch_linenum: int,
        kernel_name: str,
        stream_id: int,
    ) -> int | None:
        """Announce this thread's next launch, and return its generation. None while disabled."""
        row: Row = dict(
            file=_text("launch_filename", launch_filename),
            launch_function=_text("launch_function", launch_function),
            line=_integer("launch_linenum", launch_linenum, bits=32),
            kernel=_text("kernel_name", kernel_name),
            stream=_integer("stream_id", stream_id, bits=64),
        )
        if not self.enabled_at_runtime:
            return None
        generation = _native.take_generations(1)
        _native.announce_generation(generation)
        row |= dict(
            generation=generation,
            launch_ns=_native.now_ns(),
            process=os.getpid(),
            thread=threading.get_native_id(),
            device=cuda.current_device(),
            frames=_user_frames() if self.gather_launch_stacktrace else None,
        )
        self._announced.append(row)
        return generation

    def snapshot(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Copies of (every device's assertions, the launches). A failure's launch is among them."""
        failures = self._failures()
        running = lifecycle.current()
        queued = running.read(_queued_launches) if running and self.enabled_at_runtime else None
        recorded = [*(failure.launch for failure in failures), *(queued or ()), *launch_log.rows()]
        launches = {row["generation"]: row for row in recorded if row.get("generation")}
        for announced in self._announced.copy():
            launches[announced["generation"]] = _merged(
                announced, launches.get(announced["generation"], {})
            )
        callers = {failure.row["caller"] for failure in failures}
        kept = [
            launches[key] for key in sorted(launches) if key > self._cleared_up_to or key in callers
        ]

        assertions = [
            failure.row | _placed(launches.get(failure.row["caller"], failure.launch))
            for failure in failures
        ]
        return to_pandas(conform("assertions", assertions)), _launch_frame(kept)

    def has_failed(self) -> bool:
        """Whether an assertion has failed since `clear()`, as far as the GPU has got."""
        return bool(self._failures())

    def clear(self) -> None:
        """Forget the launches and assertions so far. Generations go on counting."""
        self._failures()
        self._cleared_up_to = _native.take_generations(0) - 1
        self._announced.clear()
        launch_log.clear()
        monitor.clear_history()

    def assertions_ptr(self) -> int:
        """The current device's pointer for CUDAVIZ_KERNEL_ASSERT. 0 while disabled."""
        if not self.enabled_at_runtime:
            return 0
        cuda.ready_driver("registry.assertions_ptr()")
        if (cupy := sys.modules.get("cupy")) and cuda.current_device() is None:
            cupy.cuda.runtime.free(0)
        if cuda.current_device() is None:
            raise CudavizError(
                "This thread has no CUDA context yet. Use the GPU first, or enter "
                "`with cudaviz.Context.primary(device):`."
            )
        return monitor.mailbox().pointer

    def _failures(self) -> list[Failure]:
        if monitor.has_news:
            if running := lifecycle.current():
                running.context.settle(PATIENCE_S)
            else:
                monitor.harvest_unrecorded()
        return monitor.read_history()


def _catch_up() -> None:
    if running := lifecycle.current():
        running.collect()


def _queued_launches(decoder: _native.Decoder) -> list[Row]:
    work = decoder.queued_kernels()
    return Batch(decoder, work, launch_log.with_stacks).rows() if len(work) else []


def _merged(announced: Row, recorded: Row) -> Row:
    """The announcement names the launch. The recording, if any, measured it."""
    named = {key: announced[key] for key in ("file", "line", "launch_function", "kernel", "stream")}
    stack = announced["frames"] and format_frames(announced["frames"])
    return announced | recorded | named | dict(launch_stacktrace=stack or None)


def _placed(launch: Row) -> Row:
    return {key: launch[key] for key in ("file", "line", "kernel", "stream") if key in launch}


def _launch_frame(rows: list[Row]) -> pd.DataFrame:
    columns = {name: [row.get(name) for row in rows] for name in FRAMES["launches"].columns}
    frame = to_pandas(conform("launches", columns))
    for name in ("launch_function", "launch_stacktrace"):
        frame[name] = pd.array([row.get(name) for row in rows], dtype="string")
    return frame.assign(**{c10: frame[ours] for c10, ours in _C10_NAMES.items()})


def _user_frames() -> list[Frame]:
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        file = frame.f_code.co_filename
        if looks_like_user_file(file) and not file.startswith(PACKAGE):
            frames.append(Frame(file, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def _text(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise ArgumentError(f"{name} must be text, not {value!r}.")
    return text.encode(errors="replace").decode()


def _integer(name: str, value: Any, bits: int) -> int:
    if not is_integer(value) or abs(int(value)) >= 2 ** (bits - 1):
        raise ArgumentError(f"{name} must be an integer of {bits} bits, not {value!r}.")
    return int(value)


registry = Registry()
