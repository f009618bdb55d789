"""Rows of `ooms`: what the device and its allocators looked like when a request was refused."""

import os
from contextlib import suppress

from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import Records
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError, own_calls
from cudaviz.capture.driver.device_memory import nvml_view, shares
from cudaviz.trace.columns import Row


def device_facts(device: int, free_then: int | None = None) -> dict[str, int]:
    """Those columns that can be measured. There are none if `free_then` no longer holds."""
    facts: dict[str, int] = {}
    # On a full device the driver may refuse these questions too.
    with suppressed("measuring a full device"), suppress(CudaError), _native.quiet():
        if device in device_memory.devices_in_use():
            with device_memory.on_device(device), own_calls():
                free, total = device_memory.free_and_total()
                if free_then not in (None, free):
                    return facts
                facts.update(device_free_bytes=free, device_total_bytes=total)
                allocated = sum(device_memory.driver_allocations(device).values())
                allocated += device_memory.async_pool_bytes(device)[1]
                facts.update(driver_bytes=allocated)
                context = device_memory.typical_context_bytes(device)
                found = shares(total - free, allocated, context, nvml_view(device).processes)
                facts.update(process_bytes=found.own, other_process_bytes=found.others)
    return facts


def refusal_rows(records: Records, pool: int) -> list[Row]:
    """For one pool that refused without the GIL, so that its rows are made a moment later."""
    rows = []
    for values in records.tolist():
        row = dict(zip(records.dtype.names or (), values, strict=True))
        if row["pool"] == pool:
            row |= dict(pool=_native.pool_name(pool), stack_id=row.pop("stack") or None)
            known = {column: value for column, value in row.items() if value != _native.UNKNOWN}
            rows.append(dict(known, process=os.getpid()))
    # Measuring takes long, and a search for a batch size is refused many times.
    if rows and "device" in rows[-1]:
        rows[-1] |= device_facts(rows[-1]["device"], rows[-1].get("device_free_bytes"))
    return rows
