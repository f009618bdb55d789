"""NVTX's naming calls, which CuPy does not wrap."""

import ctypes
import importlib.util
from pathlib import Path

import pytest


def name_with_nvtx(function, handle, name):
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    paths = [
        path
        for folder in folders
        for pattern in ("*/lib/libnvtx3interop.so*", "*/lib/libnvToolsExt.so*")
        for path in Path(folder).glob(pattern)
    ]
    if not paths:
        pytest.fail("This test calls NVTX through its library: pip install nvidia-nvtx.")
    getattr(ctypes.CDLL(str(paths[0])), function)(ctypes.c_void_p(handle), name.encode())
