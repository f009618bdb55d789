"""The host waits for the GPU at a line that does not look as if it would."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import Cause, named, subject, times
from cudaviz.analysis.time.lookups import for_each_value
from cudaviz.analysis.time.masks import cost_of_masked_assignments
from cudaviz.analysis.time.stalls import taken_over

# The libraries' functions that are there to wait.
_WAITS = re.compile(r"(?<!a)sync|wait|benchmark|timeit|barrier|elapsed|until_ready", re.I)
# The text of a line only chooses the words of its fix.
_BRANCH = re.compile(r"^(if|elif|while|assert)\b|\bif\b.*\belse\b")
_CONVERSION = re.compile(r"\b(float|int|bool|complex|print|str)\(|\.item\(|\bf[\"']")
_FETCH = re.compile(r"\.(get|cpu|numpy|tolist)\(|asnumpy")
_INDEXING = re.compile(r"[\w\])]\[")

# Below this share of the gain, a fix at one line disappoints.
_GAINED_ALONE = 0.67
_LATER = "or do this only after every stream has its work"


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, stalls = analysis.timeline, analysis.stalls
    has_copy = stalls.copy >= 0
    unannounced = ~has_copy & ~stalls.on_event
    unannounced[unannounced] = for_each_value(
        stalls.stack[unannounced], partial(_is_unasked, analysis)
    )
    hidden = stalls.scalar | unannounced
    # A larger `.get()` is plain to see, but not that it holds back the other streams.
    (chosen,) = np.nonzero(hidden | (has_copy & stalls.download & ~stalls.wants_pinning))
    costs = stalls.by_line(
        timeline,
        chosen,
        serialised=stalls.serialised,
        drained=stalls.drained * hidden,
        mid_run=(stalls.end - stalls.start) * (hidden & (stalls.resumed >= 0)),
        scalars=stalls.scalar,
        copies=has_copy,
        uploads=has_copy & ~stalls.download,
        hidden=hidden,
        masking=cost_of_masked_assignments(timeline, stalls, analysis.idle),
    )
    repeated = costs["occurrences"] > 1
    serialises = costs.matters(costs["serialised"])
    warning = serialises & (repeated | (costs["hidden"] > 0))
    warning |= costs.matters(costs.habitual("drained"))
    warning |= costs.matter_together(costs.habitual("masking"))
    remark = serialises | costs.matters(costs["mid_run"] * repeated)
    for cause in costs.causes(warning, info=remark):
        saves_ns = max(cause["serialised"], cause["drained"], cause["masking"])
        message, fix = _message(cause), _fix(analysis, cause)
        if cause.severity == "warning" and saves_ns > max(cause["serialised"], cause["masking"]):
            alone_ns, places = taken_over(timeline, stalls, chosen[cause.events])
            if places and alone_ns < _GAINED_ALONE * saves_ns:
                message += (
                    f" The host waits again soon after, at {named(timeline, places)}, so mending "
                    f"this line alone gains only {format_duration(alone_ns)}."
                )
                fix += " Take those later waits away too."
        yield cause.finding("hidden_sync", message, fix, chosen, saves_ns=saves_ns)


def _is_unasked(analysis: Analysis, stack_id: int) -> bool:
    """Whether a sync came from a library's function that has another purpose."""
    called = analysis.libraries.calls_below_line(stack_id)
    return bool(called) and not any(_WAITS.search(function) for _, function in called)


def _message(cause: Cause) -> str:
    count = cause["occurrences"]
    if cause["copies"] and cause["bytes"]:
        purpose = f"to copy {format_bytes(cause['bytes'] / cause['copies'])}"
        if cause["copies"] > 1:
            purpose += " at a time" if cause["scalars"] == cause["copies"] else " on average"
    else:
        purpose = "inside a library call"
    if cause["serialised"] >= max(cause["drained"], cause["duration"] // 10):
        effect = f"That kept {format_duration(cause['serialised'])} of other streams' work waiting."
    elif cause["masking"] > cause["drained"]:
        effect = (
            "It assigns through a boolean mask, which has to be counted each time. That cost "
            f"{format_duration(cause['masking'])}."
        )
    elif cause.severity == "warning":
        effect = f"That left the GPU idle for {format_duration(cause['drained'])}."
    else:
        effect = "The GPU had work for most of that time, so little was lost."
    return (
        f"{subject(cause)} blocks the host {times(count)}, for "
        f"{format_duration(cause['duration'])} in all, {purpose}. {effect}"
    )


def _fix(analysis: Analysis, cause: Cause) -> str:
    code, where = cause.source.split("  #")[0], cause.advice.where
    if cause["copies"] and not cause["scalars"]:
        return f"{cause.advice.download} and synchronise before the host reads it, {_LATER}."
    if cause["uploads"] == cause["occurrences"]:
        return (
            "Sending a small value to the GPU waits for its stream. Send the values once, before "
            f"the loop, or pass them as plain numbers, {_LATER}."
        )
    if cause["masking"]:
        return (
            f"Write `x[...] = {where}(mask, value, x)`, which counts nothing. The value is a "
            "number, or the same formula over the whole arrays. If the mask never changes, take "
            f"{cause.advice.indices_of_mask} once, and index with that."
        )
    function = analysis.libraries.function_below_line(cause.stack_id)
    if function not in (None, "asnumpy"):
        return (
            f"`{function}` needs a result from the GPU before it can return. "
            f"Call it less often, on more data at once, {_LATER}. "
            f"{cause.advice.small_on_the_host}".rstrip()
        )
    if _BRANCH.search(code):
        return (
            f"A test of a GPU value has to fetch it. Choose on the GPU with `{where}`, "
            f"test only every so many steps if a few more do no harm, {_LATER}."
        )
    if _CONVERSION.search(code) or _FETCH.search(code):
        return f"Keep the values as GPU arrays and fetch them together after the loop, {_LATER}."
    if _INDEXING.search(code):
        return (
            "A boolean mask has to fetch its count to size the result. "
            f"Keep the shape with `{where}(mask, values, 0)` if zeros leave your result as it is, "
            f"as in a sum, {_LATER}."
        )
    return (
        f"Keep scalars on the GPU, use `{where}` in place of an `if`, or of a boolean mask if "
        f"zeros leave your result as it is, make the call less often, {_LATER}."
    )
