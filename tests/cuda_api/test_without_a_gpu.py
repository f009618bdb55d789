"""`Stream` and `Context` can be named anywhere, and say what they need when used."""

import os
import subprocess
import sys

import numpy as np

from cudaviz.cuda_api.streams import points_to_host_memory

SCRIPT = """
import sys
sys.modules["cupy"] = None
import cudaviz
for use in (cudaviz.Stream, lambda: cudaviz.Stream.wrap(0), cudaviz.Stream.priority_range,
            cudaviz.Context.current, cudaviz.Context.create, cudaviz.Context):
    try:
        use()
    except cudaviz.CudavizError as error:
        print(error)
"""


def test_each_use_names_what_is_missing():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment
    )
    assert run.returncode == 0, run.stderr
    messages = run.stdout.splitlines()
    needs = ["needs CuPy"] * 2 + ["needs an NVIDIA GPU"] * 3 + ["Context.current()"]
    assert all(need in message for need, message in zip(needs, messages, strict=True)), messages


def test_a_handle_must_point_to_host_memory():
    array = np.zeros(4)
    assert points_to_host_memory(array.ctypes.data)
    for address in (8, -8, 2**62, 2**70, array.ctypes.data + 1):
        assert not points_to_host_memory(address)
