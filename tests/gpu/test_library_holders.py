"""holders() on PyTorch, JAX, Numba and RMM. Each fix is applied, and must free its block."""

import gc
import sys
from contextlib import contextmanager, nullcontext

import cupy as cp
import pytest
from cuda.bindings import driver
from gpu.cases import MiB
from gpu.library_cases import (
    TORCH_SETTINGS,
    from_torch,
    needs,
    start_jax,
    start_numba,
    start_rmm,
    start_torch,
)
from support.shells import fresh_shell, run

import cudaviz
from cudaviz._util.units import format_bytes
from cudaviz.frontends.ipython.holder_table import HolderTable
from cudaviz.inspection.holders import array_holders

SIZE = 4 * MiB
PRELUDE = """
import collections, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
def make(**options): return torch.ones(2**20, device="cuda", **options)
scale = torch.ones(1, device="cuda", requires_grad=True)
def loss(): return (make() * scale).sum()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1024, 1024, bias=False, device="cuda"))
class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(make())
        ctx.extra = [make()]
        return x + 1
calls = []
class Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **options):
        calls.append(arguments[0])
        return super().__torch_function__(*arguments, **options)
class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, device="cuda", dispatch_sizes_strides_policy="sizes",
            dispatch_device=True, dispatch_layout=True,
        )
    def __init__(self, inner): self.inner = inner
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options): calls.append(arguments[0])
def unpack(packed):
    calls.append("unpack")
    return packed[0]
def recomputed(x):
    calls.append("forward")
    return (x * scale).sin().sum()
"""
# A cell, and the kind and the path of each block of SIZE bytes that it leaves.
TORCH_CASES = {
    "x = make()": [("variable", "x")],
    "x = make(); flat = x.view(2, -1)": [("variable", "x")],
    "heads = [make()[:4]]": [("view", "heads[0]")],
    "head = make()[:4].detach()": [("view", "head")],
    "head = (make() + scale).exp()[:4]": [("view", "head")],
    "storage = make().untyped_storage()": [("variable", "storage")],
    "ring = [make()]; ring.append(ring); del ring": [("cycle", "<list>[0]")],
    "w = make(requires_grad=True); (w * 2).sum().backward()": [
        ("variable", "w"),
        ("variable", "w.grad"),
    ],
    "net = Net(); net.last = make(); net.register_buffer('mean', make())": [
        ("variable", "net.last"),
        ("variable", "net.layers[0].weight"),
        ("variable", "net.mean"),
    ],
    "net = Net(); adam = torch.optim.Adam(net.parameters())\n"
    "net.layers[0].weight.sum().backward(); adam.step()": [
        ("variable", 'list(adam.state.values())[0]["exp_avg"]'),
        ("variable", 'list(adam.state.values())[0]["exp_avg_sq"]'),
        ("variable", "net.layers[0].weight"),
        ("variable", "net.layers[0].weight.grad"),
    ],
    "sgd = torch.optim.SGD([make(requires_grad=True)])": [
        ("variable", 'sgd.param_groups[0]["params"][0]')
    ],
    "losses = [loss(), loss()]": [("graph", "losses[0]"), ("graph", "losses[1]")],
    "pair = (1, loss())": [("graph", "pair[1]")],
    "total = loss() + loss()": [("graph", "total")] * 2,
    "first = (make() * scale + 1)[0].clone()[None]": [("graph", "first")],
    "on_host = loss().cpu()": [("graph", "on_host")],
    "node = loss().grad_fn": [("graph", "node")],
    "done = loss(); done.backward()": [],
    "x = make(); kept = (x * scale).sum()": [("variable", "x")],
    "x = make(); stale = (x * scale).sum(); x += 1; del x": [("graph", "stale")],
    "y = (make() + scale).exp()": [("variable", "y")],
    "out = Keeps.apply(scale)": [("graph", "out")] * 2,
    "with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], unpack):\n"
    "    hooked = loss()": [("graph", "hooked")],
    "saved = checkpoint(recomputed, make(), use_reentrant=False)": [("graph", "saved")],
    "saved = checkpoint(recomputed, make() + scale, use_reentrant=True)": [("graph", "saved")],
    "def f(x): return (x * scale).sum()\n"
    "compiled = torch.compile(f, backend='aot_eager')(make())": [("graph", "compiled")],
    "ring = [loss()]; ring.append(ring); del ring": [("cycle", "<list>[0]")],
    "spy = make().as_subclass(Spy)": [("variable", "spy")],
    "wrapped = Wrapper(make())": [("variable", "wrapped.inner")],
    "index = torch.zeros(1, 2**20, dtype=torch.long, device='cuda')\n"
    "sparse = torch.sparse_coo_tensor(index, make(), check_invariants=False); del index": [
        ("variable", "sparse")
    ],
    "state, steps = scale, []\n"
    "for _ in range(20): state = (state * make()).mean(); steps.append({'loss': state})\n"
    "del state": [("graph", f'steps[{n}]["loss"]') for n in range(20)],
}


