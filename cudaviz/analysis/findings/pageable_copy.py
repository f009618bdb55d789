"""Copies through ordinary host memory, which block the host and run slowly."""

from collections.abc import Iterator

import numpy as np

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import HABIT, Cause, subject, times
from cudaviz.analysis.time.lookups import TimeIndex, within
from cudaviz.trace.columns import Ints

# Pinned memory is at least twice as quick, so it saves at least this much of a transfer.
_SAVED_SHARE = 0.5
# What PCIe 4 moves from pinned memory.
_PINNED_BYTES_A_NS = 25


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, stalls = analysis.timeline, analysis.stalls
    work = timeline.work
    (chosen,) = np.nonzero(stalls.wants_pinning)
    copies = stalls.copy[chosen]
    transfer = np.zeros(len(stalls.copy), np.int64)
    transfer[chosen] = np.minimum(work.end[copies], stalls.end[chosen])
    transfer[chosen] -= np.minimum(work.start[copies], transfer[chosen])
    # A download's last piece is still to be moved out of the driver's staging buffer.
    transfer[chosen] += np.maximum(stalls.end[chosen] - work.end[copies], 0)
    costs = stalls.by_line(
        timeline,
        chosen,
        serialised=stalls.serialised,
        drained=stalls.drained * (~stalls.synced & stalls.download),
        transfer=transfer,
        rounds=_starts_a_round(analysis, chosen),
        downloads=stalls.download,
        downloaded=stalls.bytes * stalls.download,
        unsynced=~stalls.synced,
        repeated=np.append(timeline.repeated_upload, False)[stalls.copy],
    )
    serialises = costs.matters(costs["serialised"])
    slow = costs.matters((costs["transfer"] * _SAVED_SHARE).astype(np.int64))
    warning = (
        (serialises & ((costs["occurrences"] > 1) | (costs["unsynced"] > 0)))
        | (slow & (costs["rounds"] >= HABIT))
        | costs.matters(costs.habitual("drained"))
    )
    for cause in costs.causes(warning, info=serialises | costs.matters(costs["transfer"])):
        saves_ns = max(cause["serialised"], cause["drained"], _saved(cause))
        yield cause.finding(
            "pageable_copy", _message(cause), _fix(cause), chosen, saves_ns=saves_ns
        )


def _saved(cause: Cause) -> int:
    by_rate = cause["transfer"] - cause["bytes"] / _PINNED_BYTES_A_NS if cause["bytes"] else 0
    return int(max(by_rate, cause["transfer"] * _SAVED_SHARE))


def _starts_a_round(analysis: Analysis, chosen: Ints) -> Ints:
    """1 for each copy that kernels follow before its line copies again.

    That tells a loop from a program that loads its input or saves its results.
    """
    timeline, stalls = analysis.timeline, analysis.stalls
    rounds = np.zeros(len(stalls.copy), np.int64)
    chosen = chosen[stalls.resumed[chosen] >= 0]
    if len(chosen):
        work = timeline.work
        kernels = TimeIndex(work.thread[: work.kernels], work.launch[: work.kernels])
        following = kernels.first_after(work.thread[stalls.copy[chosen]], stalls.end[chosen] - 1)
        computed = (following >= 0) & (timeline.cell[following] == stalls.cell[chosen])
        chosen, following = chosen[computed], following[computed]
        _, first = np.unique(within(following, stalls.place[chosen]), return_index=True)
        rounds[chosen[first]] = 1
    return rounds


def _fix(cause: Cause) -> str:
    if 2 * cause["repeated"] > cause["occurrences"]:
        return (
            f"It seems to send the same data each time. {cause.advice.upload_once} "
            f"If it does change: {cause.advice.pin_upload}"
        )
    if not cause["downloads"]:
        return cause.advice.pin_upload
    if cause["downloads"] == cause["occurrences"]:
        less = (
            " If the host needs only a part of it, or a number such as its maximum, work that out "
            "on the GPU and fetch no more."
        )
        return cause.advice.pin_download + less * (cause["rounds"] >= HABIT)
    return (
        "If the same data goes to the GPU and back, keep it there between calls. "
        f"For what must move: {cause.advice.pin_both}"
    )


def _message(cause: Cause) -> str:
    uploads = cause["occurrences"] - cause["downloads"], cause["bytes"] - cause["downloaded"]
    ways = {"from": uploads, "into": (cause["downloads"], cause["downloaded"])}
    copied = " and ".join(
        f"{format_bytes(size / count) if size else 'data'} {way} pageable host memory "
        + times(count)
        for way, (count, size) in ways.items()
        if count
    )
    message = (
        f"{subject(cause)} copies {copied}. Such a copy blocks the host even if it is asked not "
        "to: here for "
        f"{format_duration(cause['duration'])}, of which moving the data took "
        f"{format_duration(cause['transfer'])}."
    )
    if cause["serialised"] > cause["duration"] // 10:
        message += (
            f" That kept {format_duration(cause['serialised'])} of other streams' work waiting."
        )
    return message
