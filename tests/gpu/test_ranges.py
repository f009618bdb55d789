"""NVTX ranges and `cudaviz.range`."""

import threading

import cupy as cp
import pytest
from cupy.cuda import nvtx
from cupyx.profiler import time_range
from gpu.cases import _ms, _spinner

import cudaviz


def test_ranges_nest_around_their_launches(keep):
    def on_another_thread():
        with time_range("worker"):
            spin((1,), (1,), _ms(0))

    spin = _spinner()
    with cudaviz.record() as recording:
        with cudaviz.range("solve"):
            nvtx.RangePush("outer")
            with time_range("innér <b>", color_id=2):
                spin((1,), (1,), _ms(0))
            thread = threading.Thread(target=on_another_thread)
            thread.start()
            thread.join()
            nvtx.RangePop()
        nvtx.RangeEnd(nvtx.RangeStart("free-standing", 0))
        with pytest.raises(KeyError), cudaviz.range("failed"):
            raise KeyError
        nvtx.RangePush("left open")
    trace = keep(recording.trace, "ranges")
    print(trace.ranges.to_string())
    ranges = trace.ranges.set_index("name")
    assert dict(ranges.kind) == {
        **dict.fromkeys(["solve", "failed"], "user"),
        **dict.fromkeys(["outer", "innér <b>", "worker", "free-standing", "left open"], "nvtx"),
    }
    nested = ranges.loc[["solve", "outer", "innér <b>"]]
    first, second = trace.launches.itertuples()
    times = [*nested.start_ns, first.launch_ns, *nested.end_ns[::-1]]
    assert times == sorted(times)
    assert ranges.thread["worker"] == second.thread != first.thread == ranges.thread["outer"]
    assert ranges.index[ranges.end_ns.isna()].tolist() == ["left open"]
    assert set(ranges.file) == {__file__}


def test_nvtx_is_recorded_though_it_was_used_before_the_recording():
    cp.zeros(1)
    with time_range("before"):
        pass
    for name in ("first", "second"):
        with cudaviz.record() as recording, time_range(name):
            cp.zeros(1)
        trace = recording.trace
        print(trace.info)
        # NVTX looks for a tool once, at its first call. If that is too early, the trace says so.
        told = "NVTX" in f"{trace.info.notes} {trace.info.lacks}"
        assert trace.ranges.name.tolist() == [name] or told


def test_nvtx_is_recorded_by_each_recording_in_turn():
    for name in ("first", "second"):
        with cudaviz.record() as recording, time_range(name):
            cp.zeros(1)
        with time_range("between"):
            pass
        assert recording.trace.ranges.name.tolist() == [name]
