"""Where a real kernel's debugger stops, driven by the messages that JupyterLab sends."""

import itertools
import os
import socket

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow

PATIENCE_S = 120
LOAD = "%load_ext cudaviz\nimport asyncio, threading, time, numpy as np"


class Kernel:
    def __init__(self, client):
        self._client, self._numbers = client, itertools.count(1)

    def start_debugger(self):
        # ipykernel frees the port of its choice before debugpy takes it, so another process may
        # get it. One that stays bound here is given to nobody else, and debugpy can listen on it.
        with socket.socket() as held:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            port = held.getsockname()[1]
            self.stops(f"get_ipython().kernel.debugger.debugpy_client.debugpy_port = '{port}'")
            self._ask("initialize", clientID="test", adapterID="python", pathFormat="path")
        self._ask("attach")

    def stops(self, text, line=None, step="next", cell_id="a"):
        """The lines at which it stops, from a breakpoint to the end. No stop may be elsewhere."""
        path = line and self._ask("dumpCell", code=text)["sourcePath"]
        if line:
            self._ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": line}])
        content = dict(code=text, silent=False, stop_on_error=False)
        request = self._client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self._client.shell_channel.send(request)
        stops = []
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE_S)
            content = message["content"]
            assert message["msg_type"] != "error", content
            if content.get("event") == "stopped":
                thread = content["body"]["threadId"]
                frame = self._ask("stackTrace", threadId=thread)["stackFrames"][0]
                assert frame["source"]["path"] == path
                # The last step of the previous cell ends at the beginning of this one.
                stops += [frame["line"]] * bool(stops or frame["line"] == line)
                self._ask(step if stops else "continue", threadId=thread)
            is_ours = message["parent_header"].get("msg_id") == request["msg_id"]
            if is_ours and content.get("execution_state") == "idle":
                return stops

    def _ask(self, command, **arguments):
        content = dict(type="request", seq=next(self._numbers), command=command)
        request = self._client.session.msg("debug_request", content | {"arguments": arguments})
        self._client.control_channel.send(request)
        reply = self._client.get_control_msg(timeout=PATIENCE_S)["content"]
        assert reply["success"], reply
        return reply.get("body")


@pytest.fixture
def kernel(tmp_path):
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    manager, client = start_new_kernel(PATIENCE_S, cwd=tmp_path, env=environment)
    yield Kernel(client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("is_on_first", [True, False])
def test_steps_stay_in_the_cell(kernel, is_on_first):
    if is_on_first:
        kernel.start_debugger()
    kernel.stops(LOAD)
    if not is_on_first:
        kernel.start_debugger()
    # The second is a twin of the first, with another spelling of the path.
    for cell_id in "ab":
        assert kernel.stops("a = np.ones(9)\nb = 2", 2, cell_id=cell_id) == [2]
    assert kernel.stops("%%cudaviz\n\nc = np.ones(9)\nd = 4\nd", 3)[:3] == [3, 4, 5]
    assert kernel.stops("%%cudaviz\ne = 5\nawait asyncio.sleep(0)\nf = 6", 2) == [2, 3, 4]
    assert kernel.stops("%%time\ng = 7\nh = 8", 2)[:2] == [2, 3]
    wrapped = "time.perf_counter()\nthreading.Thread().start()\n%cudaviz ledger\ni = 9"
    assert kernel.stops(wrapped, 1, "stepIn") == [1, 2, 3, 4]
