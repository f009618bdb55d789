"""Letting old events go while their totals, peaks and live blocks stay exact."""

from collections.abc import Callable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.info import Dropped
from cudaviz.trace.intervals import busy_ns, time_span, work_totals
from cudaviz.trace.memory import live_before, peaks_and_finals
from cudaviz.trace.schema import FRAMES, STREAM
from cudaviz.trace.tables import Tables


def fold(
    lasting: Tables,
    dropped: Dropped,
    oldest: Tables,
    kept_work_starting_before: Callable[[int], list[Tables]],
) -> tuple[Tables, Dropped]:
    """The lasting frames and the totals, once the events in `oldest` are gone."""
    until_ns = max(dropped.until_ns or 0, time_span(oldest)[1] or 0)
    memory = oldest.replace(baseline=lasting.stored("baseline"), pools=lasting.stored("pools"))
    totals = work_totals(oldest)
    # Time that kept work also covers is counted with that work.
    kept = [frame for part in kept_work_starting_before(until_ns) for frame in _work(part)]
    if kept:
        totals["busy_ns"] = busy_ns(*_work(oldest), *kept) - busy_ns(*kept)
    totals["events"] = sum(table.num_rows for table in oldest.filled.values())

    figures = {name: getattr(dropped, name) + total for name, total in totals.items()}
    for name, peak in peaks_and_finals(memory).items():
        if name.startswith("peak"):
            figures[name] = max(getattr(dropped, name), peak)
    streams = lasting.stored("streams")
    lasting = lasting.replace(
        baseline=live_before(memory, memory.stored("allocator").num_rows),
        streams=streams.filter(~_gone_before(dropped.until_ns or 0, lasting)),
    )
    return lasting, msgspec.structs.replace(dropped, until_ns=until_ns, **figures)


def _gone_before(time_ns: int, lasting: Tables) -> pc.Expression:
    """Streams that no kept row can refer to."""
    referring = [
        chunk
        for name, table in lasting.filled.items()
        for column in FRAMES[name].having(STREAM.role)
        if name != "streams"
        for chunk in table[column].chunks
    ]
    destroyed = pc.field("destroyed_ns").is_valid() & (pc.field("destroyed_ns") < time_ns)
    return destroyed & ~pc.field("id").isin(pa.chunked_array(referring, STREAM.type).unique())


def _work(tables: Tables) -> tuple[pa.Table, pa.Table]:
    return tables.stored("launches"), tables.stored("copies")
