"""Data that a loop brings to the host, only to send it back."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import HABIT, Cause, CostByLine, subject, times
from cudaviz.analysis.time.lookups import TimeIndex, within
from cudaviz.analysis.time.stalls import SCALAR_BYTES
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.stacks import place


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, work = analysis.timeline, analysis.work
    trips = _trips(analysis)
    if len(trips) < HABIT:
        return
    down, up = trips["down"].to_numpy(), trips["up"].to_numpy()
    # The copies, and what their lines cost beside them: staging, allocating and new host arrays.
    ends = pd.DataFrame(dict(item=np.append(down, up)))
    ends = ends.assign(cell=timeline.cell[ends["item"]], place=timeline.place[ends["item"]])
    idle = analysis.idle.at_lines(ends["cell"].to_numpy(), ends["place"].to_numpy())
    copies = pd.Series(within(timeline.cell, timeline.place)[work.kernels :]).value_counts()
    idle = idle // copies[within(ends["cell"].to_numpy(), ends["place"].to_numpy())].to_numpy()
    running = work.end[ends["item"]] - work.start[ends["item"]]
    costs = CostByLine(
        timeline,
        place=timeline.place[down],
        cell=timeline.cell[down],
        start=work.launch[down],
        end=work.end[up],
        stack=timeline.stack[down],
        item=down,
        duration=(idle + running).reshape(2, -1).sum(axis=0),
        bytes=2 * trips["bytes"].to_numpy(),
        seen=trips["is_seen"].to_numpy(),
    )
    warning = costs.matters(costs.habitual("duration"))
    for cause in costs.causes(warning, info=np.zeros_like(warning)):
        places = pd.unique(timeline.place[up[cause.events]]).tolist()
        uploads = list(map(timeline.file_and_line, places))
        is_seen = 2 * cause["seen"] >= cause["occurrences"]
        yield cause.finding(
            "round_trip",
            _message(analysis, cause, uploads[0], is_seen),
            f"{'Keep it' if is_seen else 'If that is the same data, keep it'} on the GPU from one "
            f"round to the next: {cause.advice.keep_on_the_gpu}. Fetch it once, after the loop.",
            saves_ns=cause["duration"],
            covers=tuple(uploads),
        )


def _trips(analysis: Analysis) -> pd.DataFrame:
    """Each upload that undoes a download for which the host had waited, as items of work."""
    timeline, stalls, work = analysis.timeline, analysis.stalls, analysis.work
    copies = timeline.copies
    downs = stalls.copy[stalls.download & (stalls.bytes > SCALAR_BYTES)]
    is_upload = is_label(copies, "kind", "host_to_device") & (ints(copies, "bytes") > SCALAR_BYTES)
    ups = work.copy_items(np.flatnonzero(is_upload))
    ups = ups[ups >= 0]
    if min(len(downs), len(ups)) < HABIT:
        return pd.DataFrame()
    size = work.join(0, ints(copies, "bytes"))
    down_keys, up_keys = (
        within(within(work.thread[each], timeline.cell[each]), size[each]) for each in (downs, ups)
    )
    latest = TimeIndex(down_keys, work.launch[downs]).last_until(up_keys, work.launch[ups])
    down, kernels = (
        downs[latest],
        TimeIndex(work.thread[: work.kernels], work.launch[: work.kernels]),
    )
    between = [kernels.count_until(work.thread[ups], work.launch[each]) for each in (down, ups)]
    trips = pd.DataFrame(
        dict(
            up=ups,
            down=down,
            bytes=size[ups],
            is_seen=np.asarray(copies["returning"].fill_null(False), bool)[work.rows(ups)],
            line=within(up_keys, timeline.place[ups]),
            down_line=within(up_keys, timeline.place[down]),
            is_prompt=(latest >= 0) & (between[0] == between[1]),
        )
    )
    # If the host changed the data, only the order tells. A loop over new inputs begins with an
    # upload and ends with a download, and a step on the host has each download before its upload.
    lines = trips.groupby("line")
    downloads = pd.Series(within(down_keys, timeline.place[downs])).value_counts()
    is_step = lines["is_prompt"].transform("all") & (lines["down_line"].transform("nunique") == 1)
    is_step &= lines["down"].transform("nunique") == lines["up"].transform("size")
    is_step &= lines["up"].transform("size") == trips["down_line"].map(downloads)
    return trips[(latest >= 0) & (trips["is_seen"] | is_step)]


def _message(
    analysis: Analysis, cause: Cause, upload: tuple[str | None, int | None], is_seen: bool
) -> str:
    size = format_bytes(cause["bytes"] / cause["occurrences"] / 2)
    sender = "" if upload == (cause.file, cause.line) else f"{place(analysis, *upload)} "
    return (
        f"{subject(cause)} brings {size} to the host, and {sender}then sends "
        f"{'the same data' if is_seen else 'as much'} back. That happened "
        f"{times(cause['occurrences'])}, and took {format_duration(cause['duration'])}."
    )
