"""Where paths start: the namespaces that a user can name."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from cudaviz._util.heap_scan import HeapScan, attributes_of, is_a, loaded
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.stack_table import PACKAGE
from cudaviz.capture.sources.cupy.objects import plan_caches
from cudaviz.inspection.ipython_references import (
    Hidden,
    find_shell,
    hidden_references,
    hiding_objects,
)
from cudaviz.trace.stacks import looks_like_user_file

_PLAN_CACHE = "cupy.fft.config.get_plan_cache()"
_CLEAR_ALL_PLANS = (
    "import cupy, gc; "
    "[c.clear() for c in gc.get_objects() if type(c) is cupy.fft._cache.PlanCache];"
)
_FORGET_TRACEBACK = "import sys; sys.last_traceback = sys.last_value = sys.last_exc = None"

# The user's names for modules, by the module's id.
Aliases = dict[int, str]
# The frame's reference, ours, and that of `getrefcount`'s argument.
_UNSHARED = 3
_explained: ContextVar[BaseException] = ContextVar("explained")


@dataclass(frozen=True, eq=False)
class Scope:
    """Named objects. A path is `prefix`, a name, and the steps from there."""

    names: dict[Any, Any]
    kind: str = "variable"
    prefix: str = ""
    # The statement that lets go of the whole scope. Without one, each name has its own.
    release: str | None = None
    # Whose private state this is. A fix never reaches into that.
    library: str | None = None
    remark: str | None = None


@contextmanager
def explaining(error: BaseException) -> Iterator[None]:
    """Inside, `error` counts as being handled, so that what its frames hold has a name."""
    token = _explained.set(error)
    try:
        yield
    finally:
        _explained.reset(token)


def is_user_file(file: object) -> bool:
    # Cython's frames have relative paths, which would pass for the user's.
    if type(file) is not str or file.endswith((".pyx", ".pxi", ".pxd")):
        return False
    tracker = lifecycle.current()
    if tracker and any(file.startswith(sink.settings.user_code) for sink in tracker.sinks):
        return True
    return looks_like_user_file(file) and not file.startswith(PACKAGE)


def library_of(frame: FrameType) -> str | None:
    """The package of a frame that is not the user's."""
    if is_user_file(frame.f_code.co_filename):
        return None
    module = dict.get(frame.f_globals, "__name__")
    return module.partition(".")[0] if type(module) is str else "a library"


def is_user_module(name: object) -> bool:
    """Classes made by `exec` or in a notebook name no module that has a file."""
    if type(name) is not str or name in sys.builtin_module_names:
        return False
    file = loaded(name, "__file__")
    return name == "__main__" or file is None or is_user_file(file)


def find_scopes(scan: HeapScan) -> tuple[list[list[Scope]], list[Any]]:
    """Scopes in ranks, and the objects that they stand in for, which a search must not enter.

    What an earlier rank holds is reported as its own: dropping a later one would not free it.
    """
    shell = find_shell(scan)
    hidden = hidden_references(shell)
    frames = list(_running_frames())
    user_frames = [frame for frame in frames if is_user_file(frame[0].f_code.co_filename)]
    namespaces = [shell.user_ns, shell.user_global_ns] if shell is not None else []
    namespaces += [frame.f_globals for frame, thread in user_frames if thread is None][:1]
    namespaces.append(attributes_of(sys.modules.get("__main__")))
    namespaces = list({id(names): names for names in namespaces}.values())

    aliases = {
        id(value): name
        for name, value in list(namespaces[0].items())
        if type(name) is str and is_a(value, ModuleType)
    }
    modules = list(_module_scopes(namespaces, hidden, aliases))
    internals = [] if shell is None else [vars(shell), shell._trait_values]
    ranks = [
        [Scope(_visible(names, hidden)) for names in namespaces]
        + [_frame_scope(*frame) for frame in user_frames],
        [scope for scope in modules if scope.library is None],
        [scope for scope in modules if scope.library is not None]
        + [
            Scope(_visible(names, hidden), prefix="get_ipython().", library="IPython")
            for names in internals
        ],
        *([scope] for scope in _hidden_scopes(shell, hidden, aliases)),
        [_handled_scope(aliases)],
        list(_plan_scopes(scan, shell, aliases)),
        [_frame_scope(*frame) for frame in frames if frame not in user_frames],
    ]
    muted = [*namespaces, *internals, *(each.namespace for each in hidden)]
    # From Python 3.13 an object refers to its attributes directly, also when it has a `__dict__`.
    muted += hiding_objects(shell)
    # The snapshots of locals that an earlier search left on the frames, and this one has filled.
    muted += [f.f_locals for f, _ in frames if f.f_code.co_flags & inspect.CO_OPTIMIZED]
    return ranks, muted


