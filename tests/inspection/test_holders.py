"""holders() on NumPy arrays in a real IPython shell. Each fix is applied, and must free."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from support.holder_cases import HOST_VARIABLES, PRELUDE, SIZE, VARIABLES, check_variables
from support.shells import fresh_shell, run, run_failing

import cudaviz
from cudaviz.inspection.release import release

pytestmark = pytest.mark.slow

FAILING_STEP = "def step():\n    scratch = make()\n    raise ValueError('diverged')"


@pytest.fixture
def made():
    """Weak references to what `make()` returned."""
    gc.collect()
    gc.disable()
    yield []
    gc.enable()


@pytest.fixture
def shell(made):
    def make():
        array = np.ones(SIZE // 8)
        made.append(weakref.ref(array))
        return array

    with fresh_shell() as shell:
        shell.push({"make": make})
        run(shell, PRELUDE)
        yield shell


def rows():
    frame = cudaviz.holders()
    return list(frame[frame["bytes"] == SIZE].itertuples())


def assert_fix_frees(shell, made, row):
    assert made[0]() is not None
    run(shell, row.fix)
    assert made[0]() is None, row.fix


def test_variables_are_named_by_paths_that_can_be_typed_and_their_fixes_free(shell, made):
    check_variables(
        shell, VARIABLES | HOST_VARIABLES, lambda: sum(ref() is not None for ref in made)
    )


def test_a_small_view_is_blamed_and_its_fix_keeps_the_values(shell, made):
    run(shell, "heads = [None, make()[:16]]")
    (row,) = rows()
    assert (row.kind, row.path) == ("view", "heads[1]")
    assert "128 B" in row.detail
    assert_fix_frees(shell, made, row)
    assert shell.ev("heads[1].sum()") == 16


@pytest.mark.parametrize(
    "cell",
    [
        "box = threading.local(); box.w = make()[:2]",
        "box = types.MappingProxyType({0: make()[:2]})",
    ],
)
def test_a_small_view_inside_a_closed_container_goes_with_the_container(shell, made, cell):
    run(shell, cell)
    (row,) = rows()
    assert (row.kind, row.fix) == ("view", "del box")
    assert_fix_frees(shell, made, row)


def test_output_history(shell, made):
    run(shell, "grid = make()\ngrid", "del grid")
    (row,) = rows()
    assert (row.kind, row.path, row.detail) == ("output_history", "Out[2]", "Also held by _, _2.")
    assert_fix_frees(shell, made, row)


def test_a_variable_that_was_also_shown_needs_both_fixes(shell, made):
    run(shell, "grid = make()\n{'shown': grid}")
    (row,) = rows()
    assert (row.kind, row.path) == ("variable", "grid")
    assert 'Out[2]["shown"]' in row.detail
    assert_fix_frees(shell, made, row)


def test_a_variable_that_leads_to_the_shell_is_not_blamed(shell):
    run(shell, "import sys; ip = get_ipython(); hook = ip.displayhook; out = Out", "make()")
    assert [row.kind for row in rows()] == ["output_history"]


def test_stored_traceback(shell, made):
    run(shell, FAILING_STEP)
    run_failing(shell, "step()")
    (row,) = rows()
    assert row.kind == "traceback"
    assert "step()" in row.detail
    assert row.path.endswith('.f_locals["scratch"]')
    assert "last_traceback" in row.path
    assert shell.ev(f"{row.path}.nbytes") == SIZE
    assert_fix_frees(shell, made, row)


def test_a_local_that_a_closure_shares_has_its_name(shell, made):
    run(shell, "def step():\n    parts = [make()]\n    (lambda: parts)\n    raise ValueError")
    run_failing(shell, "step()")
    (row,) = rows()
    assert row.path.endswith('.f_locals["parts"][0]')
    assert_fix_frees(shell, made, row)


def test_an_exception_that_the_user_kept(shell, made):
    run(shell, FAILING_STEP, "try: step()\nexcept ValueError as e: errors = [e]")
    (row,) = rows()
    assert row.kind == "traceback"
    assert row.path.startswith("errors[0].__traceback__")
    assert_fix_frees(shell, made, row)


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("a = Box(); a.me = a; a.parts = [make()]; del a", "<Box>.parts[0]"),
        ("a = [make()]; a.append(a); del a", "<list>[0]"),
    ],
)
def test_a_cycle(shell, made, cell, path):
    run(shell, cell)
    (row,) = rows()
    assert (row.kind, row.path) == ("cycle", path)
    assert_fix_frees(shell, made, row)


def test_what_native_code_holds_is_unknown_even_in_a_cycle(shell, made):
    run(shell, "c = [make()]; c.append(c)")
    address = id(shell.user_ns["c"])
    ctypes.pythonapi.Py_IncRef(ctypes.c_void_p(address))
    run(shell, "del c")
    assert [row.kind for row in rows()] == ["unknown"]
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    assert [row.kind for row in rows()] == ["cycle"]


def test_a_global_of_the_users_module(shell, made, tmp_path, monkeypatch):
    (tmp_path / "own_tables.py").write_text("cache = {}")
    monkeypatch.syspath_prepend(tmp_path)
    run(shell, "import own_tables as own; own.cache[3] = make()")
    (row,) = rows()
    assert row.path == "own.cache[3]"
    assert_fix_frees(shell, made, row)
    del sys.modules["own_tables"]


def test_fixes_for_one_list_can_all_be_applied(shell, made):
    run(shell, "kept = [make() for i in range(3)]")
    run(shell, *(row.fix for row in rows()))
    assert [ref() is None for ref in made] == [True] * 3


def test_a_local_is_found_and_not_kept(made):
    mine = np.ones(SIZE, dtype=np.uint8)
    ref = weakref.ref(mine)
    assert [(row.path, row.fix) for row in rows()] == [("mine", "del mine")]
    del mine
    assert ref() is None


def test_a_local_is_not_kept_by_a_second_search(made):
    array = np.ones(SIZE // 8)
    made.append(weakref.ref(array))
    assert [row.fix for row in rows() + rows() + rows()] == ["del array"] * 3
    del array
    assert made[0]() is None


def test_a_local_of_another_thread(made):
    ready, done = threading.Event(), threading.Event()

    def work():
        batch = np.ones(SIZE, dtype=np.uint8)  # noqa: F841
        ready.set()
        done.wait()

    thread = threading.Thread(target=work, name="loader")
    thread.start()
    ready.wait()
    found = rows()
    done.set()
    thread.join()
    assert [(row.path, row.detail) for row in found] == [
        ("batch", "A local variable of work() on the thread loader.")
    ]
    assert found[0].fix == "# Let work() on the thread loader finish, or drop it there."


def test_a_tuple_being_built_on_another_thread_survives(made):
    started, done, built = threading.Event(), threading.Event(), []

    def items():
        while not done.is_set():
            started.set()
            yield None

    thread = threading.Thread(target=lambda: built.append(len(tuple(items()))))
    thread.start()
    started.wait()
    cudaviz.holders()
    done.set()
    thread.join()
    assert built


def test_asyncios_free_list_is_left_alone():
    """Early releases of Python 3.12 show its dead objects to whoever walks the heap."""
    script = "import asyncio, cudaviz; asyncio.run(asyncio.sleep(0.01)); "
    script += "[cudaviz.holders() for _ in range(3)]"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_no_code_of_the_users_runs(shell):
    run(
        shell,
        """
