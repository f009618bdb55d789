"""The references that IPython and Python keep unasked: old outputs and the last traceback."""

import re
import sys
from typing import Any, NamedTuple

from cudaviz._util.heap_scan import HeapScan, attributes_of, loaded

_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_RECENT_OUTPUTS = ("_", "__", "___")
_PRINTERS = ("InteractiveTB", "SyntaxTB")
# CuPy imports this module while a traceback is being printed. Without pytest it keeps the
# ImportError, whose frames lead back to the printer and so to the user's traceback.
_CUPY_TESTING = "cupy.testing._pytest_impl"


class Hidden(NamedTuple):
    """The entry `key` of `namespace`, which the user would reach by typing `path`."""

    kind: str
    path: str
    namespace: dict[Any, Any]
    key: Any

    def drop(self) -> None:
        if self.key in _RECENT_OUTPUTS:
            # IPython's own blank. It stops updating `_` unless all its copies are one object.
            self.namespace[self.key] = ""
        elif self.namespace is attributes_of(sys.modules.get(_CUPY_TESTING)):
            error = self.namespace[self.key]
            error.__traceback__ = error.__context__ = None
        elif self.key in ("tb", "last_execution_result"):
            self.namespace[self.key] = None
        else:
            self.namespace.pop(self.key, None)


def find_shell(scan: HeapScan) -> Any:
    """The running IPython shell, or None."""
    shell_type = loaded("IPython.core.interactiveshell", "InteractiveShell")
    if shell_type is not None and shell_type.initialized():
        return shell_type.instance()
    shells = [shell for shell in scan.of_type(shell_type) if "displayhook" in attributes_of(shell)]
    return shells[-1] if shells else None


def hidden_references(shell: Any) -> list[Hidden]:
    """The best-known name of each object comes first."""
    found = [
        Hidden("traceback", f"sys.{name}", vars(sys), name)
        for name in ("last_traceback", "last_value", "last_exc", "last_type")
    ]
    if shell is not None:
        found += _of_shell(shell)
    if loaded(_CUPY_TESTING, "_error") is not None:
        namespace = attributes_of(sys.modules[_CUPY_TESTING])
        found.append(Hidden("traceback", f"{_CUPY_TESTING}._error", namespace, "_error"))
    return [hidden for hidden in found if hidden.key in hidden.namespace]


def hiding_objects(shell: Any) -> list[Any]:
    """The shell, and those of its parts whose attributes `hidden_references` names."""
    if shell is None:
        return []
    return [shell, shell.displayhook, *(getattr(shell, printer) for printer in _PRINTERS)]


def _of_shell(shell: Any) -> list[Hidden]:
    history, hook = "output_history", vars(shell.displayhook)
    outputs, pushed = shell.history_manager.output_hist, shell.user_ns_hidden
    names = [name for name in list(pushed) if _OUTPUT_NAME.fullmatch(name)]
    # `_` is the user's own variable once they have assigned to it.
    untouched = [name for name in names if shell.user_ns.get(name) is pushed[name]]
    last = shell.last_execution_result
    return [
        *(Hidden(history, f"Out[{number}]", outputs, number) for number in list(outputs)),
        *(Hidden(history, name, shell.user_ns, name) for name in sorted(untouched)),
        *(Hidden(history, f"get_ipython().user_ns_hidden[{n!r}]", pushed, n) for n in names),
        *(Hidden(history, f"get_ipython().displayhook.{n}", hook, n) for n in _RECENT_OUTPUTS),
        *(
            Hidden(history, f"get_ipython()._main_mod_cache[{file!r}]", shell._main_mod_cache, file)
            for file in list(shell._main_mod_cache)
        ),
        *(
            Hidden("traceback", f"get_ipython().{printer}.tb", vars(getattr(shell, printer)), "tb")
            for printer in _PRINTERS
        ),
        Hidden(
            history if last is None or last.success else "traceback",
            "get_ipython().last_execution_result",
            shell._trait_values,
            "last_execution_result",
        ),
    ]
