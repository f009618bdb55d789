"""Puts the checks between the user's code and CuPy, and takes them out again."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import cupy
from cupy._core import _reduction

from cudaviz.capture import _native
from cudaviz.capture.core.patching import (
    Handler,
    redirect_allocations,
    redirect_attribute,
    redirect_call,
    redirect_method,
)
from cudaviz.capture.core.source import SourceContext
from cudaviz.debugging.checks import operations, overlaps, wrapped_indices
from cudaviz.debugging.checks.blocks import Block, allocate_padded
from cudaviz.debugging.checks.checker import Checker
from cudaviz.debugging.checks.cupy_calls import (
    CallState,
    Harmless,
    Interception,
    Proceed,
    caller_package,
    ensure_context,
    note_newer_cupy,
)
from cudaviz.debugging.checks.guards import Watch
from cudaviz.debugging.checks.operations import Describe, handle_of
from cudaviz.debugging.checks.raw_launches import RawLaunches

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


class _Thread(CallState):
    allocating = False
    on_allocation: Callable[[Block], None] | None = None


class Checks(Interception):
    _thread: _Thread

    def __init__(self, context: SourceContext, kernel_sources: Mapping[int, str]) -> None:
        self._context, self._checker, self._thread = context, Checker(context), _Thread()
        harmless = Harmless()
        self._raw = RawLaunches(self._checker, harmless, context.note, kernel_sources)
        super().__init__(self._checker.probes, self._checker.reports, harmless)

    def catch_up(self) -> None:
        with self._harmless:
            self._checker.catch_up()
        super().catch_up()

    def guard(self, watch: Watch, value: Any, position: int, name: str | None) -> bool:
        """For another library's launch. Returns whether the argument is CuPy's."""
        if is_cupys := isinstance(value, cupy.ndarray):
            self._checker.guard(watch, value, position, name)
        return is_cupys

    def _intercept(self, undo: Callable[..., Any]) -> None:
        undo(redirect_allocations(self._allocate))
        undo(_native.keep_orders, False)
        _native.keep_orders(True)
        if not _native.hears_driver_calls():
            self._context.note("Races between streams were not checked, which needs CUPTI.")
        note_newer_cupy(self._context.note, "The checks", "checked for races")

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
        undo(redirect_method(cupy._core.array, self._observer(operations.new_array)))
        for name in ("free", "__del__"):
            undo(
                redirect_attribute(
                    cupy.cuda.pinned_memory.PooledPinnedMemory, name, self._free_pinned
                )
            )

        methods = {name: operations.function(name.strip("_")) for name in _METHODS_WITH_RESULT}
        methods |= {name: operations.in_place(name) for name in _METHODS_IN_PLACE}
        for name, describe in (methods | dict(get=operations.get, set=operations.set_)).items():
            undo(redirect_attribute(cupy.ndarray, name, self._observer(describe)))
        undo(redirect_attribute(cupy.ndarray, "__setitem__", self._assignment))
        for name in ("_exec_fft", "_exec_fftn"):
            undo(
                redirect_attribute(cupy.fft._fft, name, self._observer(operations.function("fft")))
            )
        # CuPy 14.3 first offers each transform to nvmath, which passes by those two.
        if hasattr(cupy.fft._fft, "_maybe_nvmath"):
            handler = self._observer(operations.function("fft", may_return_input=True))
            undo(redirect_attribute(cupy.fft._fft, "_maybe_nvmath", handler))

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
            with self._harmless, suppress(IndexError):
                self._checker.report_overlaps(
                    "assignment", overlaps.of_copy(args[1], array[args[0]])
                )
            return self._observe(operations.assignment, proceed, array, args, kwargs)
        return proceed(array, args, kwargs)

    def _custom_kernel(self, proceed: Proceed, kernel: Any, args: Any, kwargs: Any) -> Any:
        thread, watch = self._thread, None
        if thread.inside:
            return proceed(kernel, args, kwargs)
        with self._harmless:
            if not kernel.name.startswith("cupy"):
                watch = self._watch_raw_outputs(kernel, args, kwargs)
            elif wrapped_indices.are_the_users(kernel.name) and (job := self._checker.job(None)):
                given = wrapped_indices.indices_and_length(kernel, args)
                wrapped_indices.check(job, self._checker.reports, kernel.name, *given)
        try:
            result = self._observe(operations.custom_kernel, proceed, kernel, args, kwargs)
        finally:
            thread.on_allocation = None
        with self._harmless:
            if watch:
                watch.finish(_native.last_generation())
            if len(args) > kernel.nin and isinstance(kernel, cupy.ElementwiseKernel):
                self._checker.report_overlaps(
                    kernel.name, overlaps.of_elementwise_kernel(kernel, args, kwargs)
                )
        return result

    def _watch_raw_outputs(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Watch | None:
        parameters = kernel.in_params + kernel.out_params
        if not any(parameter.raw and not parameter.is_const for parameter in parameters):
            return None
        ensure_context()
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
        if caller_package() in ("cupy", "cupyx"):
            with self._harmless:
                self._raw.check_cupys_own(kernel, args, kwargs)
            return self._unseen(proceed, kernel, args, kwargs)
        return super()._raw_kernel(proceed, kernel, args, kwargs)

    def _function(self, proceed: Proceed, function: Any, args: Any, kwargs: Any) -> Any:
        if self._thread.inside:
            return proceed(function, args, kwargs)
        return self._raw.launch(proceed, function, self._thread.raw_kernel, args, kwargs)

    def _free_pinned(self, proceed: Proceed, memory: Any, args: Any, kwargs: Any) -> Any:
        with self._harmless:
            self._checker.uploads.freed(memory.ptr, memory.size)
        return proceed(memory, args, kwargs)
