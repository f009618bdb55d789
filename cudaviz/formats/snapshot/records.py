"""What a snapshot holds, in every layout since torch 1.13. It states no version."""

from typing import Annotated, Any, Literal

import msgspec

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
Device = Annotated[int, msgspec.Meta(ge=-1, le=2**15)]
Microseconds = Annotated[int, msgspec.Meta(ge=-(2**52), le=2**52)]
# Left as they are: frames are shared between entries, and are interned by identity.
Frames = Any


class FrameRecord(msgspec.Struct, gc=False):
    filename: str
    line: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    name: str = ""


class History(msgspec.Struct, gc=False):
    real_size: Size
    frames: Frames = None


class Block(msgspec.Struct, gc=False):
    size: Size
    state: Literal["active_allocated", "active_pending_free", "active_awaiting_free", "inactive"]
    address: Natural | None = None
    requested_size: Size | None = None
    frames: Frames = None
    # Until torch 2.0, newest first.
    history: list[History] = []


class Segment(msgspec.Struct, gc=False):
    address: Natural
    total_size: Size
    blocks: list[Block]
    device: Device = 0
    stream: Integer | None = None
    is_expandable: bool = False
    frames: Frames = None


class Entry(msgspec.Struct, gc=False):
    """A c10 TraceEntry."""

    action: str
    size: Natural | None = None
    addr: Natural | None = None
    stream: Integer | None = None
    time_us: Microseconds | None = None
    device_free: Natural | None = None
    frames: Frames = None


class Inferred(Entry, gc=False):
    """An entry that the history lacks, but that the rest of the snapshot proves."""


class Annotation(msgspec.Struct, gc=False):
    name: str
    stage: str
    time_us: Microseconds
    device: Device | None = None


class Snapshot(msgspec.Struct):
    segments: list[Segment]
    device_traces: list[list[Entry]] = []
    external_annotations: list[Annotation] = []


class PinnedMemory(msgspec.Struct):
    """Read apart from the rest, as PyTorch does not document its layout."""

    host_segments: list[Segment] = []
    host_traces: list[Entry | list[Entry]] = []