def _visible(names: dict[Any, Any], hidden: list[Hidden]) -> dict[Any, Any]:
    left_out = {each.key for each in hidden if each.namespace is names}
    if not left_out:
        return dict(names)
    return {k: v for k, v in list(names.items()) if type(k) is not str or k not in left_out}


def _running_frames() -> Iterator[tuple[FrameType, str | None]]:
    """Each with its thread's name, or None for this thread. Innermost first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    here = threading.get_ident()
    threads = sys._current_frames()
    while threads:
        # Popped, since a frame of ours that stayed in its own dict would be a cycle.
        ident = here if here in threads else next(iter(threads))
        frame: FrameType | None = threads.pop(ident)
        while frame is not None:
            if not frame.f_code.co_filename.startswith(PACKAGE):
                yield frame, None if ident == here else names.get(ident, str(ident))
            frame = frame.f_back


def _frame_scope(frame: FrameType, thread: str | None) -> Scope:
    code = frame.f_code
    where = f"{code.co_name}()" + ("" if thread is None else f" on the thread {thread}")
    if package := library_of(frame):
        # No name of the user's leads here, so the path starts at the function.
        prefix, remark = f"<{code.co_name}() in {package}>.", f"Inside {package}'s {where}."
        return Scope(locals_of(frame), prefix=prefix, library=where, remark=remark)
    # A `del` typed here would take this thread's variable of the same name.
    wait = None if thread is None else f"# Let {where} finish, or drop it there."
    remark = f"A local variable of {where}."
    return Scope(locals_of(frame), release=wait, remark=remark)


def _handled_scope(aliases: Aliases) -> Scope:
    names = {_as_typed("sys.exception()", aliases): _explained.get(sys.exception())}
    return Scope(names, "traceback", release="# It goes when the error has been handled.")


def _as_typed(path: str, aliases: Aliases) -> str:
    """A path that starts at `sys` or `cupy`, which the user may have renamed or not imported."""
    module, _, rest = path.partition(".")
    if module not in ("sys", "cupy"):
        return path
    name = aliases.get(id(sys.modules.get(module)), f'__import__("{module}")')
    return f"{name}.{rest}"


def _module_scopes(
    namespaces: list[dict[Any, Any]], hidden: list[Hidden], aliases: Aliases
) -> Iterator[Scope]:
    taken = set(map(id, namespaces))
    partly_hidden = {id(each.namespace) for each in hidden}
    for name, module in list(sys.modules.items()):
        names = attributes_of(module)
        if id(names) in taken or not names:
            continue
        taken.add(id(names))
        alias = aliases.get(id(module)) or f'__import__("sys").modules["{name}"]'
        yield Scope(
            _visible(names, hidden) if id(names) in partly_hidden else names,
            prefix=f"{alias}.",
            library=None if is_user_file(names.get("__file__")) else name,
        )


def _release_command(shell: Any) -> str:
    is_loaded = "cudaviz" in shell.magics_manager.magics["line"]
    return "%cudaviz release" if is_loaded else "%load_ext cudaviz\n%cudaviz release"


def _hidden_scopes(shell: Any, hidden: list[Hidden], aliases: Aliases) -> Iterator[Scope]:
    release = _FORGET_TRACEBACK if shell is None else _release_command(shell)
    for kind in ("output_history", "traceback"):
        names = {
            _as_typed(each.path, aliases): each.namespace.get(each.key)
            for each in hidden
            if each.kind == kind
        }
        yield Scope(names, kind, release=release)


def _plan_scopes(scan: HeapScan, shell: Any, aliases: Aliases) -> Iterator[Scope]:
    for cache in plan_caches(scan):
        plans = {_as_typed(_PLAN_CACHE, aliases): tuple(node.plan for _, node in cache)}
        if cache is loaded("cupy.fft._cache", "get_plan_cache")():
            release, remark = f"import cupy; {_PLAN_CACHE}.clear()", "The work area of an FFT plan."
        else:
            release = _CLEAR_ALL_PLANS if shell is None else _release_command(shell)
            remark = "The work area of an FFT plan, in the cache of another thread or device."
        yield Scope(plans, "fft_plan", release=release, remark=remark)


def forget_locals() -> None:
    """Empty the running frames' snapshots. One that a heap scan holds passes for shared."""
    for frame, _ in _running_frames():
        locals_of(frame)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A function's local variables. Those of a module's frame are its globals, and left out."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    found = {name: snapshot[name] for name in names if name in snapshot}
    # Before Python 3.13 the frame keeps the snapshot, which would hold an array after its `del`.
    # A debugger writes the snapshot back, and `locals()` returns it: then it is not ours to empty.
    if type(snapshot) is dict and frame.f_trace is None and sys.getrefcount(snapshot) == _UNSHARED:
        for name in found:
            del snapshot[name]
    return found
