"""The parameters of CuPy's raw kernels, and their arguments as the checks describe them."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.driver.cuda import checked, driver
from cudaviz.debugging.addresses import Mode
from cudaviz.debugging.checks import aliasing
from cudaviz.debugging.checks.cupy_calls import caller_package
from cudaviz.debugging.checks.layout import DeviceArray
from cudaviz.debugging.checks.signature import Parameter, Program
from cudaviz.debugging.kernels.recipes import nvrtc_options

_MAX_PARAMETERS = 4096
_PLANS_KEPT = 256


class Plan(NamedTuple):
    """What holds for every launch of one function."""

    name: str = ""
    parameters: Sequence[Parameter] = ()
    unchecked: str | None = None
    # The positions of those that it may write, and of those that it updates from their neighbours.
    written: Sequence[int] = ()
    stencils: Sequence[int] = ()
    # The positions of the pointers that it surely never reads through.
    unread: Sequence[int] = ()
    # For each parameter: the dtype of a plain pointer or the class of a plain number, how it uses
    # an array, and the positions of the numbers that shift that use.
    roles: Sequence[tuple[Any, Mode | None, Sequence[int]]] = ()


class Plans:
    """`sources` has that of each module that CuPy compiled lately, by its handle."""

    def __init__(self, sources: Mapping[int, str]) -> None:
        self._sources = sources
        self._plans: dict[object, Plan] = {}

    def of(self, function: Any, raw_kernel: Any, given: int) -> Plan:
        """`given` arguments stand in for parameters of which not even the count is known."""
        key = function, given, raw_kernel is None
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self._make(function, raw_kernel, given)
        return plan

    def _make(self, function: Any, kernel: Any, given: int) -> Plan:
        if kernel:
            symbol, source, options = kernel.name, kernel.code, kernel.options
        else:
            # Of bare functions only cupyx.jit's are the user's for sure, and worth compiling.
            is_jit = caller_package() == "cupyx"
            source = (
                self._sources.get(getattr(function, "module", function).ptr) if is_jit else None
            )
            symbol, options = function_name(function), ()
        name, known = (
            readable_name(function, symbol),
            parameters_of(function, symbol, source, options),
        )
        parameters = [Parameter()] * given if known is None else known
        indexing = parameters[0].indexing if parameters else None
        return Plan(
            name,
            parameters,
            what_is_unchecked(name, known) if kernel or source else None,
            [position for position, each in enumerate(parameters) if _may_write(each)],
            aliasing.stencils(indexing.addresses) if indexing else (),
            [position for position, each in enumerate(parameters) if _is_unread(position, each)],
            [(_plain_type(each), *_use(each)) for each in parameters],
        )


def _may_write(parameter: Parameter) -> bool:
    use = parameter.use
    if use and use.mode in ("write", "atomic"):
        return True
    return not parameter.const and (use is None or use.escapes)


def _use(parameter: Parameter) -> tuple[Mode | None, Sequence[int]]:
    """Where the code cannot be read, a write is not claimed."""
    if (use := parameter.use) is None:
        return "read", ()
    return use.mode or ("read" if use.escapes else None), sorted(use.offsets)


def _is_unread(position: int, parameter: Parameter) -> bool:
    use, indexing = parameter.use, parameter.indexing
    if not (use and indexing) or use.escapes:
        return False
    modes = {each.mode for each in indexing.addresses.accesses if each.position == position}
    return modes == {"write"} or use.mode is None


def _plain_type(parameter: Parameter) -> Any:
    if parameter.type is None or parameter.type.lanes > 1:
        return None
    dtype = np.dtype(f"{parameter.type.kind}{parameter.type.size}")
    return dtype if parameter.pointer else dtype.type


def function_name(function: Any) -> str:
    try:
        return str(checked(driver.cuFuncGetName(function.ptr)).decode())
    except RuntimeError:  # The driver is older than CUDA 12.3.
        return "kernel"


def readable_name(function: Any, symbol: str) -> str:
    """A template kernel's name as the user wrote it."""
    mapping = function.module.mapping or {}
    written = next((text for text, mangled in mapping.items() if mangled == symbol), None)
    return written or _native.demangle(symbol).removeprefix("void ").partition("(")[0]


def parameters_of(
    function: Any, symbol: str, source: str | None, options: tuple[str, ...]
) -> tuple[Parameter, ...] | None:
    """All that can be known of a loaded function's parameters, or None if not even their count."""
    sizes = _sizes(function.ptr)
    if source is None and not symbol.startswith("_Z"):
        return None if sizes is None else tuple(Parameter(size=size) for size in sizes)
    expressions = tuple((function.module.mapping or {}).items())
    arch = cupy.cuda.compiler._get_arch()
    return _compiled(symbol, source or "", options, expressions, arch, sizes)


def _sizes(function: int) -> tuple[int, ...] | None:
    sizes: list[int] = []
    try:
        for position in range(_MAX_PARAMETERS):
            status, _, size = driver.cuFuncGetParamInfo(function, position)
            if status:
                break
            sizes.append(size)
    except RuntimeError:  # The driver is older than CUDA 12.4.
        return None
    return tuple(sizes) if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE else None


@lru_cache(maxsize=1024)
def _compiled(
    symbol: str,
    source: str,
    options: tuple[str, ...],
    expressions: tuple[tuple[str, str], ...],
    arch: str,
    sizes: tuple[int, ...] | None,
) -> tuple[Parameter, ...] | None:
    parameters = _program(source, options, expressions, arch).parameters(symbol)
    if sizes is None:
        return None if parameters is None else tuple(parameters)
    # The driver knows what was really built, perhaps by nvcc and with other macros.
    if parameters is not None and len(parameters) == len(sizes):
        pairs = list(zip(parameters, sizes, strict=True))
        if all(parameter.size in (None, size) for parameter, size in pairs):
            return tuple(parameter._replace(size=size) for parameter, size in pairs)
    return tuple(Parameter(size=size) for size in sizes)


@lru_cache(maxsize=16)
def _program(
    source: str, options: tuple[str, ...], expressions: tuple[tuple[str, str], ...], arch: str
) -> Program:
    with warnings.catch_warnings(action="ignore"):  # CuPy has already given these.
        options = cupy._core.core.assemble_cupy_compiler_options(options)
    return Program(source, nvrtc_options(options), arch, dict(expressions))


def what_is_unchecked(name: str, parameters: Sequence[Parameter] | None) -> str | None:
    """A sentence, if a kernel's source is missing or could not be compiled again."""
    lost = []
    if parameters is None or any(parameter.pointer is None for parameter in parameters):
        lost.append("the types of its arguments were not checked")
    if parameters is None or any(parameter.use is None for parameter in parameters):
        lost.append("races with what it writes can be missed")
    if not lost:
        return None
    return f"NVRTC could not give the parameters of `{name}` from source, so {', and '.join(lost)}."


def describe_argument(argument: object, device: int) -> object:
    if not isinstance(argument, cupy.ndarray):
        return argument
    array = DeviceArray(argument.dtype, argument.shape, argument.strides, argument._c_contiguous)
    array = array._replace(is_view=argument.base is not None)
    if argument.data.device_id == device:
        return array
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    status, _ = driver.cuPointerGetAttribute(attribute, argument.data.ptr)
    return array._replace(other_device=argument.data.device_id, reachable=not status)