import numpy
calls = []
def spy(name):
    def method(*args):
        calls.append(name)
        raise RuntimeError(name)
    return method
names = "__getattribute__ __getattr__ __repr__ __str__ __eq__ __len__ __iter__ __bool__".split()
spies = {name: spy(name) for name in [*names, "__getitem__", "items", "__array_function__"]}
spies |= {name: property(spy(name)) for name in ("__class__", "__dict__", "nbytes", "base")}
spies["__hash__"] = object.__hash__
Meta = type("Meta", (type,), {name: spy(name) for name in [*names[2:], "__hash__"]})
Key, Items, Seq, Array = (Meta("Spy", (b,), spies) for b in (object, dict, list, numpy.ndarray))
key = Key()
object.__setattr__(key, "w", make())
held = Items({key: Seq([make(), make().view(Array)])})
calls.clear()
""",
    )
    assert [row.kind for row in rows()] == ["variable"] * 3
    assert shell.user_ns["calls"] == []
    for name in ("held", "key", "Key", "Items", "Seq", "Array"):
        del shell.user_ns[name]


def test_the_line_comes_from_the_recording_and_older_arrays_have_none(shell):
    run(shell, "import numpy; old = make()")
    with cudaviz.record(host=True):
        run(shell, f"pass\nnew = numpy.ones({SIZE}, 'u1')")
        lines = {row.path: row.line for row in rows()}
    assert lines["new"] == 2
    assert str(lines["old"]) == "<NA>"


def test_the_magic_shows_paths_and_fixes_whole(shell):
    name = "a_name_that_is_longer_than_pandas_would_show_in_one_cell"
    run(shell, "%load_ext cudaviz", f"import numpy; {name} = [numpy.ones(2**24, 'u1')[:1]]")
    run(shell, "many = [make() for i in range(20)]")
    table = shell.run_line_magic("cudaviz", "holders")
    assert f"16 MiB  {name}[0]  (view, from In[3] line 1)" in repr(table)
    assert f"Fix: {name}[0] = {name}[0].copy()" in repr(table)
    assert repr(table).endswith("more, which cudaviz.holders() lists.")
    assert (table["bytes"] == SIZE).sum() == 20


def test_release_drops_only_hidden_references(shell, made):
    run(shell, "make()", "mine = make()\nmine", "_ = make(); _7 = make()", FAILING_STEP)
    run_failing(shell, "step()")
    report = release(shell)
    assert [ref() is not None for ref in made] == [False, True, True, True, False]
    assert "Freed 2.36 MiB of arrays" in report
    assert "1.18 MiB from old outputs" in report
    assert "1.18 MiB from the last traceback" in report


def test_outputs_are_kept_again_after_a_release(shell):
    run(shell, "make()")
    release(shell)
    run(shell, "41 + 1")
    assert shell.ev("_, _3, Out[3]") == (42, 42, 42)


LIBRARY = """
def sort(make, then):
    a = make()
    return then()
