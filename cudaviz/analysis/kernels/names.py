"""Kernels' short names. They are made outside this package, as `time` needs them too."""

from cudaviz.analysis.kernel_names import kernel_names

__all__ = ["kernel_names"]
