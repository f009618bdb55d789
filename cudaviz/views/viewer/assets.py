"""The JavaScript that labextension/build.py makes."""

from functools import cache
from importlib.resources import files

from cudaviz.errors import CudavizError


@cache
def bundle(name: str) -> str:
    # Not relative to __file__: an editable install keeps built files elsewhere.
    path = files("cudaviz.views") / "static" / name
    if not path.is_file():
        raise CudavizError(
            f"The viewer's {name} has not been built. "
            "Run `pip install .` or `python labextension/build.py` in the checkout."
        )
    return path.read_text(encoding="utf-8")