def steps(make):
    a = make()
    yield
"""


@pytest.fixture
def installed(shell):
    """The functions of a package `acme`."""
    names = {"__name__": "acme.sorting"}
    exec(compile(LIBRARY, "/env/site-packages/acme/sorting.py", "exec"), names)
    shell.push({name: names[name] for name in ("sort", "steps")})
    yield
    # atexit keeps the shell, and so its last traceback.
    release(shell)


def test_a_librarys_locals_are_not_named(shell, made, installed):
    run_failing(shell, "sort(make, lambda: 1 / 0)")
    (row,) = rows()
    assert row.kind == "traceback" and row.path.endswith(".tb_frame")
    assert "sort() in acme" in row.detail
    assert_fix_frees(shell, made, row)

    shell.push({"rows": rows})
    assert [row.path for row in shell.ev("sort(make, rows)")] == ["<sort() in acme>.a"]
    run(shell, "it = steps(make); next(it)")
    assert [(row.path, row.fix) for row in rows()] == [("it", "del it")]


def test_the_users_local_is_named_where_a_library_has_it_too(shell, installed):
    run(shell, "box = [make()]\ndef step():\n    mine = box.pop()\n    1 / 0")
    run_failing(shell, "sort(lambda: box[0], step)")
    assert [row.path.rpartition(".")[2] for row in rows()] == ['f_locals["mine"]']


def test_locals_of_installed_code_that_counts_as_the_users(shell, installed):
    with cudaviz.record(host=False, user_code="/env/site-packages/acme"):
        run_failing(shell, "sort(make, lambda: 1 / 0)")
        assert [row.path.rpartition(".")[2] for row in rows()] == ['f_locals["a"]']


def test_the_error_that_is_being_handled_holds_its_frames(shell):
    shell.push({"rows": rows})
    run(shell, FAILING_STEP, "try: step()\nexcept ValueError: found = rows()")
    (row,) = shell.user_ns["found"]
    assert row.kind == "traceback" and row.path.endswith('.f_locals["scratch"]')
