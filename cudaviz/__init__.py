"""See where GPU memory went, why the GPU waits and which launch failed.

The names in __init__.pyi load when first used, so importing cudaviz is quick and touches no GPU.
"""

import lazy_loader

from cudaviz._util import signals as _signals

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `dask` needs an extra, which `from cudaviz import *` must do without.
__all__ = [name for name in _names if name not in ("dask", "errors", "__version__")]


def __getattr__(name: str) -> object:
    if name in __all__ and not name.endswith(("Error", "Warning")):
        _signals.import_threaded_libraries()
    globals()[name] = loaded = _load(name)
    return loaded
