"""Why the GPU's counters are refused, and how to allow them."""

from cudaviz.capture import _native

_INSUFFICIENT_PRIVILEGES = 35
NOT_SAMPLED = "The lines inside kernels were not sampled."
ALLOW = (
    "Run as root, or put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a file of "
    "`/etc/modprobe.d` and reboot. A container needs `--cap-add SYS_ADMIN`, and in WSL they are "
    "allowed under Developer in the NVIDIA Control Panel."
)


def refusal(status: int) -> str:
    """For an answer of CUPTI's to a request for samples."""
    if status == _INSUFFICIENT_PRIVILEGES:
        return f"The driver refuses the GPU's performance counters to this user. {ALLOW}"
    return (
        "The GPU's performance counters cannot be used: CUPTI answered "
        f"{_native.cupti_error_name(status)}. Stop any other profiler or monitor that holds them, "
        "such as DCGM. A virtual or partitioned GPU may have none. If they are not allowed: "
        f"{ALLOW}"
    )
