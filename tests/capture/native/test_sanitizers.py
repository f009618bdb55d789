"""The tests that reach the C++, again on builds with the address and the thread sanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import CHECKOUT
from uv import find_uv_bin

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
OPTIONS = {
    # CPython keeps much until it exits. Noting each malloc's whole stack is most of the cost.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=3",
    # The sanitizer cannot see the atomics that order Arrow's and NumPy's own threads. Its
    # deadlock detector follows 64 locks, and a fork takes all of the recorder's.
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:detect_deadlocks=0",
}
# The address sanitizer must see each object freed. A race needs no such sight.
ALLOCATORS = {"address": "malloc", "thread": "pymalloc"}
TESTS = [
    "tests/capture/native/test_without_the_gil.py",
    "tests/capture/native/test_cupy_arrays.py",
    "tests/capture/native/test_gpu_children.py",
    "tests/capture/native/test_live_blocks.py",
    "tests/capture/native/test_packed_rows.py",
    "tests/capture/native/test_store.py",
    "tests/capture/core/test_backlog.py",
    "tests/capture/core/test_decoder.py",
    "tests/capture/test_recording.py",
    "tests/capture/test_samples.py",
    "tests/debugging/test_registry.py",
    "tests/inspection/test_holders.py",
]
# These start another Python, which has the ordinary build.
IN_OTHER_PROCESSES = ("crash", "full_disk", "forked_child", "another_process", "within_the_bound")
# These rest on how long an operation takes, or take long and reach nothing new.
LEFT_OUT = (
    *IN_OTHER_PROCESSES,
    "TestTimers",
    "each_way_to_spend",
    "outlive_the_samples",
    "slow_reader",
    "in_a_flood",
    "a_thousand_starts",
    "[all]",
)


def build(sanitizer, folder):
    settings = {
        "cmake.define.CUDAVIZ_SANITIZER": sanitizer,
        "cmake.define.CUDAVIZ_VIEWER": "OFF",
        "cmake.build-type": "Debug",
        "build-dir": folder / "build",
    }
    flags = [f"--config-setting={name}={value}" for name, value in settings.items()]
    command = ["build", "--wheel", "--python", sys.executable, "--out-dir", folder, *flags]
    subprocess.run([find_uv_bin(), *command], cwd=CHECKOUT, check=True)
    (module,) = (folder / "build").glob("_native*.so")
    return module


def compilers_library(name):
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in RUNTIMES],
)
def sanitizer(request):
    return request.param


@pytest.fixture(scope="module")
def run(sanitizer, tmp_path_factory):
    module = build(sanitizer, tmp_path_factory.mktemp(sanitizer))
    # The runtime must come first, and must find the C++ library that it wraps.
    preload = " ".join(map(compilers_library, (RUNTIMES[sanitizer], "libstdc++.so")))
    python = ["env", f"LD_PRELOAD={preload}", sys.executable]
    # GCC's runtimes before 14 cannot cope with the wider address randomisation of newer kernels.
    if not subprocess.run(["setarch", "-R", "true"]).returncode:
        python = ["setarch", "-R", *python]

    def run(*arguments):
        command = [*python, Path(__file__).with_name("sanitized.py"), module, *arguments]
        env = os.environ | OPTIONS | {"PYTHONMALLOC": ALLOCATORS[sanitizer]}
        return subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)

    return run


def test_the_sanitizer_sees_a_planted_mistake(run, sanitizer):
    done = run(sanitizer)
    assert done.returncode
    assert f"{sanitizer.title()}Sanitizer" in done.stderr and "cudaviz::" in done.stderr


def test_the_native_code_is_clean(run):
    done = run("-qs", *TESTS, "-k", f"not ({' or '.join(LEFT_OUT)})")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr
