"""From what was measured to parts that add up to the device's total."""

from typing import NamedTuple

from cudaviz._util.units import format_bytes
from cudaviz.capture.driver.processes import CONTEXT_SLACK, shares
from cudaviz.inspection.ledger.account import Account

_FREE_ALL = "free_all_blocks()"


class Part(NamedTuple):
    part: str
    bytes: int
    detail: str
    inferred: bool = False


def parts_of(account: Account) -> list[Part]:
    parts = _cupy_parts(account)
    others = max(0, account.allocated - sum(part.bytes for part in parts) - account.own_buffers)
    lines = ", ".join(f"{format_bytes(size)} at {line}" for line, size in account.library_lines)
    parts += [
        Part(
            "other_allocators",
            others,
            "Other libraries' pools and workspaces, and plain cudaMalloc"
            + (f": {lines}." if lines and others else "."),
        ),
        Part("cudaviz", account.own_buffers, "The recording's own buffers."),
    ]
    parts += _outside_parts(account, allocated=sum(part.bytes for part in parts))
    parts.append(Part("free", account.free, "What cudaMemGetInfo calls free."))
    rest = account.total - sum(part.bytes for part in parts)
    return [*parts, Part("unattributed", rest, "What no other part explains.", inferred=True)]


def own_share(account: Account) -> int | None:
    """What nvidia-smi lists for this process, if it does."""
    used = account.total - account.free
    found = shares(used, account.allocated, account.typical_context, account.nvml.processes)
    return found.own if found.own_is_measured else None


def _cupy_parts(account: Account) -> list[Part]:
    return [
        Part(
            "live_arrays",
            account.blocks - account.rounding,
            "Arrays and FFT work areas. cudaviz.holders() says what keeps each.",
        ),
        Part("rounding", account.rounding, "The pool rounds each request up to 512 bytes."),
        Part(
            "cached_releasable",
            account.releasable + account.async_cached,
            f"Freed, and kept by a pool for reuse. Its {_FREE_ALL} returns it.",
        ),
        Part(
            "cached_split",
            account.split,
            f"Freed and reusable, but in a segment with a live array, so {_FREE_ALL} cannot.",
        ),
    ]


def _outside_parts(account: Account, allocated: int) -> list[Part]:
    used = account.total - account.free
    found = shares(used, allocated, account.typical_context, account.nvml.processes)
    context = max(0, found.own - allocated)
    if context > account.typical_context + CONTEXT_SLACK:
        context = account.typical_context + CONTEXT_SLACK
    basis = "NVML's figure for this process" if found.own_is_measured else "an estimate"
    return [
        Part(
            "context",
            context,
            f"The CUDA context, its threads' stacks and loaded kernels, from {basis}.",
            inferred=True,
        ),
        Part(
            "other_processes",
            found.others,
            "As NVML lists them."
            if found.others_are_measured
            else "What this process does not account for. NVML does not list them all here.",
            inferred=not found.others_are_measured,
        ),
    ]
