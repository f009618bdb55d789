"""The state of a device at the moment that it refused a request."""

from contextlib import suppress

from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.processes import nvml_view, shares

_FACTS = (
    "device_free_bytes",
    "device_total_bytes",
    "driver_bytes",
    "process_bytes",
    "other_process_bytes",
)


def device_facts(device: int) -> dict[str, int | None]:
    """Columns of the `ooms` frame, None where unknown."""
    facts: dict[str, int | None] = dict.fromkeys(_FACTS)
    # The user's own error is on its way up, and nothing may take its place.
    with suppress(Exception):
        if device in device_memory.devices_in_use():
            with device_memory.on_device(device):
                _gather(device, facts)
    return facts


def _gather(device: int, facts: dict[str, int | None]) -> None:
    free, total = device_memory.free_and_total()
    facts.update(device_free_bytes=free, device_total_bytes=total)
    allocated = sum(device_memory.driver_allocations(device).values())
    allocated += device_memory.async_pool_bytes(device)[1]
    facts.update(driver_bytes=allocated)
    context = device_memory.typical_context_bytes(device)
    found = shares(total - free, allocated, context, nvml_view(device).processes)
    facts.update(process_bytes=found.own, other_process_bytes=found.others)
