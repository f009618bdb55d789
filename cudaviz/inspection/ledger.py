"""Where every byte of the devices in use has gone: what libraries, the driver and NVML say."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz._util.units import format_bytes
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.capture.driver.device_memory import (
    CONTEXT_SLACK,
    NvmlView,
    devices_in_use,
    nvml_view,
    shares,
)
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.errors import CudavizError
from cudaviz.inspection.census import Census, Share, recorded_blocks
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.inspection.library import Library
from cudaviz.trace.columns import conform, is_label, to_pandas
from cudaviz.trace.pools import DEVICE, DRIVER
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import LEDGER_PART

_NO_DEVICE = "This process uses no GPU, so there is no device memory to account for."


@dataclass(frozen=True, kw_only=True)
class Account:
    device: int
    total: int
    free: int
    libraries: tuple[Share, ...] = ()
    own_buffers: int = 0
    # Everything that this process has from the driver, the figures above included.
    allocated: int = 0
    # The user's lines at which other libraries allocated, as far as they were recorded.
    library_lines: tuple[tuple[str, int], ...] = ()
    typical_context: int = 0
    nvml: NvmlView = NvmlView()  # noqa: RUF009  (a tuple)


def measure(device: int, census: Census, live: Tables) -> Account:
    """`live` has the running recording's blocks and segments in its baseline, if there is one."""
    baseline = live.arrow("baseline")
    taken = baseline.filter(is_label(baseline, "pool", str(DRIVER.name))).to_pylist()
    segments = [row for row in taken if row["device"] == device and row["addr"]]
    pools = [pool for _, pool in census.pools() if pool.device == device]

    with device_memory.on_device(device):
        addresses = [*census.addresses(), *(row["addr"] for row in segments)]
        allocations = device_memory.driver_allocations(device, addresses)
        async_used, async_reserved = device_memory.async_pool_bytes(device)
        nvml = nvml_view(device)
        free, total = device_memory.free_and_total()
        typical_context = device_memory.typical_context_bytes(device)

    return Account(
        device=device,
        total=total,
        free=free,
        libraries=tuple(census.shares(device, async_cached=async_reserved - async_used)),
        own_buffers=monitor.device_bytes().get(device, 0),
        allocated=sum(allocations.values())
        + async_reserved
        + sum(p.own_async_bytes for p in pools),
        library_lines=_largest_lines(segments, live),
        typical_context=typical_context,
        nvml=nvml,
    )


def _largest_lines(segments: list[dict[str, int]], live: Tables) -> tuple[tuple[str, int], ...]:
    sizes: Counter[tuple[object, object]] = Counter()
    for segment in segments:
        if segment["file"] is not None:
            sizes[segment["file"], segment["line"]] += segment["bytes"]
    return tuple((place(live, *line), size) for line, size in sizes.most_common(3))


class Part(NamedTuple):
    part: str
    bytes: int
    detail: str
    inferred: bool = False
    # The calls that return it.
    fix: str | None = None


