"""A real cluster of worker processes, recording NumPy."""

import os
import signal
import time

import cloudpickle
import numpy as np
import pytest
from distributed import Client, LocalCluster
from IPython.core.interactiveshell import InteractiveShell
from support.processes import wait_until
from support.sketch import MS, MiB

import cudaviz
from cudaviz.live import clocks
from cudaviz.trace.tables import concat

pytestmark = pytest.mark.slow


def local_cluster(workers, processes=True, **options):
    addresses = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tcp")
    hidden_gpu = dict(env={"CUDA_VISIBLE_DEVICES": ""}) if processes else {}
    return LocalCluster(n_workers=workers, processes=processes, **addresses | hidden_gpu | options)


def by_value():
    """Local functions are pickled whole, as workers cannot import this module."""

    def allocate(mebibytes):
        return np.ones(mebibytes << 20, np.uint8).size

    def is_recording():
        from cudaviz.capture.core import lifecycle

        return lifecycle.current() is not None

    return allocate, is_recording


allocate, is_recording = by_value()


@pytest.fixture(scope="module")
def client():
    with local_cluster(2, threads_per_worker=2) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def own_client():
    """One worker, on a cluster that the test may change."""
    with local_cluster(1, threads_per_worker=1) as cluster, Client(cluster) as client:
        yield client


def arrays(trace):
    return trace.allocator.query("action == 'alloc' and bytes >= @MiB")


def test_one_trace_with_a_process_for_each_worker_and_a_range_for_each_task(client):
    first, second = client.nthreads()
    with cudaviz.dask.record(client) as recording:
        client.gather(
            [
                client.submit(allocate, size, key=f"task-{size}", workers=[worker])
                for size, worker in ((2, first), (3, first), (5, second))
            ]
        )
    trace = recording.trace
    assert sorted(trace.processes["name"]) == ["worker 0", "worker 1"]
    assert trace.processes["complete"].all()
    assert sorted(trace.processes["pid"]) == sorted(client.run(os.getpid).values())
    tasks = arrays(trace).merge(trace.ranges.query("kind == 'task'"), on=["process", "thread"])
    tasks = tasks.query("start_ns <= time_ns <= end_ns").set_index("name")
    assert (tasks["bytes"] // MiB).to_dict() == {"task-2": 2, "task-3": 3, "task-5": 5}
    assert tasks.loc["task-2", "process"] != tasks.loc["task-5", "process"]
    assert set(arrays(trace)["file"]) == {__file__}
    assert not any(client.run(is_recording).values())


def test_a_live_view_gets_every_row_once_and_before_the_end(client):
    batches = []
    with cudaviz.dask.record(client) as recording:
        recording.feed.subscribe(batches.append)
        view = recording.show()
        client.submit(allocate, 7).result()
        wait_until(lambda: len(arrays(view.selected)) == 1)
    view.close()
    assert batches[-1].info.end_ns is not None
    followed = cudaviz.Trace(concat(batches, batches[-1].info))
    assert len(followed.allocator) == len(recording.trace.allocator)
    assert arrays(followed)["bytes"].tolist() == [7 * MiB]


@pytest.fixture
def define():
    """Runs a notebook cell that defines `task`, and gives that."""
    shell = InteractiveShell.instance(user_ns={})

    def define(expression):
        shell.run_cell(f"import numpy\ndef task():\n    return {expression}", store_history=True)
        return shell.user_ns["task"]

    yield define
    shell.cleanup()
    InteractiveShell.clear_instance()


def sources_of_arrays(trace):
    stacks = (trace.stack(stack) for stack in arrays(trace)["stack_id"])
    return [stack.query("function == 'task'")["source"].fillna("").item() for stack in stacks]


def test_a_task_from_a_notebook_cell_has_its_source_and_label_and_keeps_its_key(client, define):
    task = define("numpy.ones(6 << 20, 'u1').size")
    pickled = cloudpickle.dumps(task)
    with cudaviz.dask.record(client) as recording:
        assert cloudpickle.dumps(task) == pickled
        client.submit(task).result()
    trace = recording.trace
    assert sources_of_arrays(trace)[0].strip() == "return numpy.ones(6 << 20, 'u1').size"
    assert "In[1] line 3" in str(cudaviz.diff(trace.between(0, 1), trace))


def test_a_redefined_task_is_never_given_the_text_of_the_other(client, define):
    worker = list(client.nthreads())[:1]
    with cudaviz.dask.record(client) as recording:
        client.submit(define("numpy.ones(2 << 20, 'u1').size"), workers=worker).result()
        wait_until(lambda: len(arrays(recording.trace)) == 1)
        client.submit(define("numpy.ones(3 << 20, 'u1').size"), workers=worker).result()
    first, second = sources_of_arrays(recording.trace)
    assert "3 << 20" not in first
    assert "2 << 20" not in second


def test_a_late_joiner_is_recorded_and_one_that_retires_is_complete(own_client):
    (early,) = own_client.nthreads()
    with cudaviz.dask.record(own_client) as recording:
        own_client.cluster.scale(2)
        own_client.wait_for_workers(2)
        (late,) = own_client.nthreads().keys() - {early}
        own_client.submit(allocate, 2, workers=[late]).result()
        own_client.submit(allocate, 3, workers=[early]).result()
        own_client.retire_workers([early], close_workers=True)
        wait_until(lambda: recording.trace.processes["complete"].fillna(False).any())
    trace = recording.trace
    assert arrays(trace).set_index("process")["bytes"].to_dict() == {0: 3 * MiB, 1: 2 * MiB}
    assert trace.processes["complete"].tolist() == [True, True]


def test_a_worker_that_dies_keeps_what_it_sent_and_is_marked(own_client):
    ((address, pid),) = own_client.run(os.getpid).items()
    with cudaviz.dask.record(own_client) as recording:
        own_client.submit(allocate, 4).result()
        wait_until(lambda: len(arrays(recording.trace)) == 1)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: own_client.nthreads().keys() - {address})
        own_client.submit(allocate, 5).result()
    trace = recording.trace
    assert arrays(trace).set_index("process")["bytes"].to_dict() == {0: 4 * MiB, 1: 5 * MiB}
    assert trace.processes["complete"].tolist() == [False, True]
    assert "died" in trace.summary()["notes"]


