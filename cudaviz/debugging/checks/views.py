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
    if all(each._c_contiguous and each.shape == shape for each in arrays):
        order, lengths = tuple(range(len(shape))), [array.size]
        strides = [[each.itemsize] for each in arrays]
    else:
        steps = [_broadcast_strides(each, len(shape)) for each in arrays]
        order = tuple(
            sorted(
                (at for at, step in enumerate(steps[0]) if step), key=lambda at: -abs(steps[0][at])
            )
        )
        lengths, strides = _merged(
            [shape[at] for at in order], [[each[at] for at in order] for each in steps]
        )
    if len(lengths) > _MOST_AXES:
        return None
    padding, size = [0] * (_MOST_AXES - len(lengths)), math.prod(lengths)
    packed = [
        _VIEW.pack(
            *(start, size, min(each.itemsize, 16), float_bytes(each.dtype), each.dtype.kind == "i"),
            *(len(lengths), *lengths, *padding, *own, *padding),
        )
        for each, start, own in zip(arrays, starts, strides, strict=True)
    ]
    return Views(packed, shape, order)


def _broadcast_strides(array: Any, axes: int) -> list[int]:
    own = [step * (length > 1) for length, step in zip(array.shape, array.strides, strict=True)]
    return ([0] * axes + own)[len(own) :]


def _merged(lengths: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    if not lengths:
        return [1], [[0] for _ in strides]
    for at in reversed(range(1, len(lengths))):
        if all(each[at - 1] == each[at] * lengths[at] for each in strides):
            lengths[at - 1] *= lengths.pop(at)
            for each in strides:
                del each[at - 1]
    return lengths, strides


def in_words(index: tuple[int, ...]) -> str:
    return str(index[0]) if len(index) == 1 else str(index)
