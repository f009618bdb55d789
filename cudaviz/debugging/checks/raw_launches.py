"""The checks around a launch of a RawKernel or the like."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cupy

from cudaviz.capture import _native
from cudaviz.debugging.checks import aliasing, kernels, operations, overlaps
from cudaviz.debugging.checks.arguments import judge
from cudaviz.debugging.checks.blocks import Block
from cudaviz.debugging.checks.checker import UNGUARDED, Checker, Use
from cudaviz.debugging.checks.cupy_calls import Harmless, Proceed, ensure_context
from cudaviz.debugging.checks.guards import Guarded, Watch
from cudaviz.debugging.checks.operations import argument, handle_of, resolved
from cudaviz.debugging.checks.reports import name_argument
from cudaviz.debugging.checks.signature import Parameter
from cudaviz.errors import ArgumentError

_POINTERS = (cupy.ndarray, cupy.cuda.MemoryPointer)
_WARP = 32
_REPEATS_KEPT = 1024


class _Repeat(NamedTuple):
    """What was worked out for a launch, and holds for the next in the same blocks, as in a loop."""

    plan: kernels.Plan
    blocks: list[tuple[int, Block]]
    guarded: list[Guarded]
    has_right_types: bool
    has_all_guards: bool
    # These hold for the same views only. None where the numbers decide which parts are used.
    uses: list[Use] | None
    views: list[object]


class RawLaunches:
    def __init__(
        self,
        checker: Checker,
        harmless: Harmless,
        note: Callable[[str], None],
        sources: Mapping[int, str],
    ) -> None:
        self._checker, self._harmless, self._note = checker, harmless, note
        self._plans = kernels.Plans(sources)
        self._repeats: dict[object, _Repeat] = {}

    def launch(self, proceed: Proceed, function: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
        """`kernel` is the RawKernel that calls `function`, if one does."""
        values = argument(args, kwargs, 2, "args")
        if not isinstance(values, (tuple, list)):
            return proceed(function, args, kwargs)
        checker, plan, watch, uses = self._checker, None, None, None
        with self._harmless:
            stream = resolved(handle_of(argument(args, kwargs, 4, "stream")))
            if (job := checker.probes.begin(stream)) is None:
                ensure_context()
                job = checker.probes.begin(stream)
            key = (function, job and job.context, *map(_identity, values))
            repeat = self._repeats.get(key)
            if job and repeat and checker.blocks.are_current(repeat.blocks):
                plan = repeat.plan
                uses = repeat.uses if repeat.views == _views(values) else None
                watch = Watch(job, checker.reports, plan.name, repeat.guarded)
                if not repeat.has_all_guards:
                    self._note(UNGUARDED)
                if not repeat.has_right_types:
                    self._judge(plan, values, stream)
            else:
                plan = self._plans.of(function, kernel, len(values))
                watch = Watch(job, checker.reports, plan.name) if job else None
                shape = argument(args, kwargs, 0, "grid"), argument(args, kwargs, 1, "block")
                uses = self._prepare(key, plan, watch, shape, values, stream)
        if plan and len(values) < len(plan.parameters):
            values = _completed(plan.name, plan.parameters, values)
            if len(args) > 2:
                args = (*args[:2], values, *args[3:])
            else:
                kwargs = {**kwargs, "args": values}
        tick = checker.tick()
        result = proceed(function, args, kwargs)
        with self._harmless:
            if plan and watch:
                generation, job = _native.last_generation(), watch.job
                stack_id = watch.finish(generation)
                if checker.sees_ordering:
                    if uses is None:
                        uses = checker.uses(operations.raw_kernel_touches(plan.parameters, values))
                    queue = checker.known_stream(stream, job.stream_id, job.context)
                    checker.used(plan.name, uses, queue, tick, generation, stack_id)
        return result

    def check_cupys_own(self, kernel: Any, args: Any, kwargs: Any) -> None:
        """CuPy's own kernels are compiled again only if their arrays overlap."""
        grid, block, values = (
            argument(args, kwargs, *at) for at in enumerate(("grid", "block", "args"))
        )

        def parameters() -> Sequence[Parameter]:
            return self._plans.of(kernel.kernel, kernel, len(values)).parameters

        found = overlaps.of_raw_kernel(kernel.name, parameters, grid, block, values)
        self._checker.report_overlaps(
            kernel.name, (each for each in found if each[1].severity != "info")
        )

    def _prepare(
        self,
        key: object,
        plan: kernels.Plan,
        watch: Watch | None,
        shape: tuple[Any, Any],
        values: Sequence[Any],
        stream: int,
    ) -> list[Use] | None:
        checker = self._checker
        if plan.unchecked:
            self._note(plan.unchecked)
        if not (has_right_types := plan.surely_takes(values)):
            self._judge(plan, values, stream)
        checker.report_overlaps(plan.name, _overlaps(plan, *shape, values))
        if watch is None:
            return None
        has_all_guards = True
        for position in plan.written:
            if position < len(values) and isinstance(values[position], _POINTERS):
                name = plan.parameters[position].name
                has_all_guards &= checker.guard(watch, values[position], position, name)
        if plan.unchecked or plan.stencils or len(values) != len(plan.parameters):
            return None
        arrays = [each for each in values if isinstance(each, _POINTERS)]
        blocks = checker.pooled_blocks(arrays)
        # Arrays in one block may overlap, and a view may come to use the pool's rounding.
        if len(blocks) < len(arrays) or not all(each.extent.before for each in watch.guarded):
            return None
        uses = None
        if not any(each.use and each.use.offsets and each.pointer for each in plan.parameters):
            uses = checker.uses(operations.raw_kernel_touches(plan.parameters, values))
        if len(self._repeats) >= _REPEATS_KEPT:
            self._repeats.clear()
        self._repeats[key] = _Repeat(
            plan,
            [*blocks.items()],
            watch.guarded,
            has_right_types,
            has_all_guards,
            uses,
            _views(values),
        )
        return uses

    def _judge(self, plan: kernels.Plan, values: Sequence[Any], handle: int) -> None:
        device = cupy.cuda.runtime.getDevice()
        described = [kernels.describe_argument(value, device) for value in values]
        for position, problem in judge(plan.name, plan.parameters, described):
            stream = self._checker.stream(handle)
            self._checker.reports.add(
                "bad_argument",
                problem,
                kernel=plan.name,
                argument=position,
                parameter=None if position is None else plan.parameters[position].name,
                stream=stream and stream.id,
                device=device,
                stack_id=_native.current_stack(),
            )


def _identity(value: Any) -> object:
    if isinstance(value, cupy.ndarray):
        memory = value.data.mem
        return id(memory), memory.ptr, value.dtype, value._c_contiguous
    return type(value)


def _views(values: Sequence[Any]) -> list[object]:
    arrays = (each for each in values if isinstance(each, cupy.ndarray))
    return [(each.data.ptr, each.shape, each.strides) for each in arrays]


def _overlaps(
    plan: kernels.Plan, grid: Any, block: Any, values: Sequence[Any]
) -> overlaps.Overlaps:
    yield from overlaps.of_raw_kernel(plan.name, lambda: plan.parameters, grid, block, values)
    # The threads of one warp read before any of them writes.
    if plan.stencils and math.prod(grid) * math.prod(block) > _WARP:
        for position in plan.stencils:
            written = name_argument(position, plan.parameters[position].name)
            yield position, aliasing.problem(plan.name, written, None)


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
