"""Words for a fault that ruined the CUDA context."""

from dataclasses import dataclass
from typing import Any

from cudaviz._util.units import format_count
from cudaviz.analysis.advice import advice_for
from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.libraries import LAUNCHERS, Libraries, library_of_kernel
from cudaviz.trace.gpus import Gpus, owner_of
from cudaviz.trace.memory import Owner
from cudaviz.trace.stacks import place, source_lines
from cudaviz.trace.tables import Tables

RESTART = "The CUDA context is dead: restart Python (in a notebook, its kernel) to use the GPU."

_ASSERT = "CUDA_ERROR_ASSERT"
_BAD_POINTERS = (
    "Check the kernel's indices against its arrays' sizes, and the types of its arguments."
)
_HARDWARE = "Have the GPU checked: `nvidia-smi -q` and the system's log have its errors."
# What happened, after cuda.h, and what to look for.
_ERRORS = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": ("an illegal memory access", _BAD_POINTERS),
    "CUDA_ERROR_MISALIGNED_ADDRESS": (
        "a misaligned memory access",
        "Check pointer casts: an address must be a multiple of the size that is read or written.",
    ),
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": (
        "an access in the wrong address space",
        "An instruction got an address in memory that it cannot use (global, shared or local). "
        "Look for an atomic operation on a local variable, and for a stray pointer or index.",
    ),
    _ASSERT: ("a failed assertion", "CUDA printed the assertion to the process's error output."),
    "CUDA_ERROR_LAUNCH_TIMEOUT": ("a timeout", "Split the kernel's work into shorter launches."),
    "CUDA_ERROR_HARDWARE_STACK_ERROR": (
        "a stack overflow or a corrupt stack",
        "Look for deep recursion, and for writes past the end of a local array.",
    ),
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": (
        "an illegal instruction",
        "Look for `__trap()`, for calls through bad pointers, and for a barrier or a `_sync` "
        "function that is called with the wrong threads.",
    ),
    "CUDA_ERROR_INVALID_PC": (
        "a jump to an invalid address",
        "Look for calls through bad pointers, such as a virtual call on an object from the host.",
    ),
    "CUDA_ERROR_LAUNCH_FAILED": (
        "an exception on the device",
        "Look for `__trap()`, for an invalid pointer, and for an index beyond shared memory.",
    ),
    "CUDA_ERROR_TENSOR_MEMORY_LEAK": (
        "a leak of tensor memory",
        "A kernel must free all the tensor memory that it allocated before it ends.",
    ),
    "CUDA_ERROR_CONTAINED": (
        "an error that the GPU contained",
        f"Look for an invalid access to another GPU's memory over NVLink. {_HARDWARE}",
    ),
}
# No kernel causes these, so none is blamed.
_OUTSIDE_ERRORS = {
    "CUDA_ERROR_MPS_CLIENT_TERMINATED": (
        "The MPS server ended this process's use of the GPU",
        "The server's log says why.",
    ),
    "CUDA_ERROR_EXTERNAL_DEVICE": (
        "A device outside CUDA, whose signal the GPU waited for, reported an error",
        "Check that device: the data that it shared is invalid.",
    ),
    "CUDA_ERROR_ECC_UNCORRECTABLE": ("The GPU's memory had an uncorrectable error", _HARDWARE),
    "CUDA_ERROR_NVLINK_UNCORRECTABLE": ("NVLink had an uncorrectable error", _HARDWARE),
}
_OTHER_ERROR = ("a fatal error", "NVIDIA's `compute-sanitizer` can say more.")
_NARROWING = (
    "With checks on (`checks=True`, or the option `--checks`), every launch is singled out."
)
_MOST_SUSPECTS_SHOWN = 8


@dataclass(frozen=True)
class Fault:
    """The fault of one process."""

    error: str
    # Rows of `faults`, earliest launch first. Empty if the launch was not recorded.
    suspects: list[dict[str, Any]]
    time_ns: int | None
    # What each suspect's library has to say of a failed assertion.
    hints: list[str]
    owners: tuple[Owner, ...]

    @property
    def is_certain(self) -> bool:
        return len(self.suspects) == 1 and bool(self.suspects[0]["certain"])

    @property
    def advice(self) -> str:
        advice = (_ERRORS | _OUTSIDE_ERRORS).get(self.error, _OTHER_ERROR)[1]
        if self.error == _ASSERT:
            advice = " ".join([advice, *self.hints])
        is_a_run = len({row["stream"] for row in self.suspects}) < len(self.suspects)
        return f"{advice} {_NARROWING}" if is_a_run else advice

    def headline(self, tables: Tables) -> str:
        if self.error in _OUTSIDE_ERRORS:
            return f"{_OUTSIDE_ERRORS[self.error][0]} ({self.error})."
        what = f"{_ERRORS.get(self.error, _OTHER_ERROR)[0]} ({self.error})"
        if self.is_certain:
            row = self.suspects[0]
            kernel = kernel_names(tables)(row["kernel"])
            where = place(tables, row["file"], row["line"])
            return f"Kernel {kernel}, launched at {where}, caused {what}."
        if not self.suspects:
            return f"The GPU met {what}, in work that was not recorded."
        return f"One of {format_count(len(self.suspects), 'suspect')} caused {what}."

    def named_suspects(self, tables: Tables) -> list[tuple[str, str | None]]:
        """Each distinct suspect in words, with its line's source."""
        counts: dict[tuple[Any, ...], int] = {}
        for row in self.suspects:
            key = row["kernel"], row["file"], row["line"], row["stream"]
            counts[key] = counts.get(key, 0) + 1
        sources, names = source_lines(tables), kernel_names(tables)
        named = [
            (
                f"{names(kernel)} at {place(tables, file, line)}, on stream {stream}"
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
        first = rows[0]
        suspects = [r for r in rows if r["generation"] and r["error"] not in _OUTSIDE_ERRORS]
        distinct = {(row["kernel"], row["stack_id"]): row for row in suspects or [first]}
        hints = dict.fromkeys(_hint(row, process, libraries) for row in distinct.values())
        owners = tuple(set(map(owner_of, suspects or [first])))
        found.append(
            Fault(first["error"], suspects, first["time_ns"], list(filter(None, hints)), owners)
        )
    return found


def _hint(row: dict[str, Any], process: int, libraries: Libraries) -> str:
    """Only a kernel whose source is the user's can be compiled again."""
    kernel, stack_id = row["kernel"], row["stack_id"]
    library = library_of_kernel(kernel or "")
    advice = (
        advice_for(library)
        if library
        else libraries.of_work(process, stack_id, row["time_ns"] or 0)
    )
    is_own = kernel and not library and "::" not in kernel
    is_own = is_own and all(
        package.startswith(LAUNCHERS) for package, _ in libraries.calls_below_line(stack_id)
    )
    return (is_own and advice.own_device_assert) or advice.device_assert


def verdict(tables: Tables) -> str | None:
    """The text that goes under the traceback."""
    if not (found := faults(tables, Libraries(tables))):
        return None
    fault = found[0]
    gpu = Gpus(tables).named(fault.owners)
    lines = [f"cudaviz: {f'On {gpu}: ' * bool(gpu)}{fault.headline(tables)}"]
    for name, source in fault.named_suspects(tables):
        lines += [f"  suspect: {name}"] * (not fault.is_certain)
        lines += [f"    {source.strip()}"] if source else []
    return "\n".join([*lines, f"  {fault.advice}", f"  {RESTART}"])
