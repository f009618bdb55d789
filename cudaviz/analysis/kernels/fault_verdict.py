"""Words for a fault that ruined the CUDA context."""

from dataclasses import dataclass
from typing import Any

from cudaviz._util.units import format_count
from cudaviz.analysis.advice import advice_for
from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.libraries import Libraries, library_of_kernel
from cudaviz.trace.stacks import place, source_lines
from cudaviz.trace.tables import Tables

RESTART = "The CUDA context is dead: restart Python (in a notebook, its kernel) to use the GPU."

# What happened, and what to look for.
_ERRORS = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": (
        "an illegal memory access",
        "Check the kernel's indices against its arrays' sizes, and the types of its arguments.",
    ),
    "CUDA_ERROR_MISALIGNED_ADDRESS": (
        "a misaligned memory access",
        "Check pointer casts: an address must be a multiple of the size that is read or written.",
    ),
    "CUDA_ERROR_ASSERT": (
        "a failed assertion",
        "CUDA printed the assertion to the process's error output. {advice.device_assert}",
    ),
    "CUDA_ERROR_LAUNCH_TIMEOUT": ("a timeout", "Split the kernel's work into shorter launches."),
    "CUDA_ERROR_HARDWARE_STACK_ERROR": (
        "a stack overflow",
        "Look for deep recursion or large local arrays.",
    ),
}
_OTHER_ERROR = (
    "a trap or an invalid instruction",
    "Look for `__trap()` and for calls through bad pointers.",
)
_NARROWING = "With `%cudaviz on --checks` or `record(checks=True)`, every launch is singled out."
_MOST_SUSPECTS_SHOWN = 8


@dataclass(frozen=True)
class Fault:
    """The fault of one process."""

    error: str
    # Rows of `faults`, earliest launch first. Empty if the launch was not recorded.
    suspects: list[dict[str, Any]]
    time_ns: int | None
    library: Advice

    @property
    def is_certain(self) -> bool:
        return len(self.suspects) == 1 and bool(self.suspects[0]["certain"])

    @property
    def advice(self) -> str:
        advice = _ERRORS.get(self.error, _OTHER_ERROR)[1].format(advice=self.library).strip()
        is_a_run = len({row["stream"] for row in self.suspects}) < len(self.suspects)
        return f"{advice} {_NARROWING}" if is_a_run else advice

    def headline(self, tables: Tables) -> str:
        what = f"{_ERRORS.get(self.error, _OTHER_ERROR)[0]} ({self.error})"
        if self.is_certain:
            row = self.suspects[0]
            where = place(tables, row["file"], row["line"])
            return f"Kernel {row['kernel']}, launched at {where}, caused {what}."
        if not self.suspects:
            return f"The GPU met {what}, in work that was not recorded."
        return f"One of {format_count(len(self.suspects), 'suspect')} caused {what}."

    def named_suspects(self, tables: Tables) -> list[tuple[str, str | None]]:
        """Each distinct suspect in words, with its line's source."""
        counts: dict[tuple[Any, ...], int] = {}
        for row in self.suspects:
            key = row["kernel"], row["file"], row["line"], row["stream"]
            counts[key] = counts.get(key, 0) + 1
        sources = source_lines(tables)
        named = [
            (
                f"{kernel} at {place(tables, file, line)}, on stream {stream}"
                + (f" ({count} launches)" if count > 1 else ""),
                sources.get((file, line)),
            )
            for (kernel, file, line, stream), count in counts.items()
        ]
        more = len(named) - _MOST_SUSPECTS_SHOWN
        return named[:_MOST_SUSPECTS_SHOWN] + [(f"{more} more in trace.faults", None)] * (more > 0)


def faults(tables: Tables, libraries: Libraries) -> list[Fault]:
    by_process: dict[int, list[dict[str, Any]]] = {}
    for row in tables.arrow("faults").to_pylist():
        by_process.setdefault(row["process"] or 0, []).append(row)
    found = []
    for process, rows in by_process.items():
        first, suspects = rows[0], [row for row in rows if row["generation"]]
        advice = libraries.of_work(process, first["stack_id"], first["time_ns"] or 0)
        if library := library_of_kernel(first["kernel"] or ""):
            advice = advice_for(library)
        found.append(Fault(first["error"], suspects, first["time_ns"], advice))
    return found


def verdict(tables: Tables) -> str | None:
    """The text that goes under the traceback."""
    if not (found := faults(tables, Libraries(tables))):
        return None
    fault = found[0]
    lines = [f"cudaviz: {fault.headline(tables)}"]
    for name, source in fault.named_suspects(tables):
        lines += [f"  suspect: {name}"] * (not fault.is_certain)
        lines += [f"    {source.strip()}"] if source else []
    return "\n".join([*lines, f"  {fault.advice}", f"  {RESTART}"])
