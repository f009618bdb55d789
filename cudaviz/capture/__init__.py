"""The only code that touches CuPy, CUDA or live objects."""
