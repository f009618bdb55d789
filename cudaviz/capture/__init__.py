"""The recorder: its sources, its core, its access to the driver, and its C++."""
