"""The launch registry, as far as it needs no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import cudaviz
from cudaviz.capture.driver import gpus


@pytest.fixture
def registry():
    cudaviz.registry.clear()
    yield cudaviz.registry
    cudaviz.registry.enabled_at_runtime = cudaviz.registry.gather_launch_stacktrace = True


def insert(registry, kernel="k"):
    return registry.insert("model.cpp", "forward", 12, kernel, 7)


def test_an_entry_has_c10s_fields(registry):
    generation = insert(registry)
    assertions, launches = registry.snapshot()
    (row,) = launches.itertuples()
    assert (row.launch_filename, row.launch_function, row.launch_linenum) == (
        "model.cpp",
        "forward",
        12,
    )
    assert (row.kernel_name, row.stream, row.generation_number) == ("k", 7, generation)
    assert "generation = insert(registry)" in row.launch_stacktrace
    assert generation >= 1 and assertions.empty and not registry.has_failed()


def test_threads_never_share_a_generation(registry):
    with ThreadPoolExecutor(8) as threads:
        names = [str(number) for number in range(4000)]
        generations = list(threads.map(lambda name: insert(registry, name), names))
    launches = registry.snapshot()[1].set_index("generation")
    assert launches.kernel[generations].tolist() == names


def test_the_switches(registry):
    registry.gather_launch_stacktrace = False
    first = insert(registry)
    registry.enabled_at_runtime = False
    assert insert(registry) is None and registry.assertions_ptr() == 0
    assert registry.snapshot()[1].launch_stacktrace.isna().tolist() == [True]
    registry.enabled_at_runtime = True
    registry.clear()
    assert registry.snapshot()[1].empty and insert(registry) == first + 1


@pytest.mark.parametrize(
    "name", ["enabled_at_compile_time", "do_all_devices_support_managed_memory"]
)
def test_the_facts_are_read_only(registry, name):
    assert isinstance(getattr(registry, name), bool)
    with pytest.raises(AttributeError):
        setattr(registry, name, True)


def test_bad_input(registry):
    with pytest.raises(cudaviz.ArgumentError, match="launch_linenum"):
        registry.insert("a.cpp", "f", "12", "k", 0)
    assert gpus.why_no_gpu()
    with pytest.raises(cudaviz.CudavizError, match="needs an NVIDIA GPU"):
        registry.assertions_ptr()
