"""Finding CUPTI's library."""

from cuda.pathfinder import load_nvidia_dynamic_lib

from cudaviz.capture import _native
from cudaviz.capture.driver import gpus
from cudaviz.errors import RecordingError


def install_command() -> str:
    package = {12: "nvidia-cuda-cupti-cu12", 13: "'nvidia-cuda-cupti==13.*'"}[gpus.cuda_major()]
    return f"pip install {package}"


def load() -> str:
    """Load CUPTI, preferring a copy that is in the process already. Returns its path."""
    try:
        path = str(load_nvidia_dynamic_lib("cupti").abs_path)
        _native.load_cupti(path)
    except (RuntimeError, OSError):
        raise RecordingError(f"CUPTI was not found. Run `{install_command()}`.") from None
    return path


def version() -> str:
    number = _native.cupti_version()
    # CUDA 12 counted revisions of the interface, in place of releases.
    return f"{number // 10000}.{number // 100 % 100}" if number > 10000 else f"12 (API {number})"
