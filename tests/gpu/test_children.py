"""Child processes that use the GPU, and forks that cannot."""

import textwrap
from importlib.util import find_spec

import pytest
from support.processes import command, run_program

import cudaviz

MiB = 2**20
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
CUPY = """
import multiprocessing, subprocess, sys, time
import cupy as cp

def work(mib):
    return int(cp.ones(mib << 20, cp.uint8)[-1])  # work

def careful(mib):
    try:
        return work(mib)
    except RuntimeError:
        return 0
"""
TORCH = """
import multiprocessing, time
import torch

class Data(torch.utils.data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.02)  # loading
        return self.load(index)
"""


def program(prelude, body):
    return (
        f"{prelude}\nif __name__ == '__main__':\n{textwrap.indent(textwrap.dedent(body), ' ' * 4)}"
    )


def run(source, folder, *arguments, status=0):
    (folder / "job.py").write_text(source)
    done = command("run", "-o", "run.cudaviz", *arguments, "job.py", cwd=folder, gpu=True)
    assert done.returncode == status, done.stderr
    return cudaviz.load(folder / "run.cudaviz"), done.stderr


def line_of(source, tag):
    return next(n for n, text in enumerate(source.splitlines(), 1) if text.endswith(f"# {tag}"))


def makers(trace):
    made = trace.allocator.query("action == 'alloc' and bytes >= @MiB")
    return dict(zip(made["bytes"] // MiB, made["process"], strict=True))


def forks(trace):
    return trace.findings().query("kind == 'forked_cuda'")


def test_children_of_every_kind_have_their_launches_and_their_memory(tmp_path, keep):
    source = program(
        CUPY,
        """
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, [10])
        process = multiprocessing.get_context("fork").Process(target=work, args=[20])
        process.start()
        process.join()
        work(2)
        for method, mib in (("spawn", 30), ("forkserver", 40)):
            with multiprocessing.get_context(method).Pool(1) as pool:
                pool.map(work, [mib])
        work(2)
        """,
    )
    trace = keep(run(source, tmp_path, "--children")[0], "children_cupy")
    assert sorted(makers(trace)) == [2, 10, 20, 30, 40]
    launches = trace.launches
    assert set(launches["process"]) == set(makers(trace).values()) == set(trace.processes["id"])
    assert launches["end_ns"].notna().all() and set(launches["line"]) == {line_of(source, "work")}
    summary = trace.summary()
    assert summary["complete"] and summary["notes"] is None and forks(trace).empty
    assert set(trace.info.lacks) == {"host_memory"}
    assert len(set(map(tuple, trace.processes["gpus"]))) == 1
    assert summary["peak_used_bytes"] == 40 * MiB and summary["peak_reserved_bytes"] == 42 * MiB


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_without_the_option_the_trace_names_it(tmp_path, method):
    body = f"""
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            pool.map(work, [10])
    """
    trace, printed = run(program(CUPY, body), tmp_path)
    assert "1 child process used the GPU" in trace.summary()["notes"] and "--children" in printed
    assert trace.launches.empty and forks(trace).empty


def test_a_child_that_only_counts_the_gpus_causes_no_note(tmp_path):
    body = """
        count = "import cupy, time; cupy.cuda.runtime.getDeviceCount(); time.sleep(1)"
        subprocess.run([sys.executable, "-c", count], check=True)
    """
    assert run(program(CUPY, body), tmp_path)[0].summary()["notes"] is None


def test_a_child_that_cannot_be_followed_is_a_lack(tmp_path):
    body = """
        subprocess.run([sys.executable, "-E", "-c", f"import sys; sys.path = {sys.path}; "
                        "import cupy; cupy.ones(4).sum().get()"], check=True)
    """
    trace, _ = run(program(CUPY, body), tmp_path, "--children")
    assert "1 child process used the GPU without joining" in trace.summary()["lacks"]
    assert command("summary", tmp_path / "run.cudaviz", "--max-launches", "5").returncode == 1


@pytest.mark.parametrize("options", [[], ["--children"]])
@pytest.mark.parametrize("task", ["work", "careful"])
def test_a_fork_after_cuda_is_explained(tmp_path, keep, task, options):
    source = program(
        CUPY,
        f"""
        cp.zeros(4)  # first
        cp.ones(4)
        with multiprocessing.get_context("fork").Pool(1) as pool:  # cause
            pool.map_async({task}, [2, 3]).get(30)
        """,
    )
    trace, printed = run(source, tmp_path, "-q", *options, status=int(task == "work"))
    if (task, options) == ("work", []):
        keep(trace, "children_fork_after_cuda")
    (found,) = forks(trace).itertuples()
    assert (found.line, found.severity) == (line_of(source, "cause"), "error")
    assert f"first used at job.py line {line_of(source, 'first')}" in found.message
    assert f'InitializationError" at job.py line {line_of(source, "work")}' in found.message
    assert (f"cudaviz: {found.message}" in printed) == (task == "work") and "spawn" in found.fix
    assert trace.summary()["notes"] is None


def test_a_failed_assertion_in_a_child_is_in_the_trace(tmp_path):
    body = """
        def fail():
            kernel = cp.RawKernel('extern "C" __global__ void no() { assert(threadIdx.x); }', "no")
            kernel((1,), (2,), ())  # launch
            cp.cuda.Device().synchronize()

        process = multiprocessing.get_context("fork").Process(target=fail)
        process.start()
        process.join()
    """
    source = program(CUPY, body)
    trace, printed = run(source, tmp_path, "--children")
    assert list(trace.findings().query("kind == 'assertion'")["line"]) == [
        line_of(source, "launch")
    ]
    assert "DeviceAssertionError" in printed


def test_the_verdict_in_a_block_and_in_a_notebook(tmp_path):
    body = """
        import cudaviz
        from IPython.core.interactiveshell import InteractiveShell

        def fail():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(work, [2])

        cp.zeros(4)
        try:
            with cudaviz.record():
                fail()
        except RuntimeError as error:
            print(*error.__notes__)
        shell = InteractiveShell.instance(user_ns=dict(globals()))
        process = "p = multiprocessing.get_context('fork').Process(target=work, args=[2])"
        for cell in ("%load_ext cudaviz", "fail()", process, "p.start(); p.join()", "1"):
            shell.run_cell(cell, store_history=True)
    """
    done = run_program(program(CUPY, body), tmp_path, gpu=True)
    assert "CUDA was first used before the recording began" in done.stdout, done.stderr
    assert done.stderr.count("forked after CUDA") == 2 and "cudaviz: In[4] line 1" in done.stderr


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(
            "import numba.cuda; use = lambda: numba.cuda.device_array(4)",
            marks=pytest.mark.skipif(not find_spec("numba"), reason="needs Numba"),
        ),
        "use = lambda: cp.cuda.driver.ctxGetDevice()",
    ],
)
def test_the_errors_of_numba_and_the_driver(tmp_path, use):
    body = f"""
        import contextlib, os
        {use}
        cp.zeros(4)
        use()
        if not os.fork():
            with contextlib.suppress(Exception):
                use()
            os._exit(0)
        os.wait()
    """
    assert len(forks(run(program(CUPY, body), tmp_path)[0])) == 1


