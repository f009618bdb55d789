"""CuPy on the workers of a real cluster. A test's own process never touches CUDA."""

import subprocess
import sys

import cudaviz

# Dask spawns its workers, which the forked process of a test cannot import its tasks into.
PROGRAM = '''
import sys
import cupy as cp, cudaviz
from distributed import Client, LocalCluster

SOURCE = r"""extern "C" __global__ void fill(float* x, int n) {
    assert(threadIdx.x < n);
    x[threadIdx.x] = 1;
}"""

def task(mebibytes, n):
    x = cp.empty(mebibytes << 20, cp.uint8)
    for _ in range(mebibytes):
        cp.RawKernel(SOURCE, "fill")((1,), (32,), (x, cp.int32(n)))
    return int(x[:4].get()[3])

if __name__ == "__main__":
    options = dict(host="127.0.0.1", dashboard_address=None, threads_per_worker=1)
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        first, second = client.nthreads()
        with cudaviz.dask.record(client) as recording:
            small = client.submit(task, 3, 32, key="small", workers=[first])
            large = client.submit(task, 5, 32, key="large", workers=[second])
            assert client.gather([small, large]) == [63, 63]
            error = client.submit(task, 1, 30, key="failing", workers=[second]).exception()
            assert isinstance(error, cudaviz.DeviceAssertionError), repr(error)
            assert "threadIdx.x < n" in str(error), str(error)
            assert client.submit(task, 2, 32, key="later", workers=[second]).result() == 63
        recording.trace.save(sys.argv[1])
'''


def test_workers_record_their_own_launches_memory_and_assertions(tmp_path, keep):
    (tmp_path / "job.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "job.py", tmp_path / "job.cudaviz"]
    job = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert job.returncode == 0, job.stderr[-5000:]
    trace = keep(cudaviz.load(tmp_path / "job.cudaviz"), "dask")

    assert trace.processes["complete"].tolist() == [True, True], trace.processes
    launches = trace.launches.query("kernel == 'fill'")
    tasks = trace.ranges.query("kind == 'task'")
    in_tasks = launches.merge(tasks, on=["process", "thread"], suffixes=("", "_task")).query(
        "start_ns_task <= launch_ns <= end_ns_task"
    )
    counts = in_tasks["name"].astype(str).value_counts().to_dict()
    assert counts == dict(small=3, large=5, failing=1, later=2), (launches, tasks)
    assert launches.groupby("stream")["process"].nunique().tolist() == [1, 1], launches
    assert set(launches["file"]) == {str(tmp_path / "job.py")}, launches["file"]

    arrays = trace.allocator.query("action == 'alloc' and pool == 'cupy'")
    assert sorted(arrays["bytes"]) == [size << 20 for size in (1, 2, 3, 5)], arrays
    (failure,) = trace.assertions.itertuples()
    guilty = in_tasks.query("name == 'failing'").iloc[0]
    assert (failure.caller, failure.failed_threads) == (guilty["generation"], 2), failure
