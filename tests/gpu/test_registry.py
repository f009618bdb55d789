"""The launch registry, and kernels built ahead with nvcc."""

import subprocess

import cupy as cp
import numpy as np
import pytest
from gpu.cases import _ms, _spinner, _sync

import cudaviz
from cudaviz import registry

SOURCE = """#include <cudaviz/assertions.cuh>
extern "C" __global__ void ahead(int limit, CUDAVIZ_KERNEL_ARGS) {
    CUDAVIZ_KERNEL_ASSERT(threadIdx.x < limit, cudaviz_assertions, cudaviz_generation);
}
"""


def launcher(folder):
    (folder / "ahead.cu").write_text(SOURCE)
    options = [
        "-cubin",
        f"-arch=sm_{cp.cuda.Device().compute_capability}",
        "-I",
        cudaviz.get_include(),
    ]
    subprocess.run(["nvcc", *options, "ahead.cu"], cwd=folder, check=True)
    kernel = cp.RawModule(path=str(folder / "ahead.cubin")).get_function("ahead")

    def launch(limit):
        pointer = registry.assertions_ptr()
        generation = registry.insert("model.cpp", "forward", 12, "ahead", 0)
        kernel((1,), (8,), (np.int32(limit), np.uint64(pointer), np.uint64(generation or 0)))
        return generation

    return launch


def test_an_announced_launch_counts_once():
    spin = _spinner()
    with cudaviz.record() as recording:
        spin((1,), (1,), _ms(0))
        generation = registry.insert("model.cpp", "forward", 12, "mine", 7)
        spin((2,), (1,), _ms(0))
        spin((3,), (1,), _ms(300))
        assert len(registry.snapshot()[1]) == 3
    assert recording.trace.launches.generation.tolist() == [1, generation, 3] == [1, 2, 3]
    assertions, launches = registry.snapshot()
    assert assertions.empty and not registry.has_failed()
    assert launches.kernel_name.tolist() == ["spin", "mine", "spin"]
    assert launches.launch_filename.tolist() == [__file__, "model.cpp", __file__]
    assert launches.grid_x.tolist() == [1, 2, 3]
    assert all("spin((" in stack for stack in launches.launch_stacktrace[::2])
    assert registry.do_all_devices_support_managed_memory


def test_the_header_in_a_recording(tmp_path):
    launch = launcher(tmp_path)
    with cudaviz.record() as recording:
        launch(8)
        guilty = launch(5)
        with pytest.raises(cudaviz.DeviceAssertionError, match=r"threadIdx\.x < limit"):
            _sync()
    for frame in (recording.trace.assertions, registry.snapshot()[0]):
        (row,) = frame.itertuples()
        assert (row.caller, row.failed_threads, row.line_number) == (guilty, 3, 3)
        assert (row.filename, row.function_name) == ("ahead.cu", "ahead")
    assert registry.has_failed()
    registry.clear()
    assert not registry.has_failed() and all(frame.empty for frame in registry.snapshot())


def test_the_header_with_no_recording(tmp_path):
    guilty = launcher(tmp_path)(5)
    _sync()
    assert registry.has_failed()
    (row,) = registry.snapshot()[0].itertuples()
    assert (row.caller, row.failed_threads, row.file, row.line) == (guilty, 3, "model.cpp", 12)


def test_disabled_the_header_is_a_plain_assert(tmp_path):
    launch = launcher(tmp_path)
    registry.enabled_at_runtime = False
    assert launch(5) is None
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="cudaErrorAssert"):
        _sync()
