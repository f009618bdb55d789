"""Whether the arguments of a raw kernel suit its parameters.

CuPy copies each argument's bytes as they are, with no conversion, so the kernel reads the first
`parameter.size` of them as its own type.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaviz._util.units import format_count
from cudaviz.debugging.checks.reports import Problem, name_argument
from cudaviz.debugging.checks.signature import CType, Parameter

# No device memory lies below this, so a smaller integer is a number and no address.
_LOWEST_ADDRESS = 2**32
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}
_STRIDE_NAME = re.compile(r"stride|pitch|step|^ld|^inc", re.I)


class DeviceArray(NamedTuple):
    """What the checks need of a CuPy array."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    contiguous: bool
    # Set only for an array that is not on the current device.
    other_device: int | None = None
    reachable: bool = True


def judge(
    kernel: str, parameters: Sequence[Parameter] | None, arguments: Sequence[object]
) -> Iterator[tuple[int | None, Problem]]:
    """The problems of one launch, each with its argument's position."""
    if parameters is None:
        parameters = [Parameter()] * len(arguments)
    if len(parameters) != len(arguments):
        yield None, _wrong_count(kernel, parameters, len(arguments))
        return
    for position, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
        if isinstance(argument, DeviceArray):
            problems = list(_judge_array(parameter, argument, parameters, arguments))
        else:
            problems = [problem] if (problem := _judge_value(parameter, argument)) else []
        for problem in problems:
            subject = f"In `{kernel}`, {name_argument(position, parameter.name)}"
            yield position, problem._replace(message=f"{subject} {problem.message}")


def _wrong_count(kernel: str, parameters: Sequence[Parameter], given: int) -> Problem:
    names = [f"`{parameter.name}`" for parameter in parameters if parameter.name]
    named = len(names) == len(parameters) > 0
    message = f"`{kernel}` takes {format_count(len(parameters), 'argument')}"
    message += f" ({', '.join(names)}), but got {given}." if named else f", but got {given}."
    if given > len(parameters):
        message += f" Those from argument {len(parameters)} on are ignored."
    else:
        message += f" Argument {given}{f' ({names[given]})' if named else ''} has no value."
    return Problem("count", "error", message, "Pass one argument for each parameter, in order.")


def _judge_value(parameter: Parameter, argument: object) -> Problem | None:
    if isinstance(argument, np.ndarray) and (argument.size != 1 or parameter.pointer):
        if not (argument.size == 1 and _is_address(argument.flat[0])):
            return Problem(
                "host_array",
                "error",
                f"is a host array (NumPy, shape {argument.shape}), which a kernel cannot read.",
                "Copy it to the GPU with `cp.asarray`.",
            )
        return None
    if isinstance(argument, list | tuple | str | dict | range):
        return Problem(
            "python_object",
            "error",
            f"is a Python {type(argument).__name__} on the host, which a kernel cannot read.",
            "Pass a CuPy array, made with `cp.asarray`, or a NumPy scalar.",
        )
    if argument is None and parameter.pointer is False and parameter.type:
        return _wrong_scalar(parameter.type, "None")
    value = _as_scalar(argument.flat[0] if isinstance(argument, np.ndarray) else argument)
    if value is None:
        return None
    if parameter.pointer:
        if _is_address(value):
            return None
        return Problem(
            "not_an_array",
            "error",
            f"is {_describe_pointer(parameter)}, but got {_describe_scalar(argument, value)}.",
            "Pass a CuPy array, and check the order of the arguments.",
        )
    if parameter.type:
        return _judge_number(parameter.type, argument, value)
    if parameter.size in _INTEGERS and not _fits(value, parameter.size):
        return Problem(
            "scalar",
            "error",
            f"takes {parameter.size} bytes, but got {_describe_scalar(argument, value)}.",
            "Pass a NumPy scalar of the parameter's type, such as `np.float32(...)`.",
        )
    return None


def _as_scalar(argument: object) -> Any:
    """A number as CuPy will pass it, or None for anything else."""
    if isinstance(argument, np.number | np.bool_):
        return argument
    if isinstance(argument, bool | int | float | complex):
        value = np.asarray(argument)
        return None if value.dtype == object else value[()]
    return None


def _is_address(value: Any) -> bool:
    if not isinstance(value, np.int64 | np.uint64 | np.longlong | np.ulonglong):
        return False
    return not value or int(value) >= _LOWEST_ADDRESS


