"""`cudaviz.Stream`, and what a recording says about any stream."""

import gc
import pickle
import threading

import cupy as cp
import numpy as np
import pytest
from cuda.bindings import driver
from gpu.cases import _kernel, _ms, _spinner

import cudaviz
from cudaviz.capture.driver.cuda import checked


def test_a_stream_works_wherever_cupys_does():
    stream = cudaviz.Stream("work")
    assert isinstance(stream, cp.cuda.Stream) and isinstance(stream, cudaviz.Stream)
    with stream as entered:
        assert entered is stream is cp.cuda.get_current_stream()
        values = cp.arange(1024, dtype=cp.float32)
        product = values @ values
        spectrum = cp.fft.fft(values)
        values.set(np.ones(1024, np.float32), stream=stream)
    assert cp.cuda.get_current_stream() == cp.cuda.Stream.null
    other = cp.cuda.Stream()
    other.wait_event(stream.record())
    stream.wait_event(other.record())
    cp.cuda.Event().record(stream)
    assert values.get(stream=stream).sum() == 1024
    assert float(product) == pytest.approx(1023 * 1024 * 2047 / 6, rel=1e-4)
    assert complex(spectrum[0]).real == pytest.approx(1023 * 512)
    assert stream.use() is cp.cuda.get_current_stream()


def test_the_c10_interface_without_a_recording():
    least, greatest = cudaviz.Stream.priority_range()
    assert least == 0 > greatest
    stream = cudaviz.Stream("urgent", priority=greatest, non_blocking=False)
    assert (stream.name, stream.priority) == ("urgent", greatest)
    assert (stream.device, stream.device_index, stream.device_type) == (
        cp.cuda.Device(0),
        0,
        "cuda",
    )
    assert checked(driver.cuStreamGetFlags(stream.ptr)) == 0
    assert checked(driver.cuStreamGetFlags(cudaviz.Stream.wrap(keep := cudaviz.Stream()).ptr)) == 1
    assert keep.id != stream.id == int(checked(driver.cuStreamGetId(stream.ptr)))
    assert stream.launch(_spinner(), (1,), (1,), _ms(300)) is None
    assert stream.query() is False
    stream.synchronize()
    assert stream.query() is True
    assert stream.pack3() == (stream.id, 0, "cuda")
    assert cudaviz.Stream.unpack3(*stream.pack3()) == stream
    assert cudaviz.Stream.unpack3(*stream.pack3()).name == "urgent"


def test_equality_and_hashing_follow_the_stream_and_not_the_wrapper():
    stream, plain = cudaviz.Stream(), cp.cuda.Stream()
    unwrapped = stream.unwrap()
    assert type(unwrapped) is cp.cuda.Stream
    assert len({stream, unwrapped, *map(cudaviz.Stream.wrap, (stream, unwrapped, stream.ptr))}) == 1
    assert unwrapped == stream == unwrapped
    assert stream != plain and stream != stream.ptr
    assert cudaviz.Stream.wrap(plain).unwrap() is plain
    assert cudaviz.Stream.unpack3(*cudaviz.Stream.wrap(plain).pack3()) == plain
    default = cudaviz.Stream.wrap(cp.cuda.Stream.null)
    assert cudaviz.Stream.unpack3(*default.pack3()) == cudaviz.Stream.wrap(0) == default


def test_a_stream_lives_as_long_as_its_owner_and_a_wrapper_destroys_nothing():
    with cudaviz.record() as recording:
        stream = cudaviz.Stream()
        stream_id, packed, unwrapped = stream.id, stream.pack3(), stream.unwrap()
        raw = checked(driver.cuStreamCreate(1))
        raw_id = cudaviz.Stream.wrap(raw).id
        raw_packed = cudaviz.Stream.wrap(int(raw), check=False).pack3()
        del stream
        gc.collect()
        unwrapped.synchronize()
        assert cudaviz.Stream.unpack3(*raw_packed).query()
        del unwrapped
    destroyed = recording.trace.streams.set_index("id").destroyed_ns.notna()
    assert destroyed[stream_id] and not destroyed[raw_id]
    with pytest.raises(cudaviz.ArgumentError, match="No live stream"):
        cudaviz.Stream.unpack3(*packed)


