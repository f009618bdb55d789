"""Traces of PyTorch's profiler, from before Kineto to today, CUDA and ROCm."""