def holders():
    """Without the ledger, whose probes take a while."""
    frame = array_holders()
    print(frame.drop(columns=["file", "addr"]).head(25).to_string())
    return frame


def large():
    frame = holders()
    return frame[frame["bytes"] == SIZE]


def described(frame, *columns):
    rows = frame[list(columns)].astype(object).fillna("?")
    return sorted(rows.itertuples(index=False, name=None))


@contextmanager
def notebook(*cells, **names):
    gc.disable()
    with fresh_shell() as shell:
        shell.push(names)
        run(shell, *cells)
        yield shell


@needs("torch")
@pytest.mark.parametrize(
    ("third", "setting"), [(1, ""), (2, ""), *((0, s) for s in TORCH_SETTINGS)]
)
def test_what_holds_a_tensor(third, setting):
    torch, found, expected = start_torch(setting), {}, {}
    with notebook(PRELUDE) as shell:
        for cell in list(TORCH_CASES)[third::3]:
            names = set(shell.user_ns)
            run(shell, f"{cell}\ncalls.clear()")
            torch.cuda.synchronize()
            frame, before = holders(), torch.cuda.memory_allocated()
            rows, calls = frame[frame["bytes"] == SIZE], list(shell.ev("calls"))
            for path in rows["path"][rows["kind"] != "cycle"].dropna():
                assert shell.ev(f"({path}) is not None")
            # A model's blocks share one fix, which removes the way to the others.
            run(shell, *sorted(set(rows["fix"]), key=lambda fix: fix.count("del ")))
            torch.cuda.synchronize()
            freed = round((before - torch.cuda.memory_allocated()) / SIZE)
            listed = frame["bytes"][frame["pool"] == "torch"].sum()
            found[cell] = (described(rows, "kind", "path"), listed, calls, freed >= len(rows))
            expected[cell] = (sorted(TORCH_CASES[cell]), before, [], True)
            for name in set(shell.user_ns) - names:
                if not name.startswith("_"):
                    del shell.user_ns[name]
    assert found == expected


@needs("torch")
@pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
def test_a_validation_loop_that_keeps_its_graphs(session):
    torch = start_torch()
    cell = """
model = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).cuda()
losses = [model(torch.randn(16, 256, 256, device="cuda")).square().mean() for _ in range(13)]
"""
    with session(), notebook(cell, torch=torch) as shell:
        frame, before = holders(), torch.cuda.memory_allocated()
        assert frame["bytes"].sum() == before
        kept = frame[frame["kind"] == "graph"]
        first = kept[kept["path"] == "losses[0]"]
        assert set(kept["path"]) == {f"losses[{n}]" for n in range(13)}
        assert set(first["detail"]) == {
            f"`losses[0]` holds {format_bytes(first['bytes'].sum())} of "
            "activations through its graph; use `.item()`."
        }
        weight = frame[frame["path"] == "model.linear1.weight"]
        assert described(weight, "kind", "shape", "dtype") == [("variable", (1024, 256), "float32")]
        assert "cuBLAS" in frame["detail"][frame["kind"] == "unknown"].iloc[0]
        print(text := repr(HolderTable(frame)))
        assert text.splitlines()[1].startswith("losses: 13 items, ")
        run(shell, text.partition("Fix: ")[2].splitlines()[0])
        assert before - torch.cuda.memory_allocated() == kept["bytes"].sum()


