"""See where GPU memory went, why the GPU waits and which launch failed.

The names in __init__.pyi load when first used, so importing cudaviz is quick and touches no GPU.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `dask` needs an extra, which `from cudaviz import *` must do without.
__all__ = [name for name in _names if name not in ("dask", "errors", "__version__")]
