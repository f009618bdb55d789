"""Runs pytest, or a planted mistake, on another build of the native module.

python sanitized.py MODULE_FILE (address | thread | PYTEST_ARGUMENT...)
"""

import ctypes
import importlib.util
import sys
import threading
import time

import pytest

import cudaviz.capture

NAME = "cudaviz.capture._native"
CONCURRENT_KERNEL = 10


def load(path):
    spec = importlib.util.spec_from_file_location(NAME, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[NAME] = cudaviz.capture._native = module
    return module


def read_past_a_record(native):
    allocate = ctypes.CDLL(None).malloc
    allocate.restype = ctypes.c_void_p
    record = allocate(16)
    ctypes.c_uint32.from_address(record).value = CONCURRENT_KERNEL
    native.decode_activity(record)


def share_one_threads_store(native):
    import cudaviz.capture.core.native_rows  # noqa: F401

    store = native.Store(0, 0, 10**6)

    # The GIL orders any two calls that do not overlap, and on a busy machine few do. So this goes
    # on until the sanitizer ends the process.
    deadline = time.monotonic() + 120

    def add():
        while time.monotonic() < deadline:
            store.add({"samples": [dict(start_ns=1)] * 500})

    other = threading.Thread(target=add)
    other.start()
    add()
    other.join()


MISTAKES = {"address": read_past_a_record, "thread": share_one_threads_store}

if __name__ == "__main__":
    native, arguments = load(sys.argv[1]), sys.argv[2:]
    sys.exit(MISTAKES[arguments[0]](native) if arguments[0] in MISTAKES else pytest.main(arguments))
