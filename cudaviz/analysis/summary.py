"""The key figures of a trace."""

from typing import Any

from cudaviz.trace.columns import is_label, known
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.intervals import work_totals
from cudaviz.trace.memory import peaks_and_finals
from cudaviz.trace.tables import Tables


def summary(tables: Tables) -> dict[str, Any]:
    """A flat dict that JSON can hold. What the trace cannot know is None."""
    info = tables.info
    start_ns, end_ns = info.start_ns, info.end_ns
    return {
        **_gpu_figures(tables),
        **_memory_figures(tables),
        "assertions": tables.stored("assertions").num_rows,
        "dropped": info.dropped.events + info.lost_events,
        "duration_ns": None if start_ns is None or end_ns is None else end_ns - start_ns,
        "source": info.source,
        "complete": info.complete,
        "lacks": " ".join(dict.fromkeys(info.lacks.values())) or None,
    }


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


def _memory_figures(tables: Tables) -> dict[str, int | None]:
    figures: dict[str, int | None] = {}
    for name, value in peaks_and_finals(tables).items():
        lacking = tables.info.is_unknown(HOST_MEMORY if "host" in name else DEVICE_MEMORY)
        figures[name] = None if lacking else max(value, getattr(tables.info.dropped, name, 0))
    if not figures["peak_reserved_bytes"] and figures["peak_used_bytes"]:
        # Blocks lie in segments, so this source does not report its segments.
        figures["peak_reserved_bytes"] = figures["final_reserved_bytes"] = None
    return figures
