"""`cudaviz.Context`, and what a recording says about any library's contexts."""

import cupy as cp
import numpy as np
import pytest
from cuda.bindings import driver
from gpu.cases import _ms, _spinner
from gpu.nvtx_names import name_with_nvtx

import cudaviz
from cudaviz.capture.driver.cuda import checked

Context = cudaviz.Context
IDLE = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry idle() { ret; }
"""


def launch_idle(stream):
    """A kernel in the current context, through the driver alone."""
    image = np.frombuffer(IDLE + b"\0", np.uint8)
    module = checked(driver.cuModuleLoadData(image.ctypes.data))
    function = checked(driver.cuModuleGetFunction(module, b"idle"))
    checked(driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0))


def own_events(trace):
    print(trace.contexts.to_string(), trace.context_events.to_string(), sep="\n")
    events = trace.context_events
    return list(zip(events.kind, events.context, strict=True))


def test_the_handle_without_a_recording():
    assert Context.current() is None
    values = cp.arange(4)
    primary = Context.primary(cp.cuda.Device(0))
    assert Context.current() == primary == Context.of(cp.cuda.Stream()) == Context.of(0)
    assert primary.api_version >= 3020
    second = Context.create(0)
    assert Context.current() == primary != second
    second.name = "second"
    with second:
        assert Context.current().name == "second"
        stream = checked(driver.cuStreamCreate(1))
        with primary:
            assert Context.current() == primary
    assert Context.of(stream) == second == Context.of(cudaviz.Stream.wrap(stream))
    assert len({primary, second, Context.current()}) == 2
    with pytest.raises(cudaviz.CudavizError, match="belongs to the library"):
        Context.current().destroy()
    for _ in range(2):
        second.destroy()
        primary.destroy()
    with pytest.raises(cudaviz.CudavizError, match="destroyed"), second:
        pass
    assert int(values.sum()) == 6


def test_a_context_can_be_destroyed_inside_its_own_block():
    cp.zeros(1)
    before = Context.current()
    with Context.create() as context:
        context.destroy()
    assert Context.current() == before


def test_bad_arguments_are_refused():
    for device in (99, -1, "cuda:0"):
        with pytest.raises(cudaviz.ArgumentError, match="no device"):
            Context.create(device)
    with pytest.raises(cudaviz.ArgumentError, match="not a live CUDA stream"):
        Context.of(12344)
    with pytest.raises(cudaviz.ArgumentError, match="peer"):
        Context.primary().enable_peer_access(1)


def test_what_any_library_does_with_contexts_is_recorded(keep):
    cp.zeros(1)
    primary = Context.current()
    with cudaviz.record() as recording:
        checked(driver.cuDevicePrimaryCtxRetain(0))
        second = Context.create(0)
        checked(driver.cuCtxPushCurrent(second.ptr))
        checked(driver.cuCtxPopCurrent())
        checked(driver.cuCtxSetCurrent(second.ptr))
        checked(driver.cuCtxSetCurrent(primary.ptr))
        checked(driver.cuCtxDestroy(second.ptr))
        checked(driver.cuDevicePrimaryCtxRelease(0))
    trace = keep(recording.trace, "contexts_events")
    assert own_events(trace) == [
        ("primary_retain", primary.id),
        ("create", second.id),
        ("pop", second.id),
        ("push", second.id),
        ("pop", second.id),
        ("set_current", second.id),
        ("set_current", primary.id),
        ("destroy", second.id),
        ("primary_release", primary.id),
    ]
    assert set(trace.context_events.file) == {__file__}
    contexts = trace.contexts.set_index("id").loc[[primary.id, second.id]]
    assert contexts.primary.tolist() == [True, False]
    assert contexts.handle.tolist() == [primary.ptr, second.ptr]
    assert contexts.created_ns.notna().tolist() == [False, True]
    assert contexts.destroyed_ns.notna().tolist() == [False, True]


def test_a_primary_context_made_and_reset_while_recording():
    with cudaviz.record() as recording:
        primary = Context.primary(0)
        with primary:
            launch_idle(0)
            checked(driver.cuCtxSynchronize())
        checked(driver.cuDevicePrimaryCtxReset(0))
    events = own_events(recording.trace)
    assert {("primary_retain", primary.id), ("primary_reset", primary.id)} <= set(events)
    assert recording.trace.launches.context.tolist() == [primary.id]
    assert recording.trace.launches.end_ns.notna().all()


def test_work_in_two_contexts_on_one_gpu(keep):
    spin = _spinner()
    source = cp.arange(1024, dtype=cp.uint8)
    primary, second = Context.current(), Context.create(0)
    second.name = "named before"
    with cudaviz.record() as recording:
        primary.name = "main"
        spin((1,), (1,), _ms(1))
        with second:
            stream = checked(driver.cuStreamCreate(1))
            target = checked(driver.cuMemAlloc(1024))
            launch_idle(stream)
            launch_idle(0)
            checked(driver.cuMemsetD8Async(target, 0, 1024, stream))
            checked(driver.cuCtxSynchronize())
        checked(driver.cuMemcpyPeer(target, second.ptr, source.data.ptr, primary.ptr, 1024))
        cp.cuda.Device().synchronize()
        second.destroy()
    trace = keep(recording.trace, "contexts_two")
    print(trace.streams.to_string(), trace.launches.to_string(), trace.copies.to_string(), sep="\n")
    assert trace.launches.context.tolist() == [primary.id, second.id, second.id]
    assert trace.launches.end_ns.notna().all()
    lanes = trace.streams.set_index("id").loc[trace.launches.stream]
    assert lanes.index.is_unique
    assert lanes.context.tolist() == trace.launches.context.tolist()
    names = trace.contexts.set_index("id").name
    assert (names[primary.id], names[second.id]) == ("main", "named before")
    memset, peer = trace.copies.itertuples()
    assert (memset.kind, memset.context) == ("memset", second.id)
    assert (peer.kind, peer.bytes) == ("peer", 1024)
    assert (peer.source_context, peer.target_context) == (primary.id, second.id)
    assert (peer.source_device, peer.target_device) == (0, 0)


def test_peer_access_is_recorded_if_the_driver_grants_it(keep):
    cp.zeros(1)
    primary = Context.current()
    peer = Context.create(cp.cuda.runtime.getDeviceCount() - 1)
    expected = [("peer_enable", primary.id, peer.id), ("peer_disable", primary.id, peer.id)]
    with cudaviz.record() as recording:
        try:
            primary.enable_peer_access(peer)
            primary.disable_peer_access(peer)
        except cudaviz.CudavizError as error:
            assert "two GPUs" in str(error) and not primary.can_access_peer(peer)
            expected = []
    events = keep(recording.trace, "contexts_peer").context_events
    assert list(zip(events.kind, events.context, events.peer, strict=True)) == expected


def test_nvtx_names_label_streams_and_contexts(keep):
    with cudaviz.record() as recording:
        spin = _spinner()
        by_driver, by_runtime = cp.cuda.Stream(), cp.cuda.Stream()
        name_with_nvtx("nvtxNameCuStreamA", by_driver.ptr, "loader")
        name_with_nvtx("nvtxNameCudaStreamA", by_runtime.ptr, "solver")
        name_with_nvtx("nvtxNameCuContextA", Context.current().ptr, "simulation")
        for stream in (by_driver, by_runtime):
            with stream:
                spin((1,), (1,), _ms(0))
    trace = keep(recording.trace, "contexts_nvtx")
    print(trace.streams.to_string(), trace.contexts.to_string(), sep="\n")
    names = trace.streams.set_index("id").name
    assert names[trace.launches.stream.iloc[-2:]].tolist() == ["loader", "solver"]
    assert trace.contexts.name.tolist() == ["simulation"]
