"""Whether the arguments of a raw kernel suit its parameters.

CuPy copies each argument's bytes as they are, with no conversion, so the kernel reads the first
`parameter.size` of them as its own type.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cudaviz._util.units import format_count
from cudaviz.debugging.checks.layout import DeviceArray, copy_back, judge_layout
from cudaviz.debugging.checks.reports import Problem, name_argument
from cudaviz.debugging.checks.signature import CType, Parameter

# No device memory lies below this, so a smaller integer is a number and no address.
_LOWEST_ADDRESS = 2**32
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def judge(
    kernel: str, parameters: Sequence[Parameter], arguments: Sequence[object]
) -> Iterator[tuple[int | None, Problem]]:
    """The problems of one launch, each with its argument's position."""
    if len(parameters) != len(arguments):
        yield None, _wrong_count(kernel, parameters, len(arguments))
        return
    for position, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
        if isinstance(argument, DeviceArray):
            problems = list(_judge_array(position, argument, parameters, arguments))
        else:
            problems = [problem] if (problem := _judge_value(parameter, argument)) else []
        for problem in problems:
            yield position, _about(kernel, position, parameter, problem)


@lru_cache(maxsize=1024, typed=True)
def judge_scalar(kernel: str, position: int, parameter: Parameter, number: Any) -> Problem | None:
    """As `judge` does, but remembered: most loops pass the same Python numbers each time."""
    problem = _judge_value(parameter, number)
    return problem and _about(kernel, position, parameter, problem)


def _about(kernel: str, position: int, parameter: Parameter, problem: Problem) -> Problem:
    subject = f"In `{kernel}`, {name_argument(position, parameter.name)}"
    return problem._replace(message=f"{subject} {problem.message}")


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
                f"Copy it to the GPU with `cp.asarray`.{copy_back(parameter)}",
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
    if wanted.kind in "iu" and value.dtype.kind in "iuf" and not _holds(wanted, value.item()):
        # Converting it would raise, or change it.
        fix = f"Change the parameter's type: {_c_name(ctype)} cannot hold {value!s}."
    else:
        fix = None
    # CuPy's buffer for a scalar starts as zeros, which widens a flag.
    flag = value.dtype.kind == "b" and wanted.kind in "iu"
    if value.itemsize < ctype.size and not flag:
        return _wrong_scalar(ctype, given, fix)
    data = value.tobytes().ljust(ctype.size, b"\0")
    received = np.frombuffer(data, np.uint8 if ctype.kind == "b" else wanted, count=1)[0]
    if received.item() != value.item():
        return _wrong_scalar(ctype, f"{given}, which the kernel reads as {received!s}", fix)
    if value.itemsize == ctype.size and value.dtype.kind in "iu" and ctype.kind in "iu":
        return None
    return Problem(
        "scalar",
        "info",
        f"is {_describe_type(ctype)}, and got {given}. This value arrives intact.",
        f"Nothing is wrong yet. `{_spelled(wanted)}(...)` states the type.",
    )


def _holds(integer: np.dtype[Any], number: float) -> bool:
    return np.iinfo(integer).min <= number <= np.iinfo(integer).max and number == int(number)


def _wrong_scalar(ctype: CType, given: str, fix: str | None = None) -> Problem:
    fix = fix or f"Pass `{_spelled(_dtype(ctype))}(...)`: CuPy does not convert scalars."
    if ctype.lanes > 1:
        fix = f"Pass one value of a structured dtype with {ctype.lanes} {_dtype(ctype)} fields."
    return Problem("scalar", "error", f"is {_describe_type(ctype)}, but got {given}.", fix)


def _judge_array(
    position: int, array: DeviceArray, parameters: Sequence[Parameter], arguments: Sequence[object]
) -> Iterator[Problem]:
    parameter = parameters[position]
    if not parameter.pointer and (problem := _array_for_scalar(parameter, array)):
        yield problem
        return
    use = parameter.use
    if 0 in array.shape or (use and not use.mode and not use.escapes):
        return
    if array.other_device is not None:
        yield _on_other_device(parameter, array)
    if parameter.pointer and (problem := _judge_dtype(parameter, array)):
        yield problem
    # A larger parameter may be a CArray, which carries its strides.
    is_bare_pointer = parameter.pointer or (parameter.size == 8 and not use)
    if not array.contiguous and is_bare_pointer:
        yield from filter(None, [judge_layout(position, array, parameters, arguments)])


def _array_for_scalar(parameter: Parameter, array: DeviceArray) -> Problem | None:
    ctype = parameter.type
    if ctype is None and (parameter.size or 8) >= 8:
        return None
    # A 64-bit integer may be an address, which the kernel casts.
    if ctype and ctype.kind in "iu" and ctype.size == 8 and array.shape:
        return None
    wanted = _describe_type(ctype) if ctype else f"a {parameter.size}-byte scalar"
    example = f", such as `{_spelled(_dtype(ctype))}(array.item())`" if ctype else " of its type"
    return Problem(
        "not_a_scalar",
        "error",
        f"is {wanted}, but got a CuPy array of shape {array.shape}, "
        "so the kernel reads the array's address as its value.",
        f"Pass a NumPy scalar{example}, or make the parameter a pointer.",
    )


def _on_other_device(parameter: Parameter, array: DeviceArray) -> Problem:
    where = f"is on device {array.other_device}, and the kernel runs on another"
    fix = f"Launch inside `with cp.cuda.Device({array.other_device}):`, or `.copy()` it here."
    fix += copy_back(parameter)
    if array.reachable:
        return Problem("device", "info", f"{where}, which can reach it, but more slowly.", fix)
    return Problem("device", "error", f"{where}, which has no peer access to it.", fix)


def _judge_dtype(parameter: Parameter, array: DeviceArray) -> Problem | None:
    if (ctype := parameter.type) is None:
        return None
    given, wanted = array.dtype, _dtype(ctype)
    if given == wanted or given.kind not in "biufc":
        return None
    kinds = {given.kind, wanted.kind}
    parts = [dtype.itemsize // (2 if dtype.kind == "c" else 1) for dtype in (given, wanted)]
    if kinds == {"c", "f"} and parts[0] == parts[1] and ctype.lanes > 1:
        return None
    message = f"points to {_c_name(ctype)}, but got an array of {given}"
    fix = (
        f"If the kernel is to get its values, convert it with `.astype({_spelled(wanted, 'cp')})`, "
        f"or change the parameter's type.{copy_back(parameter)}"
    )
    # Each of these is a usual way to look at the same bits on purpose.
    deliberate = (
        (kinds <= set("biu") and given.itemsize == wanted.itemsize)
        or (kinds == {"c", "f"} and parts[0] == parts[1] and given.kind == "c")
        or (ctype.kind in "iu" and (ctype.size == 1 or ctype.size * ctype.lanes == 16))
        or (kinds == {"f", "u"} and given.itemsize == wanted.itemsize == 2)
    )
    if deliberate:
        return Problem(
            "dtype",
            "info",
            f"{message}. That works if it is meant.",
            f"Nothing, if the kernel is to get its bits. {fix}",
        )
    fix += f" If it is to get the bits, say so with `.view({_spelled(wanted, 'cp')})`."
    return Problem("dtype", "error", f"{message}, whose bytes the kernel misreads.", fix)


def _dtype(ctype: CType) -> np.dtype[Any]:
    return np.dtype(f"{ctype.kind}{ctype.size}")


def _spelled(dtype: np.dtype[Any], module: str = "np") -> str:
    """NumPy 1 and CuPy 13 have no `bool`."""
    return f"{module}.{'bool_' if dtype.kind == 'b' else dtype.name}"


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