@pytest.mark.parametrize("options", [[], ["--children"]])
@needs_torch
def test_a_healthy_data_loader(tmp_path, keep, options):
    source = program(
        TORCH,
        """
        total = torch.zeros(4, device="cuda")
        loader = torch.utils.data.DataLoader(
            Data(lambda _: torch.ones(4)), num_workers=2, multiprocessing_context="fork"
        )
        for epoch in range(12):
            for batch in loader:
                total += batch[0].cuda()
        assert total[0].item() == 96
        """,
    )
    trace, _ = run(source, tmp_path, *options)
    summary = trace.summary()
    assert forks(trace).empty and summary["complete"] and "child" not in (summary["notes"] or "")
    assert not [what for what in trace.info.lacks if what.endswith("_in_part")]
    assert len(trace.processes) == (18 if options else 1)
    if options:
        keep(trace, "children_data_loader")
        assert trace.processes["name"][1].startswith("DataLoader worker")
        assert line_of(source, "loading") in set(trace.samples["line"])


@pytest.mark.parametrize("load", ["torch.ones(4).cuda()", "table[0] + 1"])
@needs_torch
def test_a_data_loader_that_uses_the_gpu(tmp_path, load):
    source = program(
        TORCH,
        f"""
        table = torch.zeros(8, 4, device="cuda")  # first
        data = Data(lambda _: {load})
        loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context="fork")
        list(loader)  # cause
        """,
    )
    trace, printed = run(source, tmp_path, "-q", status=1)
    (found,) = forks(trace).itertuples()
    assert found.line == line_of(source, "cause") and "multiprocessing_context" in found.fix
    assert f"line {line_of(source, 'first')}" in found.message and found.message in printed


@needs_torch
def test_forked_torch_children_have_their_tensors(tmp_path):
    body = """
        def train(mib):
            kept = torch.ones(mib << 20, dtype=torch.uint8, device="cuda")  # train
            assert kept[-1].item() == 1

        for mib in (30, 40):
            process = multiprocessing.get_context("fork").Process(target=train, args=[mib])
            process.start()
            process.join()
    """
    source = program(TORCH, body)
    trace, _ = run(source, tmp_path, "--children")
    summary = trace.summary()
    assert sorted(makers(trace)) == [30, 40] and summary["complete"]
    assert (summary["peak_used_bytes"], summary["final_reserved_bytes"]) == (40 * MiB, 0)
    assert set(trace.launches["line"]) == {line_of(source, "train")}


@needs_torch
def test_torchrun(tmp_path):
    body = """
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        total = torch.ones(4, device="cuda").sum().cpu()
        torch.distributed.all_reduce(total)
        torch.distributed.destroy_process_group()
        assert total.item() == 8
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--rdzv-conf",
        "is_host=1",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        trace, _ = run(program(TORCH, body), tmp_path, "--children", *launcher, *meeting)
    names = trace.processes.set_index("id")["name"]
    assert sorted(name[:6] for name in names[trace.launches["process"].unique()]) == [
        "rank 0",
        "rank 1",
    ]
    assert trace.summary()["complete"] and set(trace.launches["file"]) == {str(tmp_path / "job.py")}
