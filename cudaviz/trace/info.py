"""What a trace knows about itself, beside its rows."""

from typing import Any

import msgspec

# Keys of `TraceInfo.lacks`.
GPU_ACTIVITY = "gpu_activity"
DEVICE_MEMORY = "device_memory"
HOST_MEMORY = "host_memory"
TIMES = "times"
# Also keys of `switches`.
SAMPLES = "samples"
OPERANDS = "operands"
KERNEL_LINES = "kernel_lines"
# Never saved: an `Analysis` works it out from the rows, so that older files have it too.
UNFOLLOWED_MEMORY = "unfollowed_memory"
# Begins a key, before a library's name, where its segments are known and its bytes in use are not.
BLOCKS_OF = "blocks_of_"
# Ends a key where only some processes lack it. Figures are then too low.
IN_PART = "_in_part"
# A key of a device, where PyTorch maps its segments page by page.
EXPANDABLE = "expandable_segments"
# What views call each `TraceInfo.source`.
SOURCE_NAMES = dict(
    cupy="GPU recording",
    numpy="NumPy recording",
    snapshot="PyTorch memory snapshot",
    kineto="PyTorch profiler trace",
    merged="Merged recordings",
)


class Dropped(msgspec.Struct, frozen=True):
    """What the rows that went to keep a recording within `max_bytes` added up to."""

    events: int = 0
    until_ns: int | None = None
    launches: int = 0
    kernel_ns: int = 0
    copies: int = 0
    copy_bytes: int = 0
    busy_ns: int = 0
    syncs: int = 0
    peak_used_bytes: int = 0
    peak_reserved_bytes: int = 0
    peak_host_bytes: int = 0
    peak_unfollowed_bytes: int = 0


class TraceInfo(msgspec.Struct, frozen=True):
    """Where a trace came from, and what it does not hold."""

    # A key of `SOURCE_NAMES`.
    source: str = "cupy"
    title: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    # False if the recording process died before it could close its file.
    complete: bool = True
    # What is missing altogether, with a sentence that says why.
    lacks: dict[str, str] = {}
    # Sentences that every view shows: what was estimated, cut short or replayed.
    notes: tuple[str, ...] = ()
    # Events that never reached the recorder, and so are in no total.
    lost_events: int = 0
    dropped: Dropped = Dropped()
    # One for each GPU, with `name`, `total_bytes` and its limits where known.
    devices: tuple[dict[str, Any], ...] = ()
    versions: dict[str, str] = {}
    rank: int | None = None
    # "assertions", "checks", "nans", "kernel_lines", "samples" and "operands" were "on", "off" or
    # on "in part". Older files do not say.
    switches: dict[str, str] = {}
    # Whether an exception or a failing exit ended the recorded code. Older files do not say.
    ended_in_error: bool = False
    # Whether the program ended with the trace, so that no later code can want its arrays.
    ends_with_program: bool = False
    # The distinct `source`s of the traces that a merged one was made from.
    merged_from: tuple[str, ...] = ()
    # When the notebook's latest cell runs began, also those whose ranges are not in the trace.
    cell_starts_ns: tuple[int, ...] = ()
    # A pickle holds these by position, so a new one goes here.

    @property
    def sources(self) -> tuple[str, ...]:
        return self.merged_from or (self.source,)

    @property
    def has_expandable_segments(self) -> bool:
        return any(device.get(EXPANDABLE) for device in self.devices)

    def is_unknown(self, what: str) -> bool:
        """Whether the figures of a key of `lacks` are null. With no GPU, none was used: 0."""
        return what in self.lacks and (self.source != "numpy" or what == HOST_MEMORY)

    def why_lacking(self, what: str) -> str | None:
        """Why all processes, or some, lack a key of `lacks`."""
        return self.lacks.get(what) or self.lacks.get(what + IN_PART)

    def replace(self, **changes: Any) -> "TraceInfo":
        return msgspec.structs.replace(self, **changes)
