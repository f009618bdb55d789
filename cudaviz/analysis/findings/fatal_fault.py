"""fatal_fault: a launch ruined the CUDA context."""

from collections.abc import Iterator

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernels.fault_verdict import RESTART, faults


def find(analysis: Analysis) -> Iterator[Finding]:
    for fault in faults(analysis, analysis.libraries):
        message = fault.headline(analysis)
        if fault.suspects and not fault.is_certain:
            message += (
                f" Suspects: {'; '.join(name for name, _ in fault.named_suspects(analysis))}."
            )
        # Naming one of several lines would pass a guess off as the cause.
        is_one_line = len({(row["file"], row["line"]) for row in fault.suspects}) == 1
        blamed = fault.suspects[0] if is_one_line else {}
        yield Finding(
            kind="fatal_fault",
            severity="error",
            file=blamed.get("file"),
            line=blamed.get("line"),
            message=message,
            fix=f"{fault.advice} {RESTART}",
            start_ns=fault.time_ns,
            end_ns=fault.time_ns,
            stack_id=blamed.get("stack_id"),
            owners=fault.owners,
        )
