"""How each library's user fixes what the rules find.

A library is a module of this package with a subclass of `Advice`.
"""

import importlib
import pkgutil
from functools import cache
from inspect import getmembers, isclass

from cudaviz.analysis.advice.neutral import Advice


@cache
def libraries() -> dict[str | None, Advice]:
    """By the name that `pools` and `processes` give each."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    classes = (each for module in modules for _, each in getmembers(module, isclass))
    return {each.library: each() for each in classes if issubclass(each, Advice) and each.library}


def advice_for(library: str | None) -> Advice:
    return libraries().get(library) or Advice()
