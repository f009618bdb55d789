"""A complex FFT of real data, of which half only mirrors the rest."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import CostByLine, subject, times
from cudaviz.analysis.time.lookups import for_each_value, sums
from cudaviz.trace.columns import Ints, Mask

_MAKES_COMPLEX = r"^cupy_copy__(float|u?int)\d+_complex"
# A ufunc's name ends in its operands' types, so this one was given no complex array as such.
_TAKES_REALS = r"^cupy_\w+__(?!\w*complex)"
_TRANSFORM = re.compile(r"cupyx?\.(scipy\.)?fft(pack)? (?P<inverse>i?)fft[2n]?")


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, work = analysis.timeline, analysis.work
    converts = timeline.kernels_like([_MAKES_COMPLEX])
    if not converts.any():
        return
    call, is_inverse = _calls(analysis, converts)
    (casts,) = np.nonzero(converts & (call >= 0) & ~is_inverse)
    if not len(casts):
        return
    inside = call >= 0
    of_calls = sums(call[inside], (work.end - work.start)[inside], len(work))
    # Each inverse whose real part is read goes with the latest transform of real data before it.
    inverses = _read_as_real(analysis, call, inside & is_inverse)
    before = np.searchsorted(casts, inverses) - 1
    is_paired = (before >= 0) & (timeline.cell[casts[before]] == timeline.cell[inverses])
    back = sums(before[is_paired], of_calls[inverses[is_paired]], len(casts))
    costs = CostByLine(
        timeline,
        place=timeline.place[casts],
        cell=timeline.cell[casts],
        start=work.start[casts],
        end=work.start[casts] + of_calls[call[casts]],
        stack=timeline.stack[casts],
        item=casts,
        duration=of_calls[call[casts]] + back,
        back=back,
    )
    matters = costs.matter_together(costs["duration"] // 2)
    for cause in costs.causes(matters & (costs["back"] > 0), info=matters):
        name = analysis.libraries.function_below_line(cause.stack_id) or ""
        if not _TRANSFORM.fullmatch(f"cupy.fft {name}"):
            continue  # A function of a library chose it.
        message = (
            f"{subject(cause)} gives real data to `{name}`, {times(cause['occurrences'])}, so half "
            "of each result only mirrors the other. The transforms took "
            f"{format_duration(cause['duration'])}"
        )
        fix = f"`r{name}` gives only the first `n // 2 + 1` values of the last axis."
        if cause["back"]:
            message += ", with the inverses of which only the real part is used"
            fix += (
                f" Go back with `ir{name}`, and give it the original shape. Cut what multiplies "
                "the spectrum to those values too. That needs a symmetric filter, such as the "
                "transform of a real array. The last digits change, which an unstable iteration "
                "can magnify."
            )
        yield cause.finding("real_fft", f"{message}.", fix, saves_ns=cause["duration"] // 2)


def _calls(analysis: Analysis, converts: Mask) -> tuple[Ints, Mask]:
    """For each item, the first of its call of an FFT, or -1, and whether that is an inverse."""
    timeline, libraries = analysis.timeline, analysis.libraries

    def transform(stack: int) -> re.Match[str] | None:
        calls = (" ".join(call) for call in libraries.calls_below_line(stack))
        return next(filter(None, map(_TRANSFORM.fullmatch, calls)), None)

    is_inside = for_each_value(timeline.stack, lambda stack: bool(transform(stack)))
    is_inside[analysis.work.kernels :] = False
    is_inverse = for_each_value(
        timeline.stack, lambda stack: bool((found := transform(stack)) and found["inverse"])
    )
    items = pd.DataFrame(dict(place=timeline.place, inside=is_inside, inverse=is_inverse))
    begins = (items != items.shift()).any(axis=1).to_numpy() | converts
    first = np.maximum.accumulate(np.where(begins, np.arange(len(items)), 0))
    return np.where(is_inside, first, -1), is_inverse


def _read_as_real(analysis: Analysis, call: Ints, is_inverse: Mask) -> Ints:
    """The calls of an inverse whose result is next given to a kernel as real numbers."""
    if not analysis.uses.operands.num_rows:
        return np.zeros(0, np.int64)
    operands = analysis.kernel_operands
    operands = operands[operands["dtype"].isin(["complex64", "complex128"])]
    items = operands["item"].to_numpy()
    following = operands.groupby("block")["item"].shift(-1, fill_value=-1).to_numpy()
    takes_reals = analysis.timeline.kernels_like([_TAKES_REALS])
    return np.unique(call[items[is_inverse[items] & (following >= 0) & takes_reals[following]]])
