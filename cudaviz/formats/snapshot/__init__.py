"""PyTorch memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them."""

from pathlib import PurePath

import msgspec

from cudaviz._util.gc_pause import gc_paused
from cudaviz.formats.file_errors import corrupt, not_a_trace
from cudaviz.formats.snapshot.conversion import snapshot_tables
from cudaviz.formats.snapshot.records import PinnedMemory, Snapshot
from cudaviz.formats.snapshot.unpickling import load_plain_data
from cudaviz.formats.source import Source
from cudaviz.trace.tables import Tables


def read_snapshot(source: Source) -> Tables:
    with gc_paused():
        data = load_plain_data(source)
        # Pickling torch.cuda.memory_snapshot() gives the segments alone.
        if isinstance(data, list) and all(isinstance(x, dict) and "blocks" in x for x in data[:1]):
            data = {"segments": data}
        if not isinstance(data, dict) or "segments" not in data:
            raise not_a_trace(source.name, "it is a pickle, but not of a memory snapshot")
        try:
            pinned = _pinned_memory(data)
            data = msgspec.convert(data, Snapshot)
            return snapshot_tables(data, pinned, PurePath(source.name).name)
        except (msgspec.ValidationError, ValueError, OverflowError) as error:
            raise corrupt(source.name, error) from None


def _pinned_memory(data: object) -> PinnedMemory | None:
    """None if its layout is unknown, which must not cost the user the devices' memory."""
    try:
        return msgspec.convert(data, PinnedMemory)
    except msgspec.ValidationError:
        return None
