"""The key figures of a trace."""

from collections.abc import Sequence
from typing import Any

from cudaviz.trace.columns import is_label, known
from cudaviz.trace.gpus import highest
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.intervals import time_span, timed_spans, union, work_totals
from cudaviz.trace.memory import peaks_and_finals
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import Unfollowed


def summary(
    tables: Tables, unfollowed: Unfollowed, of_each_gpu: Sequence[Tables]
) -> dict[str, Any]:
    """A flat dict that JSON can hold. What the trace cannot know is None."""
    info = tables.info
    gpu, span = _gpu_figures(tables), recorded_span(tables)
    return {
        **gpu,
        "busy_share": None if gpu["busy_ns"] is None else busy_share(tables, span),
        **memory_figures(tables, of_each_gpu),
        "peak_unfollowed_bytes": unfollowed.peak if unfollowed.is_known else None,
        "final_unfollowed_bytes": unfollowed.final if unfollowed.is_known else None,
        "assertions": tables.stored("assertions").num_rows,
        "dropped": info.dropped.events + info.lost_events,
        "duration_ns": span and span[1] - span[0],
        "source": info.source,
        "complete": info.complete,
        "lacks": " ".join(dict.fromkeys(info.lacks.values())) or None,
    }


def recorded_span(tables: Tables) -> tuple[int, int] | None:
    """What the one duration is of. A recording that still runs reaches to its latest event."""
    start_ns, end_ns = tables.info.start_ns, tables.info.end_ns
    if end_ns is None:
        end_ns = time_span(tables)[1]
    return None if start_ns is None or end_ns is None else (start_ns, max(start_ns, end_ns))


def _gpu_figures(tables: Tables) -> dict[str, int | None]:
    totals = work_totals(tables)
    if tables.info.is_unknown(GPU_ACTIVITY):
        return dict.fromkeys(totals)
    figures: dict[str, int | None] = {
        name: total + getattr(tables.info.dropped, name) for name, total in totals.items()
    }
    launches, copies = tables.stored("launches"), tables.stored("copies")
    if not known(copies, "bytes")[~is_label(copies, "kind", "memset")].all():
        figures["copy_bytes"] = None
    if launches.num_rows and not known(launches, "end_ns").any() and not figures["kernel_ns"]:
        figures["kernel_ns"] = figures["busy_ns"] = None
    return figures


def busy_share(tables: Tables, span: tuple[int, int] | None) -> float | None:
    if span is None or span[0] == span[1]:
        return None
    spans = union(*timed_spans(tables.stored("launches"), tables.stored("copies")))
    # Work that reaches beyond a window is in `busy_ns` whole, and here only for its part inside.
    starts, ends = (times.clip(*span) for times in spans)
    busy_ns = int((ends - starts).sum()) + tables.info.dropped.busy_ns
    return min(busy_ns / (span[1] - span[0]), 1.0)


def memory_figures(tables: Tables, of_each_gpu: Sequence[Tables] = ()) -> dict[str, int | None]:
    """No GPU can use another's memory, so each figure is that of the GPU with most."""
    figures: dict[str, int | None] = {}
    for name, value in highest(map(peaks_and_finals, of_each_gpu or [tables])).items():
        lacking = tables.info.is_unknown(HOST_MEMORY if "host" in name else DEVICE_MEMORY)
        figures[name] = None if lacking else max(value, getattr(tables.info.dropped, name, 0))
    if not figures["peak_reserved_bytes"] and figures["peak_used_bytes"]:
        # Blocks lie in segments, so this source does not report its segments.
        figures["peak_reserved_bytes"] = figures["final_reserved_bytes"] = None
    return figures
