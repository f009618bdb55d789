"""One assertion that failed in one launch: its row, and the error that CuPy's users can catch."""

import importlib
import linecache
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from cudaviz._util.units import format_count
from cudaviz.capture import _native
from cudaviz.capture.driver import cuda
from cudaviz.debugging.assertions.exits import Exit
from cudaviz.debugging.assertions.mailbox import MAP_CELLS, MAX_MAP_ROWS, Mailbox
from cudaviz.errors import DeviceAssertionError
from cudaviz.trace.columns import Row

_LINES_AROUND = 3
_MOST_SITES_SHOWN = 3
_FROM_THE_LAUNCH = ("kernel", "stream", "thread", "stack_id")
ASSERT_STATUS = 710
# What CuPy raises for a failed runtime call, and for a failed driver call.
CUPY_ERRORS = {
    "CUDARuntimeError": "cupy_backends.cuda.api.runtime",
    "CUDADriverError": "cupy_backends.cuda.api.driver",
}
_RESTART = "so restart Python (the notebook's kernel) to use the GPU."
_WHY_TRAPPED: dict[int, str] = {
    Exit.cooperative: "the blocks of a cooperative launch wait for each other",
    Exit.built_ahead: "the kernel was built ahead and its threads share memory",
    Exit.warp: "threads take indices or conditions from others in their warp",
    Exit.memory: "threads take indices or conditions from each other past no plain __syncthreads",
    Exit.waiting: "threads may wait for each other, as on a lock or a flag",
    Exit.other_sharing: "threads share a fence, a named barrier or a matrix instruction",
    Exit.unseen_call: "the kernel calls code that cudaviz cannot read",
    Exit.unchecked: "other threads use the checked value with no __syncthreads in between",
}


@dataclass(frozen=True)
class Failure:
    row: Row
    # The launch's row with its stack in words. Empty where no recording saw it.
    launch: Row
    context: int
    why_trapped: str | None

    @classmethod
    def of(
        cls, report: Any, tallies: Any, launch: Row, box: Mailbox, sources: Mapping[str, str]
    ) -> "Failure":
        """`tallies` are those of every slot that the site took in this launch, if known."""
        message, file, function = (
            report[field].split(b"\0")[0].decode(errors="replace")
            for field in ("message", "file", "function")
        )
        line, grid = int(report["line"]), report["grid"].tolist()
        row = dict(
            assertion_msg=message,
            filename=file,
            function_name=function,
            line_number=line,
            caller=int(report["caller"]) or launch.get("generation"),
            block_id=report["block"].tolist(),
            thread_id=report["thread"].tolist(),
            time_ns=launch.get("end_ns") or _native.now_ns(),
            trapped=bool(report["trapped"]),
            grid=grid,
            process=os.getpid(),
            device=box.device,
            **{column: launch.get(column) for column in _FROM_THE_LAUNCH},
            **_excerpt(sources.get(file) or "".join(linecache.getlines(file)), line),
        )
        if tallies is not None:
            rows = min(grid[1] * grid[2], MAX_MAP_ROWS)
            columns = min(grid[0], MAP_CELLS // rows)
            row |= dict(
                failed_threads=int(tallies["threads"].sum()),
                grid_map=tallies["map"].sum(axis=0)[: rows * columns].tolist(),
                grid_map_columns=columns,
            )
        return cls(row, launch, box.context, _WHY_TRAPPED.get(int(report["trapped"])))

    @property
    def site(self) -> tuple[str, int, str]:
        return self.row["filename"], self.row["line_number"], self.row["assertion_msg"]


def error_text(failures: Sequence[Failure], status: int | None) -> str:
    """`status` is the GPU's answer to a wait after the failures, if it gave one."""
    by_site: dict[object, list[Failure]] = {}
    for failure in failures:
        by_site.setdefault(failure.site, []).append(failure)
    parts = [_site_text(same) for same in list(by_site.values())[:_MOST_SITES_SHOWN]]
    if (more := len(by_site) - _MOST_SITES_SHOWN) > 0:
        parts.append(f"{format_count(more, 'more assertion')} failed: see trace.assertions.")
    parts.append(
        "The launch's outputs, and all computed from them, are invalid. Later launches that took "
        f"indices or sizes from them may have written elsewhere. {_outlook(failures, status)}"
    )
    return "cudaErrorAssert: " + "\n\n".join(parts)


def _outlook(failures: Sequence[Failure], status: int | None) -> str:
    if trapped := next((failure for failure in failures if failure.row["trapped"]), None):
        why = trapped.why_trapped and f" It could not be stopped safely, as {trapped.why_trapped}."
        return f"The kernel trapped, {_RESTART}{why or ''}"
    if status is None:
        return "The GPU is busy, so it is not known whether it is still usable."
    if status in _native.FATAL_STATUSES:
        return f"The GPU has since failed with {cuda.error_name(status)}, {_RESTART}"
    return f"The GPU answers {cuda.error_name(status)}." if status else "The GPU is still usable."


def _site_text(same: list[Failure]) -> str:
    row, launch = same[0].row, same[0].launch
    threads = row.get("failed_threads") or 0
    lines = [
        f"assertion `{row['assertion_msg']}` failed in {row['function_name']}, "
        f"line {row['line_number']} of {row['filename']}, "
        f"in block {tuple(row['block_id'])}, thread {tuple(row['thread_id'])}"
        + (f" and {format_count(threads - 1, 'other thread')}." if threads > 1 else "."),
    ]
    if "source" in row:
        for number, text in enumerate(row["source"].split("\n"), row["source_line"]):
            lines.append(f"{'->' if number == row['line_number'] else '':2} {number:>4} | {text}")
    if launch:
        generation = f" (generation {row['caller']})" if row["caller"] else ""
        stack = launch.get("launch_stacktrace") or "  a thread that ran none of your code"
        lines += [f"Kernel {launch['kernel']}{generation} was launched from:", stack]
    if len(same) > 1:
        lines.append(
            f"It failed in {format_count(len(same) - 1, 'later launch', 'later launches')} too."
        )
    return "\n".join(lines)


def _excerpt(source: str, line: int) -> Row:
    first = max(1, line - _LINES_AROUND)
    lines = source.encode(errors="replace").decode().rstrip().split("\n")
    if not source or line > len(lines):
        return {}
    shown = (text.rstrip() for text in lines[first - 1 : line + _LINES_AROUND])
    return dict(source="\n".join(shown), source_line=first)


def cupy_error(name: str) -> Any:
    return getattr(importlib.import_module(CUPY_ERRORS[name]), name)


def error_for(text: str) -> DeviceAssertionError:
    return _rebuild("CUDARuntimeError", text, ASSERT_STATUS)


def turn_into_assertion_error(error: Any, base: str, text: str) -> None:
    error.__class__ = _error_class(base)
    error.args = (text,)


@cache
def _error_class(base: str) -> Any:
    def reduce(error: Any) -> tuple[Any, ...]:
        return _rebuild, (base, str(error), error.status)

    try:
        # CuPy's class comes first, or an instance of it could not change to this one.
        bases = (cupy_error(base), DeviceAssertionError)
    except ImportError:
        return DeviceAssertionError
    return type("DeviceAssertionError", bases, {"__module__": "cudaviz", "__reduce__": reduce})


def _rebuild(base: str, text: str, status: int) -> DeviceAssertionError:
    kind = _error_class(base)
    error: Any = kind.__new__(kind, text)
    error.status = status
    return error  # type: ignore[no-any-return]
