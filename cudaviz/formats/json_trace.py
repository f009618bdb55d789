"""Chrome trace JSON, whether PyTorch's profiler or cudaviz wrote it."""

from pathlib import PurePath

import msgspec
import pyarrow as pa

from cudaviz.formats.chrome.events import EventStream
from cudaviz.formats.file_errors import corrupt, not_a_trace
from cudaviz.formats.kineto.conversion import kineto_tables
from cudaviz.formats.kineto.records import Envelope, Records
from cudaviz.formats.perfetto.reading import ExportedRows
from cudaviz.formats.source import Source
from cudaviz.trace.tables import Tables


def read_json_trace(source: Source) -> Tables:
    stream, exported, records = EventStream(source), ExportedRows(), Records()
    try:
        for events in stream:
            exported.add(events)
            if not exported.found:
                records.add(events)
        # The envelope may follow the events, so only now is it certain who wrote them.
        if (tables := exported.tables(stream.envelope, source.name)) is not None:
            return tables
        envelope = msgspec.json.decode(stream.envelope, type=Envelope, strict=False)
        if not records.found and envelope.schemaVersion is None:
            raise not_a_trace(source.name, "it is JSON, but has no events of PyTorch's profiler")
        return kineto_tables(records, envelope, PurePath(source.name).name, stream.repairs)
    except (OverflowError, pa.ArrowInvalid) as error:
        raise corrupt(source.name, f"a number is out of range ({error})") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise corrupt(source.name, error) from None
