"""Starting PyTorch, JAX, Numba and RMM in a test's own process, and letting them share memory."""

import os
from importlib.util import find_spec

import cupy as cp
import numpy as np
import pytest

TORCH_SETTINGS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def start_torch(setting=""):
    if setting:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
    import torch

    return torch


def start_jax(preallocated=False):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(preallocated).lower()
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"
    import jax

    return jax


def start_numba():
    # numba-cuda 0.30 still names it, and NumPy 2.5 has dropped it.
    np.row_stack = np.vstack
    from numba import cuda

    return cuda


def start_rmm(pool_bytes=None):
    import rmm

    rmm.reinitialize(pool_allocator=bool(pool_bytes), initial_pool_size=pool_bytes)
    return rmm


def from_torch(size):
    """An allocator for CuPy."""
    import torch

    owner = torch.empty(size, dtype=torch.uint8, device="cuda")
    return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(owner.data_ptr(), size, owner, 0), 0)
