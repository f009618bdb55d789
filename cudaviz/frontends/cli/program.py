"""Running a script or a module in this process, as `python` would."""

import atexit
import builtins
import importlib
import importlib.util
import io
import os
import pkgutil
import re
import shutil
import sys
import threading
import types
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from cudaviz._util.shadowing import forget_shadowed_modules
from cudaviz.errors import ArgumentError

_OWN_FOLDER = str(Path(__file__).parent)
# Python would take a notebook for one long dict, and a trace would be written over.
_NO_SCRIPTS = {
    ".ipynb": "it is a notebook. Put `%load_ext cudaviz` in its first cell",
    ".cudaviz": "it is a trace. Read it with `cudaviz summary` or `cudaviz report`",
}
# They start the user's programs, in which their lines must not pass for the user's.
_LAUNCHERS = ("torch", "accelerate", "deepspeed")


@dataclass(frozen=True)
class Program:
    """`spec` is None for a plain script."""

    name: str
    file: str
    argv: list[str]
    spec: ModuleSpec | None = None
    # Folders whose lines are the user's, even where they are installed.
    user_code: tuple[str, ...] = ()

    def execute(self) -> None:
        """Run the program as `__main__`, which it stays: threads and pickle may look there."""
        forget_shadowed_modules()
        main = types.ModuleType("__main__")
        vars(main).update(__file__=self.file, __cached__=None, __builtins__=builtins)
        loader: Any = SourceFileLoader("__main__", self.file)
        if self.spec is None:
            code = _compile(self.file)
        else:
            if self.spec.parent:
                importlib.import_module(self.spec.parent)
            loader = self.spec.loader
            code = loader.get_code(self.spec.name)
            vars(main).update(__spec__=self.spec, __package__=self.spec.parent)
        main.__loader__ = loader
        sys.modules["__main__"] = main
        exec(code, vars(main))


def find_script(path: str, arguments: list[str]) -> Program:
    """A file, or a folder or archive with a __main__.py. This sets sys.path as Python would."""
    path = _python_command(path) or path
    file, argv, name = os.path.abspath(path), [path, *arguments], Path(path).resolve().stem
    if (archive := pkgutil.get_importer(file)) is not None:
        spec = archive.find_spec("__main__", None)
        if spec is None or spec.origin is None:
            raise ArgumentError(f"Cannot run {path}: it has no __main__.py. Name a script in it.")
        sys.path[: 0 if sys.flags.safe_path else 1] = [file]
        return Program(name, spec.origin, argv, spec)
    if re.fullmatch(r"python[\d.]*", Path(path).name):
        raise ArgumentError(f"Leave out `{path}`: cudaviz run takes the script, as python does.")
    if cause := _NO_SCRIPTS.get(Path(path).suffix):
        raise ArgumentError(f"Cannot run {path}: {cause}.")
    if not os.access(file, os.R_OK):
        cause = "it may not be read" if os.path.exists(file) else "there is no such file"
        raise ArgumentError(f"Cannot run {path}: {cause}. Check the path, or use -m for a module.")
    _put_first_on_path(os.path.dirname(os.path.realpath(file)))
    return Program(name, file, argv)


def _python_command(name: str) -> str | None:
    """Where a command such as torchrun is, if it is a Python script and no file has its name."""
    if os.path.exists(name) or not (file := shutil.which(name)) or not os.access(file, os.R_OK):
        return None
    with open(file, "rb") as script:
        return file if re.match(rb"#!.*python", script.readline(1024)) else None


def find_module(name: str, arguments: list[str]) -> Program:
    """A module, or a package with a __main__ module. This sets sys.path as Python would."""
    _put_first_on_path(os.getcwd())
    spec = _find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = _find_spec(f"{name}.__main__")
        if spec is None:
            raise ArgumentError(f"Cannot run the package {name}: it has no __main__ module.")
    if spec is None or spec.origin is None or not hasattr(spec.loader, "get_code"):
        fix = "Leave out -m for a script" if name.endswith(".py") else "Check its name"
        raise ArgumentError(f"Cannot run the module {name}: it was not found. {fix}.")
    package = _find_spec(name.partition(".")[0])
    folders = (package and package.submodule_search_locations) or [spec.origin]
    own = () if name.partition(".")[0] in _LAUNCHERS else tuple(folders)
    return Program(name, spec.origin, [spec.origin, *arguments], spec, own)


def exit_status(error: BaseException | None) -> int:
    """The status that Python exits with, after printing what it would print."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    report = _as_the_programs(error)
    sys.last_type, sys.last_value, sys.last_traceback = report
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    try:
        sys.excepthook(*report)
    except SystemExit as ending:
        return exit_status(ending)
    except BaseException as fault:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(*_as_the_programs(fault))
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(*report)
    return 1


def _as_the_programs(
    error: BaseException,
) -> tuple[type[BaseException], BaseException, types.TracebackType | None]:
    """The arguments of an exception hook, without the frames that started the program."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
        frames = frames.tb_next
    return type(error), error.with_traceback(frames), frames


class Ending:
    """What Python does after a program's last line. Make one before the program starts."""

    def __init__(self) -> None:
        self._earlier_threads = threading.enumerate()
        self._afterwards = ExitStack()
        # Handlers run last first: this one after the program's, and before those of our imports.
        atexit.register(self._afterwards.close)

    def play(self, then: Callable[[], str | None]) -> str | None:
        """Wait for the program's threads and run its exit handlers. Returns what `then` does."""
        threads = set(threading.enumerate()).difference(self._earlier_threads)
        if not all(thread.daemon for thread in threads):
            # Joining them would hang on an idle executor, which only this tells to finish.
            threading._shutdown()  # type: ignore[attr-defined]
        results: list[str | None] = []
        self._afterwards.callback(lambda: results.append(then()))
        atexit._run_exitfuncs()
        return results[0] if results else then()


def _put_first_on_path(folder: str) -> None:
    """In place of the folder that Python put there for the cudaviz command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _compile(file: str) -> types.CodeType:
    with io.open_code(file) as opened:
        content = opened.read()
    compiled: types.CodeType | None = pkgutil.read_code(io.BytesIO(content))
    return compiled or compile(content, file, "exec", dont_inherit=True)


def _find_spec(name: str) -> ModuleSpec | None:
    """Where it can, without importing the packages above: that is the recording's to see."""
    parent = name.rpartition(".")[0]
    if not name or name.startswith("."):
        return None
    package = _find_spec(parent) if parent else None
    if parent and (package is None or package.submodule_search_locations is None):
        return None
    try:
        if package and (spec := PathFinder.find_spec(name, package.submodule_search_locations)):
            return spec
    except KeyError:
        pass  # A namespace package looks its parent up in sys.modules.
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
