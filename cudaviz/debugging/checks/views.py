"""Arrays as the probes take them: with their axes in the order of memory, and merged."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_AXES = 6
_VIEW = struct.Struct(f"Qq4B{2 * _MOST_AXES}q")
VIEW_BYTES = _VIEW.size


class Views(NamedTuple):
    """An array, then any that are broadcast to its shape."""

    packed: list[bytes]
    shape: tuple[int, ...]
    # The array's axes, outermost first, without those that repeat an element.
    order: tuple[int, ...]

    def index_of(self, position: int) -> tuple[int, ...]:
        """In the array, of the element that a probe counts as number `position`."""
        found = [0] * len(self.shape)
        for axis in reversed(self.order):
            position, found[axis] = divmod(position, self.shape[axis])
        return tuple(found)


def float_bytes(dtype: np.dtype[Any]) -> int:
    """Of one part of a complex number. It is 0 for a type that has no NaN."""
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize * (dtype.kind == "f")


def views_of(array: Any, inputs: Sequence[Any] = (), addresses: Sequence[int] = ()) -> Views | None:
    """None if too many axes are left. `addresses` stand in for those of the inputs."""
    shape, arrays = array.shape, [array, *inputs]
    starts = [array.data.ptr, *(addresses or [each.data.ptr for each in inputs])]
    order = tuple(range(len(shape)))
    if not array._c_contiguous:
        steps = _broadcast_strides(array, len(shape))
        order = tuple(sorted(filter(steps.__getitem__, order), key=lambda at: -abs(steps[at])))
    packed = []
    for each, start in zip(arrays, starts, strict=True):
        if each._c_contiguous and array._c_contiguous and each.shape == shape:
            lengths, strides = [each.size], [each.itemsize]
        else:
            steps = _broadcast_strides(each, len(shape))
            lengths, strides = _merged([(shape[at], steps[at]) for at in order])
        if len(lengths) > _MOST_AXES:
            return None
        dtype, padding = each.dtype, [0] * (_MOST_AXES - len(lengths))
        kind = min(dtype.itemsize, 16), float_bytes(dtype), dtype.kind == "i"
        axes = len(lengths), *lengths, *padding, *strides, *padding
        packed.append(_VIEW.pack(start, math.prod(lengths), *kind, *axes))
    return Views(packed, shape, order)


def _broadcast_strides(array: Any, axes: int) -> list[int]:
    own = [step * (length > 1) for length, step in zip(array.shape, array.strides, strict=True)]
    return ([0] * axes + own)[len(own) :]


def _merged(axes: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
    """The lengths and strides of as few axes as reach the same elements in the same order."""
    lengths, strides = [1], [0]
    for length, stride in axes:
        if lengths[-1] == 1 or strides[-1] == stride * length:
            lengths[-1], strides[-1] = lengths[-1] * length, stride
        elif length > 1:
            lengths.append(length)
            strides.append(stride)
    return lengths, strides


def in_words(index: tuple[int, ...]) -> str:
    return str(index[0]) if len(index) == 1 else str(index)
