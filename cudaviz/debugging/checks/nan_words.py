"""What is said of a NaN or an infinity that an operation made."""

import math
from typing import Any, NamedTuple

import numpy as np

from cudaviz._util.units import format_count, format_list
from cudaviz.debugging.checks.reports import Problem
from cudaviz.debugging.checks.views import in_words

NAN, INFINITY = 0, 1

_NOUNS = (("NaN", "NaNs"), ("infinity", "infinities"))
_DIVISIONS = ("true_divide", "floor_divide", "remainder", "fmod", "reciprocal")
_LOGARITHMS = ("log", "log2", "log10", "log1p")
_CLIP = "Rounding may have pushed it out of range. If so, clip it first, as with `{}`."
_OUT_OF_ITS_DOMAIN = {
    **dict.fromkeys(
        _LOGARITHMS, "The logarithm of a negative number is a NaN. Find why it is negative."
    ),
    "sqrt": "The root of a negative number is a NaN. " + _CLIP.format("cp.maximum(x, 0)"),
    **dict.fromkeys(
        ("arccos", "arcsin"),
        "The input must lie from -1 to 1. " + _CLIP.format("cp.clip(x, -1, 1)"),
    ),
    "power": "A negative number has no fractional power. Take `cp.abs`, or use a complex dtype.",
    "cholesky": "The matrix is not positive definite. Add a small multiple of the identity to it.",
    **dict.fromkeys(
        ("solve", "inv"), "The matrix is singular. Use `cp.linalg.lstsq` or `cp.linalg.pinv`."
    ),
}
_BY_ZERO = (
    "The divisor is 0. Put another value in its place first, as with `cp.where(y == 0, 1, y)`, or "
    "add a small number to one that is never negative."
)


class Made(NamedTuple):
    operation: str
    kind: int
    elements: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first_index: tuple[int, ...] | None
    # At that index, by their names. None stands for a value that is gone.
    inputs: list[tuple[str | None, Any]]

    def amount(self) -> str:
        some = format_count(self.elements, *_NOUNS[self.kind])
        if math.prod(self.shape) == 1:
            return f"{'a' if self.kind == NAN else 'an'} {_NOUNS[self.kind][0]} ({self.dtype})"
        return f"{some} in a {self.shape} {self.dtype} array"

    def first(self) -> str:
        if self.first_index is None:
            return " The array held others before, so the first new one is unknown."
        values = [
            f"{name} = {_shown(value)}" if name else _shown(value) for name, value in self.inputs
        ]
        inputs = f"{'the inputs are' if len(values) > 1 else 'the input is'} {format_list(values)}"
        if math.prod(self.shape) == 1:
            return f" {inputs[0].upper()}{inputs[1:]}." if values else ""
        which = "The first is" if self.elements > 1 else "It is"
        where = f", where {inputs}" if values else ""
        return f" {which} at index {in_words(self.first_index)}{where}."


def _shown(value: Any) -> str:
    return "(overwritten)" if value is None else str(value)[:40]


def made(new: Made, had_infinities: bool) -> Problem:
    values = [
        value for _, value in new.inputs if isinstance(value, int | float | complex | np.number)
    ]
    had_infinities = had_infinities or any(not np.isfinite(value * 1.0) for value in values)
    subject = "A cast" if new.operation == "copy" else f"`{new.operation}`"
    source = "inputs that had infinities but no NaN" if had_infinities else "finite inputs"
    message = f"{subject} made {new.amount()}, from {source}.{new.first()}"
    return Problem(
        _NOUNS[new.kind][0].lower(), "warning", message, _fix(new, values, had_infinities)
    )


def _fix(new: Made, values: list[Any], had_infinities: bool) -> str:
    if had_infinities:
        return (
            "Each of `inf - inf`, `inf / inf` and `0 * inf` is a NaN. Mend the line that made the "
            "infinities, or leave them out with `cp.where(cp.isfinite(x), x, 0)`."
        )
    if new.operation in _DIVISIONS and (len(values) < len(new.inputs) or values[-1:] == [0]):
        return _BY_ZERO
    if new.operation in _LOGARITHMS and new.kind == INFINITY:
        return (
            "The logarithm of 0 is -inf. If that 0 is a probability that underflowed, work with "
            "logarithms throughout, as `cupyx.scipy.special.log_softmax` does. Else keep the input "
            "above 0, as with `cp.maximum(x, cp.finfo(x.dtype).tiny)`, which caps the result."
        )
    if new.kind == NAN or new.operation in ("solve", "inv"):
        return _OUT_OF_ITS_DOMAIN.get(
            new.operation,
            "Look for 0 / 0, for the root or logarithm of a negative number, and for an overflow "
            "on the way. If the NaNs are meant, change nothing.",
        )
    largest = f"The largest {new.dtype} is {np.finfo(new.dtype).max:.3g}."
    if new.operation in ("exp", "exp2", "expm1"):
        return (
            f"{largest} Subtract the largest value first, as a softmax does with "
            "`x - x.max(axis=-1, keepdims=True)`, or work with logarithms."
        )
    wider = "" if np.finfo(new.dtype).bits == 64 else ", or work in a wider dtype"
    by_zero = "" if new.inputs and new.inputs[0][0] is None else " Also look for a division by 0."
    return f"{largest} Scale the inputs down, or find why they grew{wider}.{by_zero}"


def put_in(new: Made, is_upload: bool) -> Problem:
    how = "came from the host" if is_upload else f"were given to `{new.operation}` as a number"
    how = how.replace("were", "was") if new.elements == 1 else how
    first = new._replace(inputs=[]).first()
    amount = new.amount()
    return Problem(
        "uploaded" if is_upload else "given",
        "info",
        f"{amount[0].upper()}{amount[1:]} {how}.{first}",
        "Nothing, if that is meant. Lines that pass them on are not reported.",
    )


def within_an_interpolator(problem: Problem) -> Problem:
    fix = "Nothing, if the result has none. Interpolators divide by 0 and then leave that out."
    return problem._replace(severity="info", fix=fix)


def left_over(operation: str) -> str:
    return (
        f"An output of `{operation}` has NaNs or infinities, and had as many before it ran, so "
        "they may be left over in memory that it does not write. Give it `cp.zeros` to find out."
    )