@needs("torch")
@pytest.mark.parametrize("setting", TORCH_SETTINGS[::2])
def test_the_verdict_names_a_local_that_keeps_graphs(setting):
    torch = start_torch(setting)
    torch.ones(1, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.01)

    def validate():
        scale, losses = torch.ones(1, device="cuda", requires_grad=True), []
        for _ in range(200):
            losses.append((torch.ones(16 * MiB, device="cuda") * scale).sum())

    with pytest.raises(torch.OutOfMemoryError) as caught, cudaviz.record():
        validate()
    print(verdict := "\n".join(caught.value.__notes__))
    assert "losses" in verdict.partition("Largest holders")[2].splitlines()[1]


@needs("torch")
def test_the_graph_of_an_old_output_goes_with_release(capfd):
    torch = start_torch()
    with notebook("%load_ext cudaviz", PRELUDE, "loss()") as shell:
        assert described(large(), "kind", "path") == [("graph", "Out[3]")]
        capfd.readouterr()
        run(shell, "%cudaviz release")
        assert "4 MiB from the autograd graphs" in capfd.readouterr().out
        assert torch.cuda.memory_allocated() < SIZE


@needs("torch", "jax")
def test_nothing_is_started_or_kept():
    torch, jax = start_torch(), start_jax()
    cudaviz.holders(), cudaviz.ledger()
    assert driver.cuDeviceGetCount()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    gc.disable()
    loss = (torch.ones(MiB, device="cuda") * torch.ones(1, device="cuda").requires_grad_()).sum()
    with cudaviz.record() as recording:
        assert list(large()["path"]) == ["loss"]
        cudaviz.ledger()
    assert recording.trace.launches.empty and recording.trace.copies.empty
    del loss
    assert torch.cuda.memory_allocated() == 0
    assert not jax._src.xla_bridge.backends_are_initialized()
    assert not {"numba", "rmm"} & set(sys.modules)


@needs("jax")
@pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
def test_jax(session):
    jax = start_jax()
    cell = """
history = [(jnp.ones(2**20) * n).block_until_ready() for n in range(10)]
gone = jnp.ones(2**20).block_until_ready(); gone.delete()
on_host = jax.device_put(history[0], jax.devices("cpu")[0]).block_until_ready()
"""
    with session(), notebook(cell, jax=jax, jnp=jax.numpy) as shell:
        rows = large().dropna(subset="addr")
        assert described(rows, "path", "pool", "shape", "dtype") == [
            (f"history[{n}]", "jax", (MiB,), "float32") for n in range(10)
        ]
        assert "history: 10 items, 40 MiB" in repr(HolderTable(rows))
        run(shell, *rows["fix"])
        assert jax.devices()[0].memory_stats()["bytes_in_use"] < SIZE


@needs("jax")
def test_the_verdict_names_what_fills_jaxs_pool():
    jax = start_jax(preallocated=True)

    def simulate():
        history = []
        for step in range(200):
            history.append(jax.numpy.full(64 * MiB, step).block_until_ready())

    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as caught, cudaviz.record():
        simulate()
    print(type(caught.value), verdict := "\n".join(caught.value.__notes__))
    assert "history" in verdict.partition("Largest holders")[2].splitlines()[1]


@needs("numba_cuda")
@pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
@pytest.mark.parametrize("pool", ["numba", pytest.param("rmm", marks=needs("rmm"))])
def test_numba(pool, session):
    cuda = start_numba()
    if pool == "rmm":
        start_rmm(64 * MiB)
        from rmm.allocators.numba import RMMNumbaManager

        cuda.set_memory_manager(RMMNumbaManager)
    cell = """
grid = cuda.device_array((1024, 1024), "f4")
parts = [cuda.device_array(2**20, "f4")[:8]]
cuda.device_array(2**20, "f4");
"""
    with session(), notebook(cell, cuda=cuda) as shell:
        # The first search makes the objects' `__dict__`s, which the second then meets.
        rows = holders()
        assert rows.equals(holders())
        assert described(rows, "kind", "path", "pool", "bytes") == [
            ("variable", "grid", pool, SIZE),
            ("view", "parts[0]", pool, SIZE),
        ]
        assert described(rows[rows["path"] == "grid"], "shape", "dtype") == [
            ((1024, 1024), "float32")
        ]
        assert sorted(rows["fix"]) == ["del grid", "parts[0] = None"]
        run(shell, *rows["fix"])
        assert not cuda.current_context().memory_manager.allocations


