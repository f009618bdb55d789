"""torch.profiler before, during and after a recording."""

import cupy as cp
import pytest
from gpu.cases import _ms, _spinner, _sync

import cudaviz

# Another process on the card would stretch the durations.
pytestmark = pytest.mark.exclusive


def profiled(launch):
    """The durations in µs that torch.profiler gives to the kernels of `launch`."""
    torch = pytest.importorskip("torch")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch()
        _sync()
    return [event.device_time for event in profile.events() if event.name == "spin"]


def launch(duration_ms):
    spin = _spinner()
    _sync()
    return lambda: spin((1,), (1,), _ms(duration_ms))


def durations_ms(trace):
    return ((trace.launches.end_ns - trace.launches.start_ns).dropna() / 1e6).round().tolist()


def test_after():
    pytest.importorskip("torch")
    three = launch(3)
    with cudaviz.record() as recording:
        three()
    assert profiled(three) == [pytest.approx(3000, rel=0.05)]
    assert durations_ms(recording.trace) == [3]


def test_before():
    pytest.importorskip("torch")
    three = launch(3)
    profiled(three)
    with cudaviz.record() as recording:
        three()
        data = cp.empty(512, cp.uint8)
    summary = recording.trace.summary()
    print(summary)
    assert summary["final_used_bytes"] == data.nbytes
    assert durations_ms(recording.trace) == [3] or "torch.profiler" in summary["lacks"]
    assert profiled(three) == [pytest.approx(3000, rel=0.05)]


def test_during():
    pytest.importorskip("torch")
    two, three, five = launch(2), launch(3), launch(5)
    with cudaviz.record() as recording:
        two()
        _sync()
        theirs = profiled(three)
        five()
    print(theirs, recording.trace.launches.T, recording.trace.info)
    assert theirs == [pytest.approx(3000, rel=0.05)]
    assert durations_ms(recording.trace) == [2, 5]
    assert "torch.profiler" in recording.trace.summary()["notes"]
    assert profiled(three) == [pytest.approx(3000, rel=0.05)]
