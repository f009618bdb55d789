"""Reading /proc for the threads by which the driver gives a child's context away."""

import subprocess
import sys

import pytest
from support.processes import wait_until

from cudaviz.capture import _native

CHILD = """
import sys, threading, time
def sleep_as(name):
    with open("/proc/thread-self/comm", "w") as own:
        own.write(name)
    print(flush=True)
    time.sleep(100)
for line in sys.stdin:
    threading.Thread(target=sleep_as, args=(line.strip(),), daemon=True).start()
"""


@pytest.mark.parametrize(
    ("options", "names", "is_seen"),
    [
        ([], ["cuda00001400006", "cuda-EvtHandlr"], True),
        ([], ["cuda00001400006", "worker"], False),
        ([], ["cudaviz", "cuda-EvtHandlr"], False),
        (["-Xcudaviz"], ["cuda00001400006", "cuda-EvtHandlr"], False),
    ],
)
def test_a_context_shows_by_two_threads(options, names, is_seen):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    children = _native.GpuChildren()
    with subprocess.Popen([sys.executable, *options, "-c", CHILD], **pipes) as child:
        for name in names:
            assert child.pid not in children.look(True)
            print(name, file=child.stdin, flush=True)
            child.stdout.readline()
        assert (child.pid in children.look(True)) == is_seen
    wait_until(lambda: child.pid not in children.look(True))