def test_a_clock_that_is_ahead_is_set_back_within_the_stated_error(own_client):
    def run_ahead(by_ns):
        import cudaviz.dask  # noqa: F401  (it pickles the real function as it loads)

        real = time.time_ns
        time.time_ns = lambda: real() + by_ns

    own_client.run(run_ahead, 5000 * MS)
    with cudaviz.dask.record(own_client) as recording:
        sent_ns = time.time_ns()
        own_client.submit(allocate, 1).result()
        returned_ns = time.time_ns()
    (worker,) = recording.trace.processes.itertuples()
    (task,) = recording.trace.ranges.itertuples()
    assert sent_ns - worker.clock_error_ns <= task.start_ns <= returned_ns + worker.clock_error_ns
    assert abs(worker.clock_offset_ns + 5000 * MS) <= worker.clock_error_ns
    assert "Clocks are aligned" in recording.trace.summary()["notes"]


def test_the_quickest_round_trip_sets_the_offset_and_its_error():
    offset = clocks.estimate([clocks.RoundTrip(0, 900, 400), clocks.RoundTrip(1000, 1520, 1040)])
    assert (offset.ns, offset.error_ns) == (500, 20)
    assert clocks.widened(offset, clocks.Offset(530, 5)).error_ns == 35


def test_workers_that_are_threads_of_one_process_count_each_event_once():
    with local_cluster(2, processes=False) as cluster, Client(cluster) as client:
        with cudaviz.dask.record(client, host=True) as recording:
            client.gather(client.map(allocate, [2, 3]))
        assert sorted(arrays(recording.trace)["bytes"]) == [2 * MiB, 3 * MiB]
    assert not is_recording()


def test_bad_arguments_leave_the_workers_as_they_were(client):
    with pytest.raises(cudaviz.ArgumentError, match="not a LocalCluster"):
        cudaviz.dask.record(client.cluster)
    with pytest.raises(cudaviz.CudavizError, match="recover"):
        cudaviz.dask.record(client, assertions="maybe")
    plugins = client.run(lambda dask_worker: " ".join(dask_worker.plugins))
    assert "cudaviz" not in "".join(plugins.values())


@pytest.mark.parametrize("slip", [lambda batch: 1 / 0, lambda batch: {}[batch]], ids=["any", "key"])
def test_a_failure_to_read_is_noted_and_costs_no_event(client, monkeypatch, internal_errors, slip):
    with cudaviz.dask.record(client) as recording:
        with monkeypatch.context() as patch:
            patch.setattr(recording._queue, "get", slip)
            client.submit(allocate, 7, pure=False).result()
            wait_until(lambda: recording.trace.info.notes)
        with recording._reading:
            assert internal_errors()
    assert "cudaviz failed while reading the workers' events" in recording.trace.summary()["notes"]
    assert 7 * MiB in arrays(recording.trace)["bytes"].tolist()
