"""The protocol between the tracker and all that it records. docs/development.md has an example."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import Records
from cudaviz.capture.core.patching import when_imported
from cudaviz.capture.core.settings import Settings
from cudaviz.trace.columns import Row
from cudaviz.trace.pools import Pool
from cudaviz.trace.schema import FRAMES

Cause: TypeAlias = Literal["out_of_memory", "fault"]


class SourceContext:
    """All that a source may ask of the tracker, from any thread."""

    def __init__(
        self,
        settle: Callable[[float | None], None],
        readjust: Callable[[], None],
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        # Waits for the GPU and collects. After a deadline in seconds, it takes all work as ended.
        self.settle = settle
        # Calls every source's `adjust` again.
        self.readjust = readjust
        # For a change below, or of `is_polled`, that should not wait for the next reader.
        self.changed = changed
        # These three go into `TraceInfo`.
        self.lacks: dict[str, str] = {}
        self.versions: dict[str, str] = {}
        self.devices: dict[int, dict[str, Any]] = {}
        self.notes: Counter[str] = Counter()
        self.pools: dict[str | None, Pool] = {}
        # When each child process was last seen with a CUDA context, by its pid.
        self.gpu_children: dict[int, int] = {}
        # The time of the latest fork whose child failed to use CUDA.
        self.failed_fork_ns = -1

    def emit(self, frame: str, **row: Any) -> None:
        """Add a row. Its time and origin are the caller's, unless given."""
        with internal_errors.suppressed(f"adding a row to {frame}"):
            _native.emit({frame: [with_origin(frame, row)]})

    def note(self, sentence: str) -> None:
        """Have every running recording say what it estimated or lost."""
        self.notes[sentence] += 1
        if self.notes[sentence] == 1:
            self.changed()

    def describe_device(self, device: int, **facts: Any) -> None:
        self.devices[device] = self.devices.get(device, {}) | facts

    def add_pool(self, pool: Pool) -> None:
        if self.pools.get(pool.name) != pool:
            self.pools[pool.name] = pool
            self.emit("pools", **pool._asdict())


@dataclass(frozen=True)
class News:
    """What the collector has heard since it was last asked. native/collector/news.h has more."""

    collector: _native.Collector
    # Whether no more will be heard of the work so far.
    is_final: bool
    # The driver's status for a fault that has just ruined the context, or 0.
    new_fault: int
    # A source adds its own rows here, by frame.
    rows: dict[str, list[Row]]
    # The latest that have ended.
    kernels: Records
    # How many of the last of them ended while an assertion had failed.
    suspects: int
    # The user's that are new: id, module, name, local bytes and carveout.
    functions: list[tuple[int, int, int, int, int]]
    long_functions: set[int]
    refusals: Records
    # Each pool and device on which memory was mapped.
    mappings: set[tuple[int, int]]

    @property
    def decoder(self) -> _native.Decoder:
        return self.collector.decoder


class Source:
    """Lives from the first recording's start to the last one's stop. Each method is optional."""

    needs_gpu = True
    # Whether it must collect several times a second, although nobody reads.
    is_polled = False

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self.undo = ExitStack()

    def attach(self) -> None:
        """Put the hooks on, and what takes them off into `undo`. Initialise no CUDA."""

    def adjust(self, running: Sequence[Settings]) -> None:
        """Serve these recordings, of which the last is the innermost."""

    def on_cell(self, *, is_running: bool) -> None:
        """A notebook's cell has begun, or the last that ran has ended."""

    def flush(self) -> None:
        """Emit what is held back, on the thread that is about to read the trace."""

    def before_collecting(self) -> None:
        """Move events into the native journals."""

    def collect(self, news: News) -> None:
        """When a trace is read, and soon after a failure. Both run as errands."""

    def before_fork(self, afterwards: ExitStack) -> None:
        """On the thread that forks. `afterwards` is closed in the parent alone."""

    def in_forked_child(self) -> None:
        """After every source has been detached there."""

    def raise_unseen(self, *, may_wait: bool) -> None:
        """At the end of a cell or a recording: raise a failure that the user has not yet met."""

    def explain(self, error: BaseException) -> Cause | None:
        """Which verdict an exception of the user's may deserve."""
        return None

    def detach(self, *, is_idle: bool) -> bool:
        """Returns whether nothing that costs time stays behind. A forked child calls it too."""
        self.undo.close()
        return True

    def follow(self, library: str, hook: Callable[[ExitStack], None], or_lack: str) -> None:
        """Call `hook` once the user has imported `library`. If it fails, the trace says so."""

        def attach_whole_or_not_at_all() -> None:
            try:
                with ExitStack() as undo:
                    hook(undo)
                    self.undo.enter_context(undo.pop_all())
            # This may run inside the user's import, which it must not break.
            except Exception as error:
                internal_errors.report(f"attaching to {library}", error)
                version = getattr(sys.modules[library], "__version__", "")
                why = f"cudaviz cannot follow {library} {version}: {error}. Run `cudaviz doctor`."
                self.context.lacks[or_lack] = why
                internal_errors.warn(why)
            self.context.changed()

        self.undo.callback(when_imported(library, attach_whole_or_not_at_all))


def with_origin(frame: str, row: Row) -> Row:
    origin = dict(
        time_ns=_native.now_ns(),
        process=os.getpid(),
        thread=_native.thread_id(),
        stack_id=_native.current_stack() or None,
    )
    return {key: value for key, value in origin.items() if key in FRAMES[frame].columns} | row