def _fits(value: Any, size: int) -> bool:
    """Whether a parameter of which only the size is known may get `value` whole."""
    if value.itemsize == size or value.dtype.kind == "b":
        return True
    if value.itemsize < size:
        return False
    whole = value.dtype.kind in "iu" and -(2 ** (8 * size - 1)) <= int(value) < 2 ** (8 * size)
    return bool(whole or value == 0)


def _judge_number(ctype: CType, argument: object, value: Any) -> Problem | None:
    if ctype.lanes > 1:
        if value.itemsize == ctype.size * ctype.lanes:
            return None
        return _wrong_scalar(ctype, _describe_scalar(argument, value))
    wanted = _dtype(ctype)
    if value.dtype == wanted:
        return None
    given = _describe_scalar(argument, value)
    # CuPy's buffer for a scalar starts as zeros, which widens a flag.
    flag = value.dtype.kind == "b" and wanted.kind in "iu"
    if value.itemsize < ctype.size and not flag:
        return _wrong_scalar(ctype, given)
    data = value.tobytes().ljust(ctype.size, b"\0")
    received = np.frombuffer(data, np.uint8 if ctype.kind == "b" else wanted, count=1)[0]
    if received.item() != value.item():
        return _wrong_scalar(ctype, f"{given}, which the kernel reads as {received!s}")
    if value.itemsize == ctype.size and value.dtype.kind in "iu" and ctype.kind in "iu":
        return None
    return Problem(
        "scalar",
        "info",
        f"is {_describe_type(ctype)}, and got {given}. This value arrives intact.",
        f"Nothing is wrong yet. `np.{wanted.type.__name__}(...)` states the type.",
    )


def _wrong_scalar(ctype: CType, given: str) -> Problem:
    fix = f"Pass `np.{_dtype(ctype).type.__name__}(...)`: CuPy does not convert scalars."
    if ctype.lanes > 1:
        fix = f"Pass one value of a structured dtype with {ctype.lanes} {_dtype(ctype)} fields."
    return Problem("scalar", "error", f"is {_describe_type(ctype)}, but got {given}.", fix)


def _judge_array(
    parameter: Parameter,
    array: DeviceArray,
    parameters: Sequence[Parameter],
    arguments: Sequence[object],
) -> Iterator[Problem]:
    if not parameter.pointer and (problem := _array_for_scalar(parameter, array)):
        yield problem
        return
    use = parameter.use
    if 0 in array.shape or (use and not use.mode and not use.escapes):
        return
    if array.other_device is not None:
        yield _on_other_device(array)
    if parameter.pointer and parameter.type and (problem := _judge_dtype(parameter.type, array)):
        yield problem
    # A larger parameter may be a CArray, which carries its strides.
    if not array.contiguous and (parameter.pointer or (parameter.size == 8 and not use)):
        yield _judge_layout(array, parameters, arguments)


def _array_for_scalar(parameter: Parameter, array: DeviceArray) -> Problem | None:
    ctype = parameter.type
    if ctype is None and (parameter.size or 8) >= 8:
        return None
    # A 64-bit integer may be an address, which the kernel casts.
    if ctype and ctype.kind in "iu" and ctype.size == 8 and array.shape:
        return None
    wanted = _describe_type(ctype) if ctype else f"a {parameter.size}-byte scalar"
    return Problem(
        "not_a_scalar",
        "error",
        f"is {wanted}, but got a CuPy array of shape {array.shape}, "
        "so the kernel reads the array's address as its value.",
        "Pass a NumPy scalar, such as `array.get()[()]`, or make the parameter a pointer.",
    )


def _on_other_device(array: DeviceArray) -> Problem:
    where = f"is on device {array.other_device}, and the kernel runs on another"
    fix = f"Launch inside `with cp.cuda.Device({array.other_device}):`, or `.copy()` it here."
    if array.reachable:
        return Problem("device", "info", f"{where}, which can reach it, but more slowly.", fix)
    return Problem("device", "error", f"{where}, which has no peer access to it.", fix)


