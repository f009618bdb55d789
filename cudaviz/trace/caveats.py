"""What a reader of a trace must be told, worded once for every view."""

from typing import Literal, NamedTuple

from cudaviz._util.units import format_count
from cudaviz.trace.info import (
    DEVICE_MEMORY,
    GPU_ACTIVITY,
    HOST_MEMORY,
    UNFOLLOWED_MEMORY,
    TraceInfo,
)

# These two are also saved among `info.notes`, so their words must stay as files have them.
UNCLOSED = (
    "This recording is incomplete: its process was still running, or died before closing the file."
)
_STILL_EXACT = "Live blocks, peaks, totals and failures are exact."


class Caveat(NamedTuple):
    kind: Literal["incomplete", "lost", "dropped", "unfollowed", "lacks", "note"]
    sentence: str


def dropped_note(events: int, bound: str = "max_bytes", outcome: str = _STILL_EXACT) -> str:
    return f"The oldest {format_count(events, 'event')} went, to stay within {bound}. {outcome}"


def caveats(info: TraceInfo) -> list[Caveat]:
    """Each thing once, with those first that make every figure doubtful."""
    # After a merge, such a note also says which process it is true of.
    unclosed = [note for note in info.notes if note.endswith(UNCLOSED)]
    found = [Caveat("incomplete", note) for note in unclosed]
    if not (info.complete or unclosed):
        found.append(Caveat("incomplete", "This recording is incomplete: its end is missing."))
    if info.lost_events:
        lost = format_count(info.lost_events, "event")
        found.append(Caveat("lost", f"{lost} never reached the recorder, so totals are too low."))
    if info.dropped.events:
        # Not that they are exact, which other caveats or a merge may deny.
        went = dropped_note(info.dropped.events, outcome="The key figures still count them.")
        found.append(Caveat("dropped", went))
    if unfollowed := info.lacks.get(UNFOLLOWED_MEMORY):
        found.append(Caveat("unfollowed", unfollowed))
    # Nobody misses the host's arrays in a trace of a GPU.
    has_gpu = not info.lacks.keys() >= {GPU_ACTIVITY, DEVICE_MEMORY}
    for what, why in info.lacks.items():
        if why != unfollowed and not (has_gpu and what.startswith(HOST_MEMORY)):
            found.append(Caveat("lacks", why))
    found += (Caveat("note", n) for n in info.notes if not n.endswith((UNCLOSED, _STILL_EXACT)))
    first: dict[str, Caveat] = {}
    for caveat in found:
        first.setdefault(caveat.sentence, caveat)
    return list(first.values())


def sentences(info: TraceInfo) -> list[str]:
    return [caveat.sentence for caveat in caveats(info)]