def parts_of(account: Account) -> list[Part]:
    parts = _library_parts(account.libraries)
    others = max(0, account.allocated - sum(part.bytes for part in parts) - account.own_buffers)
    lines = ", ".join(f"{format_bytes(size)} at {line}" for line, size in account.library_lines)
    parts += [
        Part(
            LEDGER_PART,
            others,
            "Libraries' workspaces, other pools and plain cudaMalloc"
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


def _sizes_of(share: Share) -> dict[str, int]:
    return dict(
        live_arrays=share.blocks - share.rounding,
        rounding=share.rounding,
        cached_releasable=share.releasable,
        cached_split=share.split,
    )


def _library_parts(libraries: Sequence[Share]) -> list[Part]:
    def having(part: str) -> list[tuple[Library, int]]:
        sizes = [(share.library, _sizes_of(share)[part]) for share in libraries]
        return sorted((each for each in sizes if each[1]), key=lambda each: -each[1])

    def divided(name: str, opening: str, remark: Callable[[Library], str] = lambda _: "") -> Part:
        each = [f"{who.title} {format_bytes(size)}{remark(who)}" for who, size in having(name)]
        total = sum(size for _, size in having(name))
        return Part(name, total, f"{opening}{': ' * bool(each)}{'; '.join(each)}.")

    arrays = divided("live_arrays", "Arrays and work areas, which cudaviz.holders() lists")
    releasable = divided(
        "cached_releasable",
        "Freed, and kept for reuse",
        lambda library: f", which {library.empty_cache} returns",
    )
    calls = [str(library.empty_cache) for library, _ in having(releasable.part)]
    split = divided(
        "cached_split",
        "Free for its own library, but not to be had back",
        lambda library: f", {library.why_cached}",
    )
    return [
        arrays,
        divided("rounding", "What pools add to each request"),
        releasable._replace(fix="\n".join(calls) or None),
        split._replace(inferred=not all(who.counts_its_use for who, _ in having(split.part))),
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


def of_other_allocators() -> dict[int, int]:
    """That part of each device's ledger."""
    return {
        account.device: part.bytes
        for account in _read_books().accounts
        for part in parts_of(account)
        if part.part == LEDGER_PART
    }


class _Books(NamedTuple):
    accounts: list[Account]
    # Each library's bytes in use, and cached.
    pinned: Sequence[tuple[Library, int, int]] = ()

    @property
    def pinned_used(self) -> int:
        return sum(used for _, used, _ in self.pinned)

    @property
    def pinned_cached(self) -> int:
        return sum(cached for _, _, cached in self.pinned)


def ledger() -> pd.DataFrame:
    """The parts of each device in use, which add up to `cudaMemGetInfo`'s total.

    What is no part of that sum stands in `attrs`: `pinned_bytes`, `pinned_cached_bytes`,
    `nvidia_smi_bytes` by device, and `notes`. `attrs["by_library"]` divides the parts of arrays
    and caches, by device and then by library. The frame is empty where no GPU is in use.
    """
    books = _read_books()
    rows = [
        dict(part._asdict(), device=account.device)
        for account in books.accounts
        for part in parts_of(account)
    ]
    frame = to_pandas(conform("ledger", rows))
    frame.attrs = {
        "pinned_bytes": books.pinned_used,
        "pinned_cached_bytes": books.pinned_cached,
        "nvidia_smi_bytes": {account.device: account.nvml.used for account in books.accounts},
        "by_library": {
            account.device: {share.library.name: _sizes_of(share) for share in account.libraries}
            for account in books.accounts
        },
        "notes": [*map(_nvidia_smi_note, books.accounts), _last_note(books)],
    }
    return frame


def ledger_text() -> str:
    """The ledger as `%cudaviz ledger` prints it."""
    books = _read_books()
    return "\n\n".join([*map(account_text, books.accounts), _last_note(books)])


def account_text(account: Account) -> str:
    lines = [f"GPU {account.device}: {format_bytes(account.total)}"]
    for part in parts_of(account):
        size = "~" * part.inferred + format_bytes(part.bytes)
        lines.append(f"  {part.part:<18}{size:>11}  {part.detail if part.bytes else ''}".rstrip())
    return "\n".join([*lines, f"~ marks what is inferred. {_nvidia_smi_note(account)}"])


def _read_books() -> _Books:
    devices = devices_in_use()
    if not devices:
        return _Books([])
    running = lifecycle.current()
    with gc_paused(), _native.quiet():
        live = Tables() if running is None else running.live_memory()
        scan = HeapScan()
        try:
            census = Census.of(scan, devices, recorded_blocks(live, DEVICE))
            accounts = [measure(device, census, live) for device in devices]
        except CudaError as error:
            raise CudavizError(
                f"Cannot measure the GPU's memory. {error} After a fatal fault only a restart "
                "brings the context back; cudaviz.holders() still works."
            ) from None
        return _Books(accounts, [(each, *each.pinned_bytes(scan)) for each in LIBRARIES])


def _nvidia_smi_note(account: Account) -> str:
    nvml = account.nvml
    if nvml.used is None:
        return f"NVML gives no figure for GPU {account.device}, so nvidia-smi's is unknown."
    own, blocks = own_share(account), sum(share.blocks for share in account.libraries)
    return (
        f"nvidia-smi shows {format_bytes(nvml.used)} in use on GPU {account.device}"
        + ("" if own is None else f", {format_bytes(own)} of it by this process")
        + f", against {format_bytes(blocks)} of arrays: it counts cached blocks, other "
        "libraries, contexts and other processes too."
        + (
            f" Its total also has {format_bytes(nvml.reserved)} that the driver reserves."
            if nvml.reserved
            else ""
        )
    )


def _last_note(books: _Books) -> str:
    if not books.accounts:
        return _NO_DEVICE
    note = (
        f"Pinned host memory, which is RAM: {format_bytes(books.pinned_used)} in use, "
        f"{format_bytes(books.pinned_cached)} cached."
    )
    calls = [str(library.empty_pinned_cache) for library, _, cached in books.pinned if cached]
    if calls:
        note += f" {' and '.join(calls)} return{'s' * (len(calls) == 1)} what is cached."
    return note