def _judge_dtype(ctype: CType, array: DeviceArray) -> Problem | None:
    given, wanted = array.dtype, _dtype(ctype)
    if given == wanted or given.kind not in "biufc":
        return None
    kinds = {given.kind, wanted.kind}
    parts = [dtype.itemsize // (2 if dtype.kind == "c" else 1) for dtype in (given, wanted)]
    if kinds == {"c", "f"} and parts[0] == parts[1] and ctype.lanes > 1:
        return None
    message = f"points to {_c_name(ctype)}, but got an array of {given}"
    fix = f"Convert it with `.astype(cp.{wanted.type.__name__})`, or change the parameter's type."
    # Each of these is a usual way to look at the same bits on purpose.
    deliberate = (
        (kinds <= set("biu") and given.itemsize == wanted.itemsize)
        or (kinds == {"c", "f"} and parts[0] == parts[1] and given.kind == "c")
        or (ctype.kind in "iu" and (ctype.size == 1 or ctype.size * ctype.lanes == 16))
        or (kinds == {"f", "u"} and given.itemsize == wanted.itemsize == 2)
    )
    if deliberate:
        return Problem("dtype", "info", f"{message}. That works if it is meant.", fix)
    return Problem("dtype", "error", f"{message}, whose bytes the kernel misreads.", fix)


def _judge_layout(
    array: DeviceArray, parameters: Sequence[Parameter], arguments: Sequence[object]
) -> Problem:
    message = f"has shape {array.shape} and strides {array.strides}, and is not C-contiguous"
    fix = "Pass `cp.ascontiguousarray(...)`, or pass the strides and index with them."
    if _strides_are_passed(array, parameters, arguments):
        return Problem("layout", "info", f"{message}. Its strides seem to be passed too.", fix)
    layouts = [
        (other.shape, _element_strides(other))
        for other in arguments
        if isinstance(other, DeviceArray)
    ]
    if len(layouts) > 1 and len(set(layouts)) == 1 and _is_dense(array):
        return Problem("layout", "info", f"{message}. All the arrays are laid out alike.", fix)
    message += ". The kernel gets only its address, so it sees other elements, or another order."
    return Problem("layout", "warning", message, fix)


def _element_strides(array: DeviceArray) -> tuple[float, ...]:
    axes = zip(array.shape, array.strides, strict=True)
    return tuple(stride / array.dtype.itemsize for length, stride in axes if length > 1)


def _is_dense(array: DeviceArray) -> bool:
    lengths = [length for length in array.shape if length > 1]
    expected = 1
    for stride, length in sorted(zip(_element_strides(array), lengths, strict=True)):
        if stride != expected:
            return False
        expected *= length
    return True


def _strides_are_passed(
    array: DeviceArray, parameters: Sequence[Parameter], arguments: Sequence[object]
) -> bool:
    lengths = {*array.shape, math.prod(array.shape)}
    numbers: set[float] = set()
    # A number that equals a length is taken for that length, unless its name says otherwise.
    not_lengths: set[float] = set()
    for parameter, argument in zip(parameters, arguments, strict=True):
        named = bool(_STRIDE_NAME.search(parameter.name or ""))
        if isinstance(argument, int | np.integer):
            numbers.add(int(argument))
            if named or int(argument) not in lengths:
                not_lengths.add(int(argument))
        elif argument is not array and (named or _is_struct(argument)):
            return True
    strides = _element_strides(array)
    for unit in (1, array.dtype.itemsize):
        if all(stride == 1 or stride * unit in not_lengths for stride in strides):
            return True
        if len(strides) > 1 and 1 in strides and all(step * unit in numbers for step in strides):
            return True
    return False


def _is_struct(argument: object) -> bool:
    return isinstance(argument, np.ndarray | np.void) and argument.dtype.kind == "V"


def _dtype(ctype: CType) -> np.dtype[Any]:
    return np.dtype(f"{ctype.kind}{ctype.size}")


def _c_name(ctype: CType) -> str:
    if ctype.kind == "b":
        return "bool"
    if ctype.kind == "c":
        return f"complex<{_FLOATS[ctype.size // 2]}>"
    name = (_FLOATS if ctype.kind == "f" else _INTEGERS)[ctype.size]
    if ctype.lanes > 1:
        return f"{'u' * (ctype.kind == 'u')}{name.replace(' ', '')}{ctype.lanes}"
    return f"unsigned {name}" if ctype.kind == "u" else name


def _sized(size: int, noun: str) -> str:
    return f"{'an' if size == 8 else 'a'} {size}-byte {noun}"


def _describe_type(ctype: CType) -> str:
    return _sized(ctype.size * ctype.lanes, _c_name(ctype))


def _describe_pointer(parameter: Parameter) -> str:
    return f"a pointer to {_c_name(parameter.type)}" if parameter.type else "a pointer"


def _describe_scalar(argument: object, value: Any) -> str:
    kind = value.dtype.kind
    noun = {"b": "bool", "c": "complex number", "f": _FLOATS.get(value.itemsize, "float")}
    origin = value.dtype if isinstance(argument, np.generic | np.ndarray) else None
    source = f"NumPy {origin}" if origin is not None else f"Python {type(argument).__name__}"
    return f"{_sized(value.itemsize, noun.get(kind, 'integer'))} (the {source} {value!s})"
