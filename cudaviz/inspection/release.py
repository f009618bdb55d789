"""Letting go of the memory that no variable of the user's holds."""

import gc
from collections import Counter
from typing import Any

import pandas as pd

from cudaviz._util.heap_scan import HeapScan
from cudaviz._util.units import format_bytes
from cudaviz.capture import _native
from cudaviz.capture.driver import cuda, device_memory
from cudaviz.capture.driver.cuda import ask
from cudaviz.capture.sources.cupy.objects import plan_caches
from cudaviz.inspection.census import Census, Share
from cudaviz.inspection.holders import array_holders
from cudaviz.inspection.ipython_references import hidden_references
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.trace.holders import GRAPH

_SOURCES = {
    "output_history": "old outputs",
    "traceback": "the last traceback",
    "fft_plan": "FFT plan caches",
    "cycle": "reference cycles",
    GRAPH: "the autograd graphs that old outputs or the traceback kept",
}


def release(shell: Any) -> str:
    """Drop old outputs, the last traceback, FFT plans and cached blocks. Says what came back."""
    before = array_holders()
    for hidden in hidden_references(shell):
        hidden.drop()
    _empty_plan_caches()
    gc.collect()
    device_bytes, pinned, left = _return_cached_blocks()
    after = array_holders()

    lines = [_freed_line(before, after)]
    if device_bytes:
        lines.append(f"Returned {format_bytes(device_bytes)} of GPU memory to the driver.")
    if pinned:
        lines.append(f"Returned {format_bytes(pinned)} of pinned host memory.")
    lines += [
        f"{format_bytes(share.split)} stays cached, {share.library.why_cached}."
        for share in left
        if share.split
    ]
    if len(after):
        lines.append(
            f"{format_bytes(after['bytes'].sum())} of arrays is still held; "
            "%cudaviz holders says by what."
        )
    return "\n".join(lines)


def _empty_plan_caches() -> None:
    for cache in plan_caches(HeapScan()):
        # Unlike clear(), this leaves the cache usable throughout, which its own thread needs.
        size = cache.get_size()
        cache.set_size(0)
        cache.set_size(size)


def _return_cached_blocks() -> tuple[int, int, list[Share]]:
    """How many device bytes and pinned bytes went back, and what the libraries still have."""
    devices = device_memory.devices_in_use()
    before, pinned_before = _held(devices)
    # A pool that draws on another library's returns its segments to that one's cache.
    for library in LIBRARIES:
        library.give_back(devices)
    for device in devices:
        _trim_async_pool(device)
    after, pinned_after = _held(devices)
    return max(0, _total(before) - _total(after)), pinned_before - pinned_after, after


def _held(devices: list[int]) -> tuple[list[Share], int]:
    """The libraries' device memory, and their pinned bytes."""
    scan = HeapScan()
    with _native.quiet():
        census = Census.of(scan, devices)
        shares = [
            share for device in devices for share in census.shares(device, _async_cache(device))
        ]
    return shares, sum(sum(library.pinned_bytes(scan)) for library in LIBRARIES)


def _async_cache(device: int) -> int:
    with device_memory.on_device(device):
        used, reserved = device_memory.async_pool_bytes(device)
    return reserved - used


def _total(shares: list[Share]) -> int:
    return sum(share.blocks + share.releasable + share.split for share in shares)


def _trim_async_pool(device: int) -> None:
    if not _async_cache(device):
        return
    with device_memory.on_device(device):
        # Frees are ordered on their streams, and count only once those have caught up.
        ask(cuda.driver.cuCtxSynchronize)
        ask(cuda.driver.cuMemPoolTrimTo, device_memory.async_pool(device), 0)


def _freed_line(before: pd.DataFrame, after: pd.DataFrame) -> str:
    freed: Counter[str] = Counter()
    gone = before[~before["addr"].isin(after["addr"]) & before["kind"].isin(list(_SOURCES))]
    for kind, size in zip(gone["kind"], gone["bytes"], strict=True):
        freed[kind] += size
    if not freed:
        return "No array was held only by old outputs, a traceback, an FFT plan or a cycle."
    parts = (f"{format_bytes(size)} from {_SOURCES[kind]}" for kind, size in freed.most_common())
    return f"Freed {format_bytes(freed.total())} of arrays: {', '.join(parts)}."
