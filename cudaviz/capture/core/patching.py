"""Changes to other libraries that can be taken back, and that wait for their import."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cudaviz.capture.native import Undo


def replace_attribute(owner: object, name: str, replacement: object) -> Undo:
    original = vars(owner)[name]
    setattr(owner, name, replacement)

    def undo() -> None:
        # If another tool has since wrapped ours, putting the original back would remove that tool.
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)

    return undo


def when_imported(name: str, callback: Callable[[], None]) -> Undo:
    """Call `callback` now, or as soon as the user's code has imported the module `name`.

    Importing it ourselves would fix its settings before the user has chosen them.
    """
    if sys.modules.get(name) is not None:
        callback()
        return lambda: None
    watcher = _ImportWatcher(name, callback)
    sys.meta_path.insert(0, watcher)
    return watcher.remove


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "__dict__"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path and module.__name__ == self._name:
                self.remove()
                self._callback()

        loader.exec_module = execute_then_call
