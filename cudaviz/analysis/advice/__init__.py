"""How each library's user fixes what the rules find.

A library is a module of this package with a subclass of `Advice`.
"""

import importlib
import pkgutil
from functools import cache

from cudaviz.analysis.advice.neutral import Advice


@cache
def libraries() -> dict[str | None, Advice]:
    """By the name that `pools` and `processes` give each."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = {importlib.import_module(f"{__name__}.{name}").__name__ for name in names}
    return {each.library: each() for each in Advice.__subclasses__() if each.__module__ in modules}


def advice_for(library: str | None) -> Advice:
    return libraries().get(library) or Advice()
