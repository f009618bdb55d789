"""Where every byte of the devices in use has gone."""

from typing import NamedTuple

import pandas as pd

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz._util.units import format_bytes
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.capture.driver.device_memory import devices_in_use
from cudaviz.capture.sources.cupy.objects import pinned_bytes
from cudaviz.errors import CudavizError
from cudaviz.inspection.ledger.account import Account, measure
from cudaviz.inspection.ledger.parts import own_share, parts_of
from cudaviz.trace.columns import conform, to_pandas
from cudaviz.trace.tables import Tables

_NO_DEVICE = "This process uses no GPU, so there is no device memory to account for."


class _Books(NamedTuple):
    accounts: list[Account]
    pinned_used: int = 0
    pinned_cached: int = 0


def ledger() -> pd.DataFrame:
    """The parts of each device in use, which add up to `cudaMemGetInfo`'s total.

    What is no part of that sum stands in `attrs`: `pinned_bytes`, `pinned_cached_bytes`,
    `nvidia_smi_bytes` by device, and `notes`. The frame is empty where no GPU is in use.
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
            accounts = [measure(device, scan, live) for device in devices]
        except CudaError as error:
            raise CudavizError(
                f"Cannot measure the GPU's memory. {error} After a fatal fault only a restart "
                "brings the context back; cudaviz.holders() still works."
            ) from None
        return _Books(accounts, *pinned_bytes(scan))


def _nvidia_smi_note(account: Account) -> str:
    nvml = account.nvml
    if nvml.used is None:
        return f"NVML gives no figure for GPU {account.device}, so nvidia-smi's is unknown."
    own = own_share(account)
    return (
        f"nvidia-smi shows {format_bytes(nvml.used)} in use on GPU {account.device}"
        + ("" if own is None else f", {format_bytes(own)} of it by this process")
        + f", against {format_bytes(account.blocks)} of arrays: it counts cached blocks, other "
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
    if books.pinned_cached:
        note += " cupy.get_default_pinned_memory_pool().free_all_blocks() returns what is cached."
    return note
