"""Puts the checks between the user's code and CuPy, and takes them out again."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, TypeAlias

import cupy
from cupy._core import _reduction

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.patching import Handler, redirect_call, redirect_method, wrap_function
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver.cuda import CudaError, checked, driver
from cudaviz.debugging.checks import kernels, operations
from cudaviz.debugging.checks.arguments import judge
from cudaviz.debugging.checks.blocks import Block, allocate_padded
from cudaviz.debugging.checks.checker import Checker
from cudaviz.debugging.checks.guards import Watch
from cudaviz.debugging.checks.operations import Describe, Operation, argument, handle_of
from cudaviz.debugging.checks.signature import Parameter
from cudaviz.errors import ArgumentError, CudavizWarning, DeviceAssertionError

Proceed: TypeAlias = Callable[[Any, Any, Any], Any]

# A release can take a new path past every hook, as 14.3 did for FFTs, and nothing would fail.
_NEWEST_KNOWN_CUPY = (14, 3)
# These reach CUB, Thrust, cuBLAS or a plain copy, and so pass by CuPy's kernel classes.
_METHODS_WITH_RESULT = (
    *("sum", "prod", "min", "max", "argmin", "argmax", "mean", "cumsum", "cumprod"),
    *("argsort", "argpartition", "dot", "__matmul__"),
)
_METHODS_IN_PLACE = ("fill", "sort", "partition")
_POINTER_METHODS = ("copy_from", "copy_from_device", "copy_from_host", "copy_to_host", "memset")
_CORE_FUNCTIONS = dict(
    matmul="matmul", tensordot_core="tensordot", concatenate_method="concatenate"
)


class _Thread(threading.local):
    # Within a call that is checked as a whole, or is CuPy's own business.
    inside = False
    allocating = False
    raw_kernel: Any = None
    on_allocation: Callable[[Block], None] | None = None


class _Harmless:
    """Keeps a failure of the checks from reaching the user's program."""

    def __init__(self) -> None:
        self._warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # A failed assertion is raised wherever Python happens to be, here too.
        if not isinstance(error, Exception) or isinstance(error, DeviceAssertionError):
            return False
        # With the context dead every CUDA call fails, and the user's next one will say why.
        if isinstance(error, CudaError | cupy.cuda.runtime.CUDARuntimeError):
            return True
        internal_errors.report("checking a call", error)
        if not self._warned:
            self._warned = True
            message = f"cudaviz could not check a call, which ran unchecked: {error!r}"
            warnings.warn(message, CudavizWarning, stacklevel=2)
        return True


