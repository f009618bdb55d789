"""What each kind of CuPy call reads and writes, worked out from its arguments and result."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from cudaviz.capture.driver.cuda import LEGACY_STREAM
from cudaviz.debugging.addresses import Mode
from cudaviz.debugging.checks.host_races import Upload
from cudaviz.debugging.checks.races import Footprint


class Touch(NamedTuple):
    """A use of memory. It holds the user's MemoryPointer, so it must not outlast the call."""

    pointer: Any
    footprint: Footprint
    mode: Mode
    offsets: tuple[int, ...] = ()


class Operation(NamedTuple):
    name: str
    touches: list[Touch]
    # A stream's handle, or None for the current stream.
    stream: int | None = None
    # Where an asynchronous copy to the host goes.
    host_address: int | None = None
    upload: Upload | None = None


# From a call's instance, arguments, keyword arguments and result.
Describe: TypeAlias = Callable[[Any, Sequence[Any], dict[str, Any], Any], Operation | None]


def argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def handle_of(stream: Any) -> int | None:
    return None if stream is None else int(stream.ptr) or LEGACY_STREAM


def resolved(handle: int | None) -> int:
    """That stream's handle, or the current one's."""
    return handle or cupy.cuda.get_current_stream().ptr or LEGACY_STREAM


def footprint_of(array: Any) -> Footprint:
    if array._c_contiguous or array._f_contiguous:
        return Footprint(array.data.ptr, array.nbytes)
    return Footprint(array.data.ptr, array.itemsize, array.shape, array.strides)


def overlap(one: Any, other: Any) -> bool:
    """Whether two arrays share an element."""
    if one.data.mem.ptr != other.data.mem.ptr or not (one.size and other.size):
        return False
    return footprint_of(one).overlaps(footprint_of(other))


def _touch(array: Any, mode: Mode, offsets: tuple[int, ...] = ()) -> Touch:
    return Touch(array.data, footprint_of(array), mode, offsets)


def arrays_in(values: Iterable[object]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, cupy.ndarray):
            if value.size:
                yield value
        # A long list of numbers is not worth a search.
        elif isinstance(value, list | tuple) and value and isinstance(value[0], cupy.ndarray):
            yield from arrays_in(value)


def _from_inputs(inputs: Iterable[object], outputs: Iterable[object]) -> list[Touch]:
    written = list(arrays_in(outputs))
    touches = [_touch(array, "write") for array in written]
    for array in arrays_in(inputs):
        if all(array is not output for output in written):
            touches.append(_touch(array, "read"))
    return touches


def function(name: str | None = None, *, may_return_input: bool = False) -> Describe:
    """For a call that reads the arrays it is given and writes those it returns."""

    def describe(instance: Any, args: Any, kwargs: Any, result: Any) -> Operation | None:
        inputs = (instance, *args, *kwargs.values())
        if not any(True for _ in arrays_in([result])):
            return None
        if may_return_input and any(
            array.data.mem is result.data.mem for array in arrays_in(inputs)
        ):
            return None
        label = name or instance.name.removeprefix("cupy_")
        return Operation(label, _from_inputs(inputs, [result]))

    return describe


def in_place(name: str) -> Describe:
    """For a method that overwrites its own array."""
    return lambda array, args, kwargs, _: Operation(name, _from_inputs(args, [array]))


def get(array: Any, args: Any, kwargs: Any, result: Any) -> Operation:
    stream = handle_of(argument(args, kwargs, 0, "stream"))
    blocking = args[3] if len(args) > 3 else kwargs.get("blocking", True)
    host_address = None if blocking else result.ctypes.data
    return Operation("get", _from_inputs([array], []), stream, host_address)


def set_(array: Any, args: Any, kwargs: Any, _: Any) -> Operation:
    stream = handle_of(argument(args, kwargs, 1, "stream"))
    upload = _upload(argument(args, kwargs, 0, "arr"), array, stream, is_held=False)
    return Operation("set", _from_inputs([], [array]), stream, upload=upload)


_array = function("array", may_return_input=True)


def new_array(instance: Any, args: Any, kwargs: Any, result: Any) -> Operation | None:
    operation = _array(instance, args, kwargs, result)
    upload = _upload(argument(args, kwargs, 0, "obj"), result, None, is_held=True)
    return operation and operation._replace(upload=upload)


