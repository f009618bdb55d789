"""How a child process finds the recordings that follow it, and when it joins them.

A child may be another Python, from 3.8 on, with no cudaviz. So this imports none of it, and
nothing that is slow or that a file beside the child's script might replace.
"""

from __future__ import annotations

import _socket
import os
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

# A line for each recording: its socket's name, a space, and its settings as JSON.
VARIABLE = "CUDAVIZ_CHILDREN"
FOLDER = os.path.dirname(__file__)
# What a child can be asked: to send what it has, to stop recording, or to expect SIGTERM.
FLUSH, STOP, TERMINATE = b"f", b"s", b"t"
PATIENCE_S = 5.0
# On the command line of a process that cudaviz starts for itself.
OWN_PROCESS = "-Xcudaviz"

_SIGTERM = 15
# A pool ends its workers in turn, and one that keeps the GIL never answers.
_PATIENCE_TO_TERMINATE_S = 1.0
# A child that imports none of these has nothing to record, and is spared loading the recorder.
_LIBRARIES = ("numpy", "cupy", "torch", "jax", "numba", "rmm", "pycuda")
# The recorder imports these, so it cannot load while one of them is half imported.
_AWAITED = (*_LIBRARIES, "pandas", "pyarrow", "numexpr", "bottleneck")


def recordings() -> dict[str, str]:
    """The settings of each recording that follows this process's children, by its address."""
    lines = os.environ.get(VARIABLE, "").splitlines()
    return dict(line.partition(" ")[::2] for line in lines)


def other_folders(path: str) -> list[str]:
    return [folder for folder in path.split(os.pathsep) if path and folder != FOLDER]


def announce(settings: dict[str, str]) -> None:
    """Set the environment for these recordings. With none, take out what was put there."""
    others = other_folders(os.environ.get("PYTHONPATH", ""))
    for name, value in (
        (VARIABLE, "\n".join(map(" ".join, settings.items()))),
        ("PYTHONPATH", os.pathsep.join([FOLDER] * bool(settings) + others)),
    ):
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def is_own_user(connection: _socket.socket) -> bool:
    """These sockets have no file, and so no permissions."""
    peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return memoryview(peer).cast("I")[1] == os.geteuid()


def connect(address: str) -> _socket.socket | None:
    """None if nobody listens there."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(PATIENCE_S)
        connection.connect("\0" + address)
        if is_own_user(connection):
            return connection
    except OSError:
        pass
    connection.close()
    return None


def message(header: bytes, body: bytes = b"") -> bytes:
    return b"".join((len(header).to_bytes(8, "big"), len(body).to_bytes(8, "big"), header, body))


def ask(request: bytes, children: Iterable[tuple[str, int]]) -> None:
    """Ask each process, by its recording's address and its pid, and wait until they have done."""
    waiting = []
    for address, pid in children:
        if connection := connect(f"{address}-{pid}"):
            waiting.append(connection)
            try:  # noqa: SIM105
                connection.send(request, _socket.MSG_NOSIGNAL)
            except OSError:
                pass
    began, to_hear = (
        time.clock_gettime(time.CLOCK_MONOTONIC),
        _PATIENCE_TO_TERMINATE_S if request == TERMINATE else PATIENCE_S,
    )
    for connection in waiting:
        try:
            # It sends a byte when it has heard, and hangs up when it has done.
            for patience_s in (to_hear, PATIENCE_S):
                now = time.clock_gettime(time.CLOCK_MONOTONIC)
                connection.settimeout(max(began + patience_s - now, 0))
                connection.recv(1)
        except OSError:
            pass
        finally:
            connection.close()


def precede(name: str, first: Callable[..., None]) -> Callable[[], None]:
    """Have a function of `os` call `first` with its arguments. Returns what undoes that."""
    plain = getattr(os, name)

    def preceded(*args: Any, **kwargs: Any) -> Any:
        try:
            first(*args, **kwargs)
        finally:
            # Also after Ctrl-C, or a fork would run on in its parent's code.
            result = plain(*args, **kwargs)
        return result

    def swap(old: object, new: object) -> None:
        for module in (os, posix):
            if getattr(module, name) is old:
                setattr(module, name, new)

    # So that it is pickled as the plain one is.
    preceded.__module__, preceded.__name__, preceded.__qualname__ = "posix", name, name
    swap(plain, preceded)
    return lambda: swap(preceded, plain)


def warn_before_terminating() -> list[Callable[[], None]]:
    """A pool ends its workers with SIGTERM. A handler in them would change how they die."""

    def warn(pid: object = None, signal: object = None, *_: object, **__: object) -> None:
        if signal == _SIGTERM and isinstance(pid, int):
            try:  # noqa: SIM105
                ask(TERMINATE, [(address, abs(pid)) for address in recordings()])
            except OSError:  # No descriptor is left.
                pass

    return [precede(name, warn) for name in ("kill", "killpg")]


def on_start_up() -> None:
    command = " ".join(getattr(sys, "orig_argv", ()))
    # PyTorch's compilers fork by the dozen, and run none of the user's code.
    if not recordings() or "/torch/_inductor/compile_worker/" in command or OWN_PROCESS in command:
        return
    warn_before_terminating()
    if "from multiprocessing.forkserver import main" in command:
        # The server is there to have no threads, so only its forks record.
        server = os.getpid()
        os.register_at_fork(after_in_child=lambda: follow() if os.getppid() == server else None)
    else:
        follow()


def follow() -> None:
    """Join the recordings as soon as there is something to record."""
    if _Watcher in map(type, sys.meta_path):
        return
    if any(library in sys.modules for library in _LIBRARIES):
        _join()
    else:
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """Waits for the end of a library's import, before which the program may set its variables."""

    def __init__(self) -> None:
        self._running = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_awaited = name in _AWAITED or name.startswith("cudaviz.")
        if not is_awaited or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "__dict__") and hasattr(spec.loader, "exec_module"):
            self._await(spec, spec.loader)
        return spec

    def _await(self, spec: Any, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_join(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            self._running += 1
            try:
                execute(module)
            finally:
                self._running -= 1
            if not self._running and self in sys.meta_path and sys.modules.keys() & _LIBRARIES:
                sys.meta_path.remove(self)
                # Or the recorder's thread would wait for this import, which waits for that thread.
                spec._initializing = False
                _join()

        loader.exec_module = execute_then_join


def _join() -> None:
    connections: list[_socket.socket] = []
    try:
        connections += filter(None, map(connect, recordings()))
        if connections:
            _recorder().record_for_parents()
    except Exception as error:
        _tell_of(error, connections)
    finally:
        for connection in connections:
            connection.close()


def _recorder() -> Any:
    # A random.py beside the script must not stand in for the standard one.
    first = sys.path.pop(0)
    sys.path.append(first)
    try:
        __import__("cudaviz._util.signals", fromlist=["signals"]).import_threaded_libraries()
        return __import__("cudaviz._recording", fromlist=["record_for_parents"])
    finally:
        sys.path.reverse()
        sys.path.remove(first)
        sys.path.reverse()
        sys.path.insert(0, first)


def _tell_of(error: Exception, connections: list[_socket.socket]) -> None:
    python = "{}.{}".format(*sys.version_info)
    failure = f"Python {python} raised {type(error).__name__}: {error}"
    text = "".join(c if c.isprintable() and c not in '"\\' else " " for c in failure)
    header = f'{{"pid": {os.getpid()}, "failure": "{text}"}}'.encode()
    for connection in connections:
        try:  # noqa: SIM105
            connection.sendall(message(header), _socket.MSG_NOSIGNAL)
        except OSError:
            pass