def test_bad_arguments_are_refused():
    device_pointer = cp.zeros(8)
    for handle in (7, 12344, -8, 2**70, device_pointer.data.ptr):
        with pytest.raises(cudaviz.ArgumentError, match="not a live CUDA stream"):
            cudaviz.Stream.wrap(handle)
    for thing in ("main", None, True, 1.5, cp.cuda.Event(), device_pointer):
        with pytest.raises(cudaviz.ArgumentError, match="not a CUDA stream"):
            cudaviz.Stream.wrap(thing)
    assert cudaviz.Stream.wrap(12344, check=False).ptr == 12344
    for priority in (1, -99, 0.5):
        with pytest.raises(cudaviz.ArgumentError, match="priority"):
            cudaviz.Stream(priority=priority)
    with pytest.raises(cudaviz.ArgumentError, match="name"):
        cudaviz.Stream(3)
    with pytest.raises(cudaviz.CudavizError, match="pack3"):
        pickle.dumps(cudaviz.Stream())


def test_a_stream_can_be_made_and_used_on_a_fresh_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(cudaviz.Stream("worker")))
    thread.start()
    thread.join()
    assert made[0].query() and made[0].priority == 0


def test_names_label_lanes_and_launch_gives_the_generation(keep):
    fill, early = _kernel("fill"), cudaviz.Stream("early", priority=-1)
    out = cp.zeros(256, dtype=cp.float32)
    arguments = (out, np.float32(2), np.int32(256))
    with cudaviz.record() as recording:
        late = cudaviz.Stream("late")
        plain, unnamed = cp.cuda.Stream(), cp.cuda.Stream(non_blocking=True)
        streams = [early, late, cudaviz.Stream.wrap(plain, "wrapped"), cudaviz.Stream.wrap(unnamed)]
        streams.append(cudaviz.Stream.wrap(0))
        generations = [stream.launch(fill, (1,), (256,), arguments) for stream in streams]
        late.name = "renamed"
        cp.cuda.Device().synchronize()
    trace = keep(recording.trace, "streams_named")
    print(trace.streams.to_string(), trace.launches.to_string(), sep="\n")
    launches = trace.launches.set_index("generation").loc[generations]
    assert launches.stream.tolist() == [stream.id for stream in streams]
    assert set(launches.file) == {__file__}
    lanes = trace.streams.set_index("id").loc[launches.stream]
    assert lanes.name.fillna("").tolist()[:4] == ["early", "renamed", "wrapped", ""]
    assert lanes.priority.tolist()[:4] == [-1, 0, 0, 0]
    assert lanes.creation_flags.tolist()[:4] == [1, 1, 0, 1]
    assert lanes.kind.tolist() == ["created"] * 4 + ["legacy"]
    assert lanes.handle.tolist()[:4] == [stream.ptr for stream in streams[:4]]
    assert set(lanes.context) == set(launches.context) == {cudaviz.Context.current().id}
    assert float(out.sum()) == 512


def test_a_reused_handle_is_a_new_stream(keep):
    spin, handles = _spinner(), []
    with cudaviz.record() as recording:
        for turn in range(20):
            stream = cudaviz.Stream("first") if turn == 0 else cp.cuda.Stream()
            with stream:
                spin((1,), (1,), _ms(0))
                cp.empty(512)
            stream.synchronize()
            handles.append(stream.ptr)
            del stream
    trace = keep(recording.trace, "streams_reused")
    print(trace.streams.to_string(), handles)
    assert len(set(handles)) < 20, "the driver reused no handle, so this shows nothing"
    assert trace.launches.stream.nunique() == 20
    lanes = trace.streams.set_index("id").loc[trace.launches.stream]
    assert lanes.handle.tolist() == handles
    assert lanes.name.notna().tolist() == [True] + [False] * 19
    assert (lanes.created_ns < lanes.destroyed_ns).all()
    allocations = trace.allocator.query("action == 'alloc' and pool == 'cupy'")
    assert allocations.stream.tolist() == trace.launches.stream.tolist()


def test_waits_name_what_they_waited_for(keep):
    from cudaviz.analysis.time.waits import host_waits

    spin, first, second = _spinner(), cudaviz.Stream(), cudaviz.Stream()
    with cudaviz.record() as recording:
        expected = [first.launch(spin, (1,), (1,), _ms(60))]
        first.synchronize()
        expected.append(first.launch(spin, (1,), (1,), _ms(60)))
        event = first.record()
        expected.append(first.launch(spin, (1,), (1,), _ms(60)))
        event.synchronize()
        second.wait_event(first.record())
        second.synchronize()
        expected.append(second.launch(spin, (1,), (1,), _ms(60)))
        cp.cuda.Device().synchronize()
    trace = keep(recording.trace, "streams_waits")
    waits = host_waits(trace._analysis.waits)
    print(trace.syncs.to_string(), waits.to_string(), sep="\n")
    assert waits.kind.tolist() == ["stream", "event", "stream", "device"]
    assert trace.launches.generation.iloc[waits.waited_row].tolist() == expected
    assert trace.syncs.query("kind == 'stream_wait_event'").stream.tolist() == [second.id]
