"""Modules of the program's that have the names of standard ones."""

import sys
from importlib.machinery import PathFinder


def forget_shadowed_modules() -> None:
    """A secrets.py beside the program must win over the standard one, which cudaviz has loaded."""
    for name in sys.stdlib_module_names & sys.modules.keys():
        loaded = getattr(sys.modules[name], "__spec__", None)
        # Built-in and frozen modules have no location, and come before any folder.
        own = loaded and loaded.has_location and PathFinder.find_spec(name, sys.path[:1])
        if loaded and own and own.origin not in (None, loaded.origin):
            for each in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[each]
