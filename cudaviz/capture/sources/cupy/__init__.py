"""CuPy's allocators, compiles and live objects."""