class Checks:
    """The installed checks."""

    def __init__(self, context: SourceContext, kernel_sources: Mapping[int, str]) -> None:
        self._context, self._kernel_sources = context, kernel_sources
        self._checker = Checker(context)
        self._thread = _Thread()
        self._harmless = _Harmless()
        self._undo = ExitStack()
        try:
            self._intercept()
        except BaseException:
            self._undo.close()
            raise

    def flush(self) -> None:
        """Wait for the guards of the launches so far, and report what is held back."""
        with self._harmless:
            self._checker.flush()

    def catch_up(self) -> None:
        with self._harmless:
            self._checker.catch_up()

    def guard(self, watch: Watch, value: Any, position: int, name: str | None) -> bool:
        """For another library's launch. Returns whether the argument is CuPy's."""
        if is_cupys := isinstance(value, cupy.ndarray):
            self._checker.guard(watch, value, position, name)
        return is_cupys

    def remove(self) -> None:
        self._undo.close()
        self.flush()
        with self._harmless:
            self._checker.close()

    def _intercept(self) -> None:
        undo = self._undo.callback
        undo(_native.set_padding_handler, None)
        _native.set_padding_handler(self._allocate)
        undo(_native.keep_orders, False)
        _native.keep_orders(True)
        if not _native.hears_driver_calls():
            self._checker.sees_ordering = False
            self._context.note("Races between streams were not checked, which needs CUPTI.")
        if tuple(map(int, cupy.__version__.split(".")[:2])) > _NEWEST_KNOWN_CUPY:
            self._context.note(
                "The checks know CuPy up to {}.{}. ".format(*_NEWEST_KNOWN_CUPY)
                + f"What CuPy {cupy.__version__} runs in a new way is not checked for races."
            )

        undo(redirect_call(cupy.RawKernel, self._raw_kernel))
        undo(redirect_call(cupy.cuda.function.Function, self._function))
        for kind in (cupy.ElementwiseKernel, cupy.ReductionKernel):
            undo(redirect_call(kind, self._custom_kernel))
        for kind in (cupy.ufunc, _reduction._SimpleReductionKernel):
            undo(redirect_call(kind, self._observer(operations.function())))

        for name in (*_POINTER_METHODS, *(f"{name}_async" for name in _POINTER_METHODS)):
            method = vars(cupy.cuda.MemoryPointer)[name]
            undo(redirect_method(method, self._observer(operations.pointer_method(name))))
        for name, label in _CORE_FUNCTIONS.items():
            handler = self._observer(operations.function(label))
            undo(redirect_method(getattr(cupy._core, name), handler))
        handler = self._observer(operations.function("array", may_return_input=True))
        undo(redirect_method(cupy._core.array, handler))

        methods = {name: operations.function(name.strip("_")) for name in _METHODS_WITH_RESULT}
        methods |= {name: operations.in_place(name) for name in _METHODS_IN_PLACE}
        for name, describe in (methods | dict(get=operations.get, set=operations.set_)).items():
            self._replace(cupy.ndarray, name, self._observer(describe))
        self._replace(cupy.ndarray, "__setitem__", self._assignment)
        for name in ("_exec_fft", "_exec_fftn"):
            self._replace(cupy.fft._fft, name, self._observer(operations.function("fft")))
        # CuPy 14.3 first offers each transform to nvmath, which passes by those two.
        if hasattr(cupy.fft._fft, "_maybe_nvmath"):
            handler = self._observer(operations.function("fft", may_return_input=True))
            self._replace(cupy.fft._fft, "_maybe_nvmath", handler)

    def _replace(self, owner: Any, name: str, handler: Handler) -> None:
        """Wrap an attribute of a Python class or module. CuPy's own C code honours overrides."""

        def call(original: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
            return handler(
                lambda one, rest, named: original(one, *rest, **named), first, args, kwargs
            )

        self._undo.callback(wrap_function(owner, name, call))

    def _allocate(self, allocate: Callable[[int], Any], size: int) -> Any:
        thread = self._thread
        # A pool that draws on another uses the whole of what it gets, guards and all.
        if thread.allocating:
            return allocate(size)
        thread.allocating = True
        try:
            pointer, padded = allocate_padded(allocate, size)
        finally:
            thread.allocating = False
        if pointer.ptr:
            with self._harmless:
                block = self._checker.allocated(pointer, size, padded)
                if thread.on_allocation:
                    thread.on_allocation(block)
        return pointer

    def _unseen(self, proceed: Proceed, instance: Any, args: Any, kwargs: Any) -> Any:
        thread = self._thread
        outer, thread.inside = thread.inside, True
        try:
            return proceed(instance, args, kwargs)
        finally:
            thread.inside = outer

    def _observe(
        self, describe: Describe, proceed: Proceed, instance: Any, args: Any, kwargs: Any
    ) -> Any:
        if self._thread.inside:
            return proceed(instance, args, kwargs)
        tick, generation = self._checker.tick(), _native.last_generation()
        # CuPy takes the keywords out of the dictionary that it is given.
        result = self._unseen(proceed, instance, args, dict(kwargs))
        with self._harmless:
            if operation := describe(instance, args, kwargs, result):
                launched = _native.last_generation()
                self._checker.queued(operation, tick, None if launched == generation else launched)
        return result

    def _observer(self, describe: Describe) -> Handler:
        return functools.partial(self._observe, describe)

    def _assignment(self, proceed: Proceed, array: Any, args: Any, kwargs: Any) -> Any:
        if operations.is_plain_assignment(*args):
            return self._observe(operations.assignment, proceed, array, args, kwargs)
        return proceed(array, args, kwargs)

    def _custom_kernel(self, proceed: Proceed, kernel: Any, args: Any, kwargs: Any) -> Any:
        thread, watch = self._thread, None
        if not thread.inside and not kernel.name.startswith("cupy"):
            with self._harmless:
                watch = self._watch_raw_outputs(kernel, args, kwargs)
        if watch is None:
            return self._observe(operations.custom_kernel, proceed, kernel, args, kwargs)
        try:
            result = self._observe(operations.custom_kernel, proceed, kernel, args, kwargs)
        finally:
            thread.on_allocation = None
        with self._harmless:
            watch.finish(_native.last_generation())
        return result

    def _watch_raw_outputs(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Watch | None:
        parameters = kernel.in_params + kernel.out_params
        if not any(parameter.raw and not parameter.is_const for parameter in parameters):
            return None
        _ensure_context()
        if (watch := self._checker.watch(kernel.name, handle_of(kwargs.get("stream")))) is None:
            return None
        given = operations.custom_kernel_arguments(kernel, args, kwargs)
        for position, (parameter, array) in enumerate(given):
            raw_output = parameter.raw and not parameter.is_const
            if raw_output and isinstance(array, cupy.ndarray):
                self._checker.guard(watch, array, position, parameter.name)
        # CuPy allocates the outputs that were not given, in order, just before it launches.
        missing = list(enumerate(parameters))[len(given) :]

        def guard_output(block: Block) -> None:
            if missing:
                position, parameter = missing.pop(0)
                if parameter.raw:
                    watch.add(block.extent, block.stack_id, position, parameter.name)

        self._thread.on_allocation = guard_output
        return watch

    def _raw_kernel(self, proceed: Proceed, kernel: Any, args: Any, kwargs: Any) -> Any:
        """Only tells `_function` whose launch is next, so that CuPy compiles as it always does."""
        if _caller_package() in ("cupy", "cupyx"):
            return self._unseen(proceed, kernel, args, kwargs)
        self._thread.raw_kernel = kernel
        try:
            return proceed(kernel, args, kwargs)
        finally:
            self._thread.raw_kernel = None

    def _function(self, proceed: Proceed, function: Any, args: Any, kwargs: Any) -> Any:
        values = argument(args, kwargs, 2, "args")
        if self._thread.inside or not isinstance(values, tuple | list):
            return proceed(function, args, kwargs)
        name, watch, stream = "", None, None
        parameters: Sequence[Parameter] = ()
        with self._harmless:
            _ensure_context()
            stream = handle_of(argument(args, kwargs, 4, "stream"))
            name, parameters = self._judge(function, values, stream)
            watch = self._watch_written(name, parameters, values, stream)
        if len(values) < len(parameters):
            values = _completed(name, parameters, values)
            if len(args) > 2:
                args = (*args[:2], values, *args[3:])
            else:
                kwargs = {**kwargs, "args": values}
        tick = self._checker.tick()
        result = proceed(function, args, kwargs)
        with self._harmless:
            generation = _native.last_generation()
            if watch:
                watch.finish(generation)
            touches = operations.raw_kernel_touches(parameters, values)
            self._checker.queued(Operation(name, touches, stream), tick, generation)
        return result

    def _judge(
        self, function: Any, values: Sequence[Any], handle: int | None
    ) -> tuple[str, Sequence[Parameter]]:
        """Report a launch's bad arguments. Returns the kernel's name and parameters."""
        if kernel := self._thread.raw_kernel:
            symbol, source, options = kernel.name, kernel.code, kernel.options
        else:
            # Of bare functions only cupyx.jit's are the user's for sure, and worth compiling.
            jit = _caller_package() == "cupyx"
            source = (
                self._kernel_sources.get(getattr(function, "module", function).ptr) if jit else None
            )
            symbol, options = kernels.function_name(function), ()
        name = kernels.readable_name(function, symbol)
        parameters = kernels.parameters_of(function, symbol, source, options)
        if (kernel or source) and (unchecked := kernels.what_is_unchecked(name, parameters)):
            self._context.note(unchecked)
        device = cupy.cuda.runtime.getDevice()
        described = [kernels.describe_argument(value, device) for value in values]
        for position, problem in judge(name, parameters, described):
            stream = self._checker.stream(handle)
            self._checker.reports.add(
                "bad_argument",
                problem,
                kernel=name,
                argument=position,
                parameter=parameters[position].name
                if parameters and position is not None
                else None,
                stream=stream and stream.id,
                device=device,
                stack_id=_native.current_stack(),
            )
        return name, [Parameter()] * len(values) if parameters is None else parameters

    def _watch_written(
        self, name: str, parameters: Sequence[Parameter], values: Sequence[Any], stream: int | None
    ) -> Watch | None:
        written = [
            (position, parameter.name, value)
            for position, (parameter, value) in enumerate(zip(parameters, values, strict=False))
            if isinstance(value, cupy.ndarray | cupy.cuda.MemoryPointer) and _may_write(parameter)
        ]
        watch = self._checker.watch(name, stream) if written else None
        for position, parameter_name, value in written:
            if watch:
                self._checker.guard(watch, value, position, parameter_name)
        return watch


def _may_write(parameter: Parameter) -> bool:
    use = parameter.use
    if use and use.mode in ("write", "atomic"):
        return True
    return not parameter.const and (use is None or use.escapes)


def _completed(
    name: str, parameters: Sequence[Parameter], values: Sequence[Any]
) -> tuple[Any, ...]:
    """Zeros for the missing arguments, which the driver would read from beyond CuPy's list."""
    missing = parameters[len(values) :]
    if any(parameter.pointer or (parameter.size or 9) > 8 for parameter in missing):
        raise ArgumentError(
            f"`{name}` takes {len(parameters)} arguments but got {len(values)}, and the launch "
            "would crash the process or the context. Pass one for each parameter."
        )
    return (*values, *(0 for _ in missing))


def _ensure_context() -> None:
    """On a new thread, do what CuPy is about to do for the launch."""
    if not int(checked(driver.cuCtxGetCurrent())):
        cupy.cuda.runtime.free(0)


def _caller_package() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "cudaviz":
            return package
        frame = frame.f_back
    return ""