@needs("rmm")
@pytest.mark.parametrize("pool_bytes", [None, 64 * MiB])
def test_rmm_and_cupy_through_it(pool_bytes):
    rmm = start_rmm(pool_bytes)
    from rmm.allocators.cupy import rmm_cupy_allocator

    counter = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    rmm.mr.set_current_device_resource(counter)
    cp.cuda.set_allocator(rmm_cupy_allocator)
    cell = "raw = rmm.DeviceBuffer(size=2**22); array = cp.empty(2**20, 'f4')"
    with notebook(cell, rmm=rmm, cp=cp) as shell:
        rows = holders()
        assert described(rows, "path", "pool", "device", "shape", "dtype") == [
            ("array", "rmm", 0, (MiB,), "float32"),
            ("raw", "rmm", 0, (SIZE,), "uint8"),
        ]
        run(shell, *rows["fix"])
        assert counter.allocation_counts.current_bytes == 0


@needs("torch", "jax", "numba_cuda")
@pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
def test_shared_memory_is_its_allocators_and_counts_once(session):
    torch, jax, cuda = start_torch(), start_jax(), start_numba()
    found, expected = {}, {}
    makers = dict(
        cupy="cp.empty(2**20, 'f4')",
        torch="torch.empty(2**20, device='cuda')",
        jax="jax.numpy.ones(2**20).block_until_ready()",
        numba="cuda.device_array(2**20, 'f4')",
    )
    ways = [
        ("torch", "cp.asarray"),
        ("torch", "cp.from_dlpack"),
        ("torch", "jax.dlpack.from_dlpack"),
        ("torch", "cuda.as_cuda_array"),
        ("cupy", "torch.from_dlpack"),
        ("cupy", "(lambda a: torch.as_tensor(a, device='cuda'))"),
        ("cupy", "jax.dlpack.from_dlpack"),
        ("jax", "cp.from_dlpack"),
        ("jax", "torch.from_dlpack"),
        ("numba", "cp.asarray"),
    ]
    with session(), notebook("import jax.dlpack", torch=torch, jax=jax, cuda=cuda, cp=cp) as shell:
        for pool, share in ways:
            for cell, left in (
                (f"mine = {makers[pool]}; theirs = {share}(mine)", ["mine", "theirs"]),
                ("del mine", ["theirs"]),
                # JAX lets go of other libraries' memory at a collection.
                ("del theirs; import gc; gc.collect();", []),
            ):
                run(shell, cell)
                found[pool, share, cell] = [
                    (row.pool, row.path, sorted(row.fix.splitlines()))
                    for row in large().itertuples()
                ]
                fixes = [f"del {name}" for name in left]
                expected[pool, share, cell] = [(pool, name, fixes) for name in left[:1]]
    assert found == expected


@needs("torch")
@pytest.mark.parametrize("pool", ["torch", "cupy"])
def test_cupy_drawing_on_pytorch(pool):
    torch = start_torch()
    cp.cuda.set_allocator(from_torch if pool == "torch" else cp.cuda.MemoryPool(from_torch).malloc)
    with notebook("cp.empty(2**23, 'u1');", "a = cp.empty(2**22, 'u1')", cp=cp) as shell:
        assert described(holders(), "pool", "path", "bytes", "fix") == [(pool, "a", SIZE, "del a")]
        run(shell, "del a")
        assert holders().empty
        assert torch.cuda.memory_allocated() == (2 * SIZE if pool == "cupy" else 0)
