"""Access to CUDA and NVML."""
