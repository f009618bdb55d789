"""What the sources of other libraries are built on. tests/gpu has the libraries themselves."""

import ctypes
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from support.processes import output_of

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.compiles import Compiled, notice_builds, time_compiles
from cudaviz.capture.core.counters import Counter

SET_THREAD_NAME = 15
SIZE = 123_456


def here():
    return sys._getframe(1).f_lineno


def lines_of_arrays(recording):
    events = recording.trace.allocator.query("action == 'alloc' and bytes == @SIZE")
    return events.line.fillna(0).tolist()


def allocator_in(file, function="allocate"):
    names = {"np": np, "SIZE": SIZE}
    exec(compile(f"def {function}(): np.empty(SIZE, 'u1')", file, "exec"), names)
    return names[function]


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("<eval_with_key>.7", False),
        ("/tmp/torchinductor_me/abc.py", False),
        (f"/scratch/cache/x3/cx3{'q' * 49}.py", False),
        (f"/scratch/cache/x3/cy3{'q' * 49}.py", True),
    ],
)
def test_what_a_compiler_wrote_is_not_the_users(file, is_users):
    allocate = allocator_in(file)
    with cudaviz.record(host=True) as recording:
        _, line = allocate(), here()
    assert lines_of_arrays(recording) == [1 if is_users else line]


class OnAThread:
    """Formatting it runs a library's code on another thread, and waits for that."""

    def __init__(self, name):
        self.name, self.work = name, allocator_in("/env/site-packages/engine/nodes.py")

    def __format__(self, _):
        library = {"ctypes": ctypes, "name": self.name, "work": self.work}
        source = f"def run(): ctypes.CDLL(None).prctl({SET_THREAD_NAME}, name); work()"
        exec(compile(source, "/env/site-packages/engine/threads.py", "exec"), library)
        thread = threading.Thread(target=library["run"])
        thread.start()
        thread.join()
        return ""


def test_only_an_autograd_thread_borrows_the_stack_of_the_call_that_it_serves():
    autograd, other = OnAThread(b"pt_autograd_0"), OnAThread(b"loader")
    with cudaviz.record(host=True) as recording, ExitStack() as undo:
        # It has the calling convention of PyTorch's run_backward.
        _native.watch_torch_backward(str.format)
        undo.callback(_native.restore_torch)
        _, line = "{}{}".format(autograd, other), here()  # noqa: UP032
        format(autograd)
    assert lines_of_arrays(recording) == [line, 0, 0]


def test_counters_keep_a_peak_between_two_readings_but_not_an_older_one():
    counter = Counter(_native.pool_id("counted"), _native.Level.block)
    with cudaviz.record(host=False) as recording:
        for size, peak in ((100, 900), (200, 900), (300, 1000)):
            counter.set(0, size, peak)
    rows = recording.trace.allocator
    assert rows.bytes.where(rows.action == "alloc", -rows.bytes).cumsum().tolist() == [
        *(100, 200, 1000, 300)
    ]
    assert rows.inferred.all()


def test_a_compile_inside_another_is_part_of_it():
    library = SimpleNamespace(build=lambda: None)
    library.inner = lambda name: name == "new" and library.build()
    library.outer = lambda name: library.inner(name)
    with cudaviz.record() as recording, ExitStack() as undo:
        notice_builds(undo, library, "build")
        for function in ("outer", "inner", "of_another_release"):
            time_compiles(
                undo,
                lifecycle.current().context,
                library,
                function,
                lambda name: Compiled(name, name) if name else None,
                tells_builds=True,
            )
        _, line = [library.outer("new"), library.inner("old"), library.outer("")], here()
    compiles = recording.trace.compiles
    assert compiles[["name", "cached", "line"]].values.tolist() == [
        ["new", False, line],
        ["old", True, line],
    ]
    assert compiles.template.nunique() == 2


BUFFERS = """
#include <cstddef>
#include <new>
namespace rmm { inline namespace v1 { struct device_buffer {
  size_t data;
  void allocate_async(size_t bytes);
  void deallocate_async();
};
void device_buffer::allocate_async(size_t bytes) {
  if (bytes > 1000) throw std::bad_alloc();
  data = 4096 * bytes;
}
void device_buffer::deallocate_async() { data = 0; }
}}
extern "C" int use(size_t bytes) {
  rmm::device_buffer buffer;
  try { buffer.allocate_async(bytes); } catch (const std::bad_alloc&) { return 1; }
  buffer.deallocate_async();
  return 0;
}
"""
REDIRECTING = """
import ctypes, cudaviz
from cudaviz.capture import _native

with cudaviz.record(host=False) as recording:
    assert not _native.watch_rmm()
    use = ctypes.CDLL("./librmm.so", 1).use  # Bound lazily, unless it was linked otherwise.
    for size in (100, 300):
        assert _native.watch_rmm()
        assert (use(size), use(size), use(5000)) == (0, 0, 1)
        _native.restore_rmm()
        use(size + 1)
rows = recording.trace.allocator
print(rows.bytes.tolist(), set(rows.line.tolist()), rows.action.tolist()[:5])
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_a_librarys_imports_are_redirected_and_restored(tmp_path, binding):
    build = f"c++ -x c++ - -shared -fPIC -Wl,-z,relro,-z,{binding} -o librmm.so".split()
    subprocess.run(build, input=BUFFERS, text=True, cwd=tmp_path, check=True)
    sizes = [*[100] * 4, 5000, *[300] * 4, 5000]
    actions = [*["alloc", "free_completed"] * 2, "oom"]
    assert output_of(REDIRECTING, tmp_path) == (f"{sizes} {{10}} {actions}\n")
