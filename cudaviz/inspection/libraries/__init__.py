"""A file for each library of GPU arrays, with a `LIBRARY`. It is found by being here."""

import importlib
import pkgutil

from cudaviz.inspection.library import Library

LIBRARIES: list[Library] = [
    importlib.import_module(f"{__name__}.{module.name}").LIBRARY
    for module in pkgutil.iter_modules(__path__)
]
