"""What this machine has for recording, what it lacks, and the command that mends it.

Nothing here initialises CUDA: the trial on the GPU runs in a process of its own.
"""

import platform
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata, util

from cudaviz._util.startup._cudaviz_child import OWN_PROCESS
from cudaviz._util.units import format_bytes
from cudaviz._version import __version__
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver import cupti, gpus
from cudaviz.debugging.kernels.counters import NOT_SAMPLED
from cudaviz.errors import RecordingError
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, KERNEL_LINES

# Before 13.4, CuPy's pools have no `malloc` that the recorder can stand in for.
_OLDEST_CUPY, _NEWEST_CUPY = (13, 4), 14
_OLDEST_CUDA = 12
_TRIAL_SECONDS = 120
_ALLOWED = "allowed, so `kernel_lines=True` works"
_TRIAL = f"""
import sys
import cupy, cudaviz
with cudaviz.record() as recording:
    (cupy.arange(4) + 1).get()
lacks = recording.trace.info.lacks
with cudaviz.record(kernel_lines=True) as sampling:
    pass
print(sampling.trace.info.lacks.get({KERNEL_LINES!r}, {_ALLOWED!r}))
sys.exit(
    lacks.get({DEVICE_MEMORY!r})
    or lacks.get({GPU_ACTIVITY!r})
    or (0 if recording.trace.summary()["kernel_ns"] else "CUPTI reported no kernel.")
)
"""


@dataclass(frozen=True)
class Check:
    subject: str
    found: str
    # None where all is well.
    fix: str | None = None


def diagnosis() -> str:
    """A line for each thing that recording needs, and what can be recorded here."""
    machine, no_gpu = gpus.machine(), gpus.why_no_gpu()
    major, packages = cupti.wanted_release(), _installed()
    checks = [
        Check("cudaviz", f"{__version__}, on Python {platform.python_version()}"),
        *check_driver(machine, no_gpu),
        check_cupy(_installed_cupy(packages), major),
        *check_libraries(packages),
        _check_cupti(),
    ]
    if not any(check.fix for check in checks):
        checks += _try_on_the_gpu()
    return _as_text([*checks, *_check_running_recording(no_gpu)], no_gpu)


def check_driver(machine: gpus.Machine, no_gpu: str | None) -> list[Check]:
    if machine.driver is None or machine.cuda is None:
        fix = (
            "If this machine has an NVIDIA GPU, install its driver and see that `nvidia-smi` "
            "works. Start a container with `--gpus all`."
        )
        return [Check("Driver", str(no_gpu), fix)]
    too_old = machine.cuda[0] < _OLDEST_CUDA
    driver = Check(
        "Driver",
        f"{machine.driver}, for CUDA up to {machine.cuda[0]}.{machine.cuda[1]}",
        "Update the driver to 525 or later, as cudaviz needs CUDA 12." if too_old else None,
    )
    cards = [Check(f"GPU {index}", _describe(gpu)) for index, gpu in enumerate(machine.gpus)]
    if cards:
        cards += [Check("GPU", f"one more is left out: {why}") for why in machine.refusals]
    if no_gpu and cards:
        cards.append(Check("GPU", no_gpu, "Run `unset CUDA_VISIBLE_DEVICES`."))
    elif no_gpu:
        cards.append(Check("GPU", no_gpu, "Ask for a GPU for this job or container."))
    return [driver, *cards]


def check_cupy(installed: Mapping[str, str], major: int) -> Check:
    """`installed` has the version of each package of CuPy. `major` is the CUDA that suits."""
    install = f"pip install 'cudaviz[cu{major}]'"
    if not installed:
        return Check("CuPy", "not installed", f"Run `{install}`.")
    found = ", ".join(f"{version} ({name})" for name, version in installed.items())
    (name, version), *others = installed.items()
    built_for = re.fullmatch(r"cupy-cuda(\d\d)\w", name)
    if others:
        problem = "These packages overwrite each other"
    elif built_for and not _OLDEST_CUDA <= int(built_for[1]) <= major:
        problem = f"This package is for CUDA {built_for[1]}, and this machine needs CUDA {major}"
    elif "rocm" in name:
        problem = "cudaviz records NVIDIA GPUs only"
    elif not _OLDEST_CUPY <= tuple(map(int, re.findall(r"\d+", version))) < (_NEWEST_CUPY + 1,):
        problem = "cudaviz records CuPy 13 and 14, from 13.4 on"
    else:
        return Check("CuPy", found)
    commands = f"pip uninstall -y {' '.join(installed)} && {install}"
    return Check("CuPy", found, f"{problem}. Run `{commands}`.")