def _upload(source: Any, target: Any, stream: int | None, *, is_held: bool) -> Upload | None:
    """Unless CuPy had to make a copy on the host first."""
    if not isinstance(source, np.ndarray) or source.dtype != target.dtype:
        return None
    flags = source.flags
    if (flags.c_contiguous and target._c_contiguous) or (
        flags.f_contiguous and target._f_contiguous
    ):
        ends = source.ctypes.data, target.data.ptr
        return Upload(*ends, target.nbytes, target.data.device_id, is_held, bool(stream))
    return None


def is_plain_assignment(key: object, value: object) -> bool:
    """Whether `array[key] = value` copies an array to a view, perhaps without any kernel."""
    parts = key if isinstance(key, tuple) else (key,)
    return isinstance(value, cupy.ndarray) and all(
        part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
        for part in parts
    )


def assignment(array: Any, args: Any, _: Any, __: Any) -> Operation:
    key, value = args
    return Operation("assignment", _from_inputs([value], [array[key]]))


def pointer_method(name: str) -> Describe:
    """For MemoryPointer's copies and memsets, which all take (something, size, stream)."""

    def describe(pointer: Any, args: Any, kwargs: Any, _: Any) -> Operation | None:
        other = args[0] if args else kwargs.get("src", kwargs.get("mem"))
        size = int(argument(args, kwargs, 1, "size"))
        if size == 0:
            return None
        to_host = name.startswith("copy_to_host")
        touches = [Touch(pointer, Footprint(pointer.ptr, size), "read" if to_host else "write")]
        if isinstance(other, cupy.cuda.MemoryPointer):
            touches.append(Touch(other, Footprint(other.ptr, size), "read"))
        if not name.endswith("_async"):
            return Operation(name, touches, LEGACY_STREAM)
        stream = handle_of(argument(args, kwargs, 2, "stream"))
        label, address = name.removesuffix("_async"), getattr(other, "value", other)
        if to_host:
            return Operation(label, touches, stream, address)
        upload = None
        if name.startswith("copy_from") and isinstance(address, int):
            upload = Upload(address, pointer.ptr, size, pointer.device_id, False, bool(stream))
        return Operation(label, touches, stream, upload=upload)

    return describe


def custom_kernel_arguments(kernel: Any, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """The parameters of an ElementwiseKernel or ReductionKernel, each with what it was given."""
    given = (*args, kwargs["out"]) if kwargs.get("out") is not None else args
    return list(zip(kernel.in_params + kernel.out_params, given, strict=False))


def custom_kernel(kernel: Any, args: Any, kwargs: Any, result: Any) -> Operation:
    pairs = custom_kernel_arguments(kernel, args, kwargs)
    if len(pairs) == kernel.nin:
        outputs = result if isinstance(result, tuple) else (result,)
        pairs += zip(kernel.out_params, outputs, strict=False)
    touches = []
    for parameter, array in pairs:
        if isinstance(array, cupy.ndarray) and array.size:
            mode: Mode = "read" if parameter.is_const else "write"
            if not parameter.raw:
                touches.append(_touch(array, mode))
                continue
            code = str(getattr(kernel, "operation", ""))
            if mode == "write" and re.search(rf"atomic\w+\(\s*&\s*{parameter.name}\b", code):
                mode = "atomic"
            touches.append(_touch(array, mode, _raw_offsets(parameter.name, code, pairs)))
    return Operation(kernel.name.removeprefix("cupy_"), touches, handle_of(kwargs.get("stream")))


def _raw_offsets(name: str, code: str, pairs: list[tuple[Any, Any]]) -> tuple[int, ...]:
    """The added numbers and the index arrays that choose which part of a raw array is used."""
    indices = re.findall(rf"\b{name}\s*\[([^;]*?)\]", code)
    if all(index.strip() == "i" for index in indices):
        return ()
    offsets = []
    for parameter, value in pairs:
        if isinstance(value, int | np.integer):
            added = rf"(^|\+)\s*{parameter.name}\s*($|\+)"
            if all(re.search(added, index) for index in indices):
                offsets.append(int(value))
        elif isinstance(value, cupy.ndarray) and parameter.is_const and not parameter.raw:
            offsets += [value.data.ptr] if value.dtype.kind in "biu" else []
    return tuple(offsets)
