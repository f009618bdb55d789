"""Changes to other libraries that can be taken back, and that wait for their import."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

from cudaviz.capture import _native

Undo: TypeAlias = Callable[[], None]
# handler(proceed, instance, args, kwargs), where proceed(instance, args, kwargs) is the real call.
Handler: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_handlers: dict[object, list[Callable[..., Any]]] = {}
_of_attributes: dict[object, tuple[Handler, Undo]] = {}


def wrap_function(owner: object, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Send every call of a module's or class's function to `wrapper(original, ...)`."""
    original, is_inherited = getattr(owner, name), name not in vars(owner)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        # pickle looks a function up in the module that it names, which must have this very one.
        replacement.__module__ = owner.__name__
    setattr(owner, name, replacement)

    def undo() -> None:
        # If another tool has since wrapped ours, putting the original back would remove that tool.
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if is_inherited else setattr(owner, name, original)

    return undo


def redirect_call(kind: type, handler: Handler) -> Undo:
    """Send every call of an instance of an extension type to `handler`."""
    return _add_handler(kind, handler, partial(_native.set_call_handler, kind))


def redirect_method(function: object, handler: Handler) -> Undo:
    """Send every call of a compiled function or method to `handler`, under any name it has."""
    return _add_handler(function, handler, partial(_native.set_method_handler, function))


def redirect_attribute(owner: object, name: str, handler: Handler) -> Undo:
    """The same for a function of a Python class or module. CuPy's own C code honours overrides."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, as an import may keep this wrapper beyond the recording.
        if not (args and (now := _of_attributes.get((owner, name)))):
            return original(*args, **kwargs)
        return now[0](
            lambda one, rest, named: original(one, *rest, **named), args[0], args[1:], kwargs
        )

    def install(handlers: Handler | None) -> None:
        _, undo = _of_attributes.pop((owner, name), (None, None))
        if handlers:
            _of_attributes[owner, name] = handlers, undo or wrap_function(owner, name, call)
        elif undo:
            undo()

    return _add_handler((owner, name), handler, install)


def redirect_allocations(handler: Callable[[Callable[[int], Any], int], Any]) -> Undo:
    """Send every request to CuPy's pools to `handler(allocate, size)`."""
    return _add_handler("allocations", handler, _native.set_padding_handler)


def _add_handler(
    target: object, handler: Callable[..., Any], install: Callable[[Any], None]
) -> Undo:
    """The native side has one handler for each target. Later ones lie around earlier ones."""
    handlers = _handlers.setdefault(target, [])

    def around(inner: Callable[..., Any], outer: Callable[..., Any]) -> Callable[..., Any]:
        return lambda proceed, *call: outer(partial(inner, proceed), *call)

    def undo() -> None:
        handlers.remove(handler)
        install(reduce(around, handlers) if handlers else None)

    install(reduce(around, [*handlers, handler]))
    handlers.append(handler)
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
            # Another watcher of the same module may have been here first.
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path and module.__name__ == self._name:
                self.remove()
                self._callback()

        loader.exec_module = execute_then_call
