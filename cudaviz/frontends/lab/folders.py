"""Telling whether the server and a kernel mean the same folder by a path."""

import os
from pathlib import Path


def identity(folder: str) -> str | None:
    """Differs on another machine, even a copy of this one, and in another container's files."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        status = os.stat(folder)
    except OSError:
        return None
    return f"{boot}:{status.st_dev}:{status.st_ino}"
