"""The recorder's locks, under threads that truly run at once, as CUDA's and CUPTI's do."""

import base64
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from capture.core.test_decoder import RECORDED

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.core.stack_table import FOLDERS

THREADS, ROUNDS = 8, 1500
DEFAULT_HANDLER_SLOT = 306
# Too large for NumPy's cache of small blocks, which needs the GIL.
BLOCK_BYTES = 12_345


class Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler. ctypes lets go of the GIL around these functions."""

    _fields_ = (
        ("name_and_version", ctypes.c_char * 128),
        ("context", ctypes.c_void_p),
        ("malloc", ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
        ("calloc", ctypes.c_void_p),
        ("realloc", ctypes.c_void_p),
        ("free", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
    )


def numpys_handler():
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = pointer_in(np._core._multiarray_umath._ARRAY_API, None)
    slots = ctypes.cast(table, ctypes.POINTER(ctypes.POINTER(ctypes.py_object)))
    return Handler.from_address(pointer_in(slots[DEFAULT_HANDLER_SLOT][0], b"mem_handler"))


def at_once(work, meanwhile):
    with ThreadPoolExecutor(THREADS) as pool:
        running = [pool.submit(work, number) for number in range(THREADS)]
        while not all(each.done() for each in running):
            meanwhile()
    return [each.result() for each in running]


def test_allocations_keep_their_stacks_while_code_objects_come_and_go():
    handler = numpys_handler()
    source = f"handler.free(None, handler.malloc(None, {BLOCK_BYTES}), {BLOCK_BYTES})"

    def churn(number):
        for turn in range(ROUNDS):
            exec(compile("\n" * turn + source, f"thread{number}.py", "exec"), {"handler": handler})

    with cudaviz.record(host=True) as recording:
        at_once(churn, lambda: cudaviz.record(host=True).stop())
    events = recording.trace.allocator
    made = events[(events.bytes == BLOCK_BYTES) & (events.action == "alloc")]
    assert {file: rows.line.tolist() for file, rows in made.groupby("file", observed=True)} == {
        f"thread{number}.py": list(range(1, ROUNDS + 1)) for number in range(THREADS)
    }
    assert recording.trace.summary()["final_host_bytes"] == 0


def test_cuptis_records_are_decoded_while_they_are_drained():
    buffer = next(each for each in RECORDED["buffers"] if each["names"])
    drained = []

    def decode(number):
        content = ctypes.create_string_buffer(base64.b64decode(buffer["content"]))
        for turn in range(ROUNDS):
            name = ctypes.create_string_buffer(f"kernel {number} {turn}".encode())
            for at, _ in buffer["names"]:
                ctypes.c_void_p.from_buffer(content, at).value = ctypes.addressof(name)
            for offset in buffer["offsets"]:
                _native.decode_activity(ctypes.addressof(content) + offset)

    _native.start(*FOLDERS)
    try:
        _native.limit_tables(2**30)
        at_once(decode, lambda: drained.append(_native.drain()))
        drained.append(_native.drain())
    finally:
        _native.stop()
    records = sum(len(each["activities"]) for each in drained)
    assert records == THREADS * ROUNDS * len(buffer["offsets"])
    assert len({name for each in drained for name in each["names"]}) == THREADS * ROUNDS
