"""Index arrays that are out of range, where NumPy raises IndexError and CuPy wraps around."""

import struct
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from cudaviz.debugging.checks.cupy_calls import calls_in_cupy
from cudaviz.debugging.checks.probes import Job, Verdict, origin
from cudaviz.debugging.checks.reports import Problem, Reports
from cudaviz.debugging.checks.views import in_words, views_of

# CuPy's kernels, with the names of their parameters for the indices and for the axis's length.
_SCATTERS = ("update", "add", "sub", "max", "min", "and", "or", "xor")
_KERNELS = {
    **dict.fromkeys(("cupy_take", "cupy_take_scalar"), ("indices", "index_range")),
    **{f"cupy_scatter_{operation}": ("indices", "adim") for operation in _SCATTERS},
    "cupy_prepare_array_indexing": ("s", "len"),
}
# These hand the user's indices on. Other functions of CuPy's may wrap their own on purpose.
_PASSING_ON = (
    "take",
    "take_along_axis",
    "put_along_axis",
    "scatter_add",
    "scatter_max",
    "scatter_min",
)
_LENGTH = struct.Struct("q")
_FIX = (
    "Find out why the index is out of range: a bin at the upper edge and a count from 1 are usual "
    "causes. `cp.clip(indices, 0, {last})` keeps it inside. If it is meant to wrap, write "
    "`indices % {length}`."
)


def are_the_users(kernel: str) -> bool:
    """Whether a kernel that is being called takes indices that come from outside CuPy."""
    return kernel in _KERNELS and all(name in _PASSING_ON for _, name in calls_in_cupy())


def indices_and_length(kernel: Any, args: Sequence[Any]) -> tuple[Any, Any]:
    """By name, as CuPy 14.3 has dropped a parameter. CuPy 14 adds an underscore to some."""
    names = [parameter.name.rstrip("_") for parameter in kernel.in_params]
    indices, length = _KERNELS[kernel.name]
    return args[names.index(indices)], args[names.index(length)]


def check(job: Job, reports: Reports, kernel: str, indices: Any, length: int) -> None:
    """Before the kernel runs, as an assignment may overwrite its own indices."""
    columns = dict(origin(job), kernel=kernel.removeprefix("cupy_"))
    if not isinstance(indices, cupy.ndarray):
        if length and not -length <= indices < length:
            reports.add(
                "wrapped_index", _problem(kernel, int(indices), length), elements=1, **columns
            )
        return
    if not (
        length and indices.size and indices.dtype.kind in "iu" and (views := views_of(indices))
    ):
        return
    # CuPy has yet to allow access to another device's array, or to refuse it.
    if indices.data.device_id != job.probes.device:
        return
    dtype = indices.dtype

    def report(verdicts: list[Verdict]) -> None:
        (verdict,) = verdicts
        # CuPy has given the indices further axes of its own.
        kept = sorted(axis for axis in views.order if views.shape[axis] > 1)
        index = tuple(views.index_of(verdict.firsts[0])[axis] for axis in kept)
        value = int(np.frombuffer(verdict.value(0, 0), dtype, 1)[0])
        problem = _problem(kernel, value, length, verdict.counts[0], index)
        reports.add(
            "wrapped_index", problem, elements=verdict.counts[0], index=list(index), **columns
        )

    job.ask("scan_indices", _LENGTH.pack(length) + views.packed[0], indices.nbytes)
    job.finish(report)


def _problem(
    kernel: str, value: int, length: int, count: int = 1, index: tuple[int, ...] = ()
) -> Problem:
    does = "writes" if "scatter" in kernel else "reads" if "take" in kernel else "uses"
    message = (
        f"Index {value} is out of range for an axis of length {length:,}. NumPy would raise "
        f"IndexError, and CuPy wraps it around and {does} element {value % length}."
    )
    if index:
        message += f" It is at position {in_words(index)} of the index array"
        message += f", and the first of {count:,} such." if count > 1 else "."
    return Problem("range", "warning", message, _FIX.format(last=length - 1, length=length))
