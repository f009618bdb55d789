"""The key figures of each GPU, worded once for every view."""

from collections.abc import Iterable
from typing import NamedTuple

from cudaviz._util.units import format_bytes, format_count, format_share
from cudaviz.analysis.summary import busy_share, memory_figures, recorded_span
from cudaviz.trace.gpus import Gpu, Gpus
from cudaviz.trace.info import GPU_ACTIVITY
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import Unfollowed


class GpuFigures(NamedTuple):
    """As in the summary. What the trace cannot know is None."""

    name: str
    device: int | None
    peak_used_bytes: int | None
    final_used_bytes: int | None
    peak_reserved_bytes: int | None
    final_reserved_bytes: int | None
    # None unless it is more than libraries' usual workspaces.
    peak_unfollowed_bytes: int | None
    busy_share: float | None
    # As "ran out of memory".
    failure: str | None

    @property
    def phrase(self) -> str:
        said = (
            (self.peak_used_bytes, "peak {} used"),
            (self.peak_reserved_bytes, "{} reserved"),
            (self.final_used_bytes, "{} used at the end"),
            (self.peak_unfollowed_bytes, "peak {} not followed"),
        )
        parts = [words.format(format_bytes(size)) for size, words in said if size is not None]
        if self.busy_share is not None:
            parts.append(f"busy {format_share(self.busy_share)} of the time")
        return "; ".join(filter(None, (", ".join(parts), self.failure)))


def gpu_figures(gpus: Gpus, gpu: Gpu, own: Tables, unfollowed: Unfollowed) -> GpuFigures:
    """`own` has the rows of `gpu` alone."""
    memory, info = memory_figures(own), own.info
    if gpus.has_unplaced_peak:
        memory |= dict(peak_used_bytes=None, peak_reserved_bytes=None)
    # Dropped work is known only for all GPUs together.
    is_timed = GPU_ACTIVITY not in info.lacks and info.dropped.until_ns is None
    return GpuFigures(
        gpu.name,
        gpu.device,
        memory["peak_used_bytes"],
        memory["final_used_bytes"],
        memory["peak_reserved_bytes"],
        memory["final_reserved_bytes"],
        unfollowed.peak if unfollowed.matters else None,
        busy_share(own, recorded_span(own)) if is_timed else None,
        _failure(own),
    )


def failures(figures: Iterable[GpuFigures]) -> list[str]:
    """A sentence for each GPU that failed."""
    return [f"{sentence_start(gpu.name)} {gpu.failure}." for gpu in figures if gpu.failure]


def sentence_start(name: str) -> str:
    return name[:1].upper() + name[1:]


def _failure(own: Tables) -> str | None:
    refusals, assertions, faults = (
        own.stored(n).num_rows for n in ("ooms", "assertions", "faults")
    )
    said = (
        (refusals, "ran out of memory" + f" {refusals:,} times" * (refusals > 1)),
        (assertions, f"had {format_count(assertions, 'failed assertion')}"),
        (faults, "had a fatal fault"),
    )
    return " and ".join(words for count, words in said if count) or None