def check_libraries(installed: Mapping[str, str]) -> list[Check]:
    """A line for each other library that is among these packages. None of them is needed."""
    checks = []
    for library in LIBRARIES:
        own = [name for name in installed if re.fullmatch(library.packages or "", name)]
        if own:
            found = ", ".join(f"{installed[name]} ({name})" for name in sorted(own))
            checks.append(Check(library.title, found))
    return checks


def _describe(gpu: gpus.Gpu) -> str:
    memory = "" if gpu.total_bytes is None else f", {format_bytes(gpu.total_bytes)}"
    return "{}{}, compute capability {}.{}".format(gpu.name, memory, *gpu.compute_capability)


def _installed() -> dict[str, str]:
    """The version of each package. Of two with one name, the first on the path is in use."""
    packages = reversed([package.metadata for package in metadata.distributions()])
    return {
        each["Name"].lower().replace("_", "-"): each["Version"]
        for each in packages
        if each and "Name" in each
    }


def _installed_cupy(packages: Mapping[str, str]) -> dict[str, str]:
    ours = (name for name in packages if re.fullmatch(r"cupy(-(cuda|rocm).*)?", name))
    installed = {name: packages[name] for name in sorted(ours)}
    if not installed and util.find_spec("cupy"):
        import cupy

        return {"cupy": cupy.__version__}
    return installed


def _check_cupti() -> Check:
    install = cupti.install_command()
    try:
        library = cupti.load()
    except RecordingError:
        return Check("CUPTI", "not found", f"Run `{install}`.")
    found = f"{cupti.version()}, from {library.path}"
    if library.release > (usable := gpus.newest_usable_cuda()):
        return Check("CUPTI", found, f"This machine needs CUPTI {usable}. Run `{install}`.")
    # Recording works in these two cases, so they are not the lack of CUPTI.
    if sentence := cupti.mismatch() or cupti.rival():
        return Check("Releases", f"CUPTI {found}", sentence)
    return Check("CUPTI", found)


def _try_on_the_gpu() -> list[Check]:
    command = [sys.executable, OWN_PROCESS, "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        found = f"a new process did not finish one kernel in {_TRIAL_SECONDS} s"
        return [Check("Trial", found, "Run `nvidia-smi` to see what the GPU is doing.")]
    if not trial.returncode:
        ran = Check("Trial", "a new process ran a kernel and recorded it")
        return [ran, check_counters(trial.stdout.strip().rpartition("\n")[2])]
    if trial.returncode < 0:
        cause = f"a new process died: {signal.strsignal(-trial.returncode)}"
    else:
        cause = trial.stderr.strip().rpartition("\n")[2]
    fix = (
        "Unless that names the fix, see whether CuPy works alone: "
        '`python -c "import cupy; print(cupy.arange(4) + 1)"`.'
    )
    return [Check("Trial", cause, fix)]


def check_counters(answer: str) -> Check:
    """From what a recording with kernel lines said that it lacked."""
    if answer == _ALLOWED:
        return Check("Counters", answer)
    fix = answer.removeprefix(NOT_SAMPLED).strip()
    return Check("Counters", "refused, so `kernel_lines=True` gives no lines", fix)


def _check_running_recording(no_gpu: str | None) -> list[Check]:
    """What only this process knows, such as that another profiler holds CUPTI in it."""
    running = lifecycle.current()
    if running is None or no_gpu:
        return []
    lacks = running.context.lacks
    reason = lacks.get(DEVICE_MEMORY) or lacks.get(GPU_ACTIVITY)
    if reason is None:
        return [Check("Recording", "running")]
    return [Check("Recording", "running, but incomplete", reason)]


def _as_text(checks: list[Check], no_gpu: str | None) -> str:
    lines = []
    for check in checks:
        lines.append(f"{'--' if check.fix else 'ok'}  {check.subject:<9}  {check.found}")
        if check.fix:
            lines.append(f"{'':15}{check.fix}")
    failed = {check.subject for check in checks if check.fix}
    if no_gpu or "CuPy" in failed:
        outcome = "Here cudaviz records NumPy arrays, and opens saved traces. It records no GPU."
    elif failed == {"CUPTI"}:
        outcome = "Here cudaviz records GPU memory, but no kernels, copies or waits."
    elif failed == {"Counters"}:
        outcome = "Everything that cudaviz needs is here, except for the lines inside kernels."
    elif failed:
        outcome = "Recording may be incomplete until the lines marked -- are mended."
    else:
        outcome = "Everything that cudaviz needs is here."
    return "\n".join([*lines, "", outcome])
