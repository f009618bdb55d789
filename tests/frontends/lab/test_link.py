"""The comm, as a front end sees it on a real kernel."""

import json

import pytest
from jupyter_client.manager import start_new_kernel

import cudaviz

FOLLOWERS = """
import gc
followers = (each for each in gc.get_objects() if type(each).__name__ == "Follower")
any(each._errand.wake() for each in followers)
"""


@pytest.fixture
def client():
    manager, client = start_new_kernel()
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def send(client, kind, content, **metadata):
    """Returns the contents of what the kernel published while it handled the message, by type."""
    request = client.session.msg(kind, content, metadata=metadata)
    client.shell_channel.send(request)
    published = {}
    while published.get("status") != {"execution_state": "idle"}:
        message = client.get_iopub_msg(timeout=120)
        if message["parent_header"].get("msg_id") == request["msg_id"]:
            published[message["msg_type"]] = message["content"]
    assert "error" not in published
    return published


def run(client, code, **metadata):
    return send(client, "execute_request", dict(code=code, silent=False), **metadata)


def is_following(client):
    return run(client, FOLLOWERS)["execute_result"]["data"]["text/plain"] == "True"


def test_only_an_editor_gets_the_comm_and_closing_it_ends_the_work(client):
    assert "comm_open" not in run(client, "%load_ext cudaviz")
    assert not is_following(client)

    opened = run(client, "pass", cellId="a")["comm_open"]
    assert opened["target_name"] == "cudaviz"
    assert is_following(client)

    send(client, "comm_close", dict(comm_id=opened["comm_id"], data={}))
    assert "comm_open" not in run(client, "pass", cellId="b")
    assert not is_following(client)


def test_the_start_button_says_where_the_stopped_recording_went(client, tmp_path):
    run(client, f"import numpy, tempfile; tempfile.tempdir = {str(tmp_path)!r}")
    run(client, "from cudaviz.frontends.lab.commands import start, stop; start()")
    run(client, "a = numpy.empty(200); stop()")
    told = run(client, "print(start())")["stream"]["text"]
    (saved,) = tmp_path.iterdir()
    assert told.startswith("Recording started.") and str(saved) in told
    assert 1600 in cudaviz.load(saved).allocator["bytes"].tolist()


def test_unloading_closes_the_comm(client):
    opened = run(client, "%load_ext cudaviz", cellId="a")["comm_open"]
    closed = run(client, "%unload_ext cudaviz", cellId="b")["comm_close"]
    assert closed["comm_id"] == opened["comm_id"]
    assert not is_following(client)


def test_a_busy_kernel_hears_the_extension_and_other_requests_are_answered_as_ever(client):
    assert "comm_open" not in run(client, "%load_ext cudaviz")
    client.execute("input()", allow_stdin=True)
    client.get_stdin_msg(timeout=120)

    def comms(**metadata):
        client.control_channel.send(client.session.msg("comm_info_request", {}, metadata=metadata))
        return client.control_channel.get_msg(timeout=120)["content"]["comms"]

    assert comms() == {}
    (comm_id,) = opened = comms(cudaviz={"shown": True, "resend": True})
    assert comms() == opened
    content = {}
    while content.get("data", {}).get("type") != "packet":
        content = client.get_iopub_msg(timeout=120)["content"]
    assert content["comm_id"] == comm_id and content["data"]["whole"]


@pytest.mark.parametrize("setting", ["", "%pprint"])
def test_a_command_runs_once_and_under_no_frame_that_would_count_as_the_users(client, setting):
    setup = """from cudaviz.frontends.lab.calls import Call
import traceback
stacks = []
def command(word):
    stacks.append([frame.filename for frame in traceback.extract_stack()])
    return f"{word} {len(stacks)} {'<string>' in stacks[0]}"
"""
    run(client, setup + setting)
    asked = {"answer": """Call(command, '["ran"]')"""}
    reply = client.execute("", silent=True, user_expressions=asked, reply=True, timeout=120)
    text = reply["content"]["user_expressions"]["answer"]["data"]["text/plain"]
    assert json.loads(text) == {"answer": "ran 1 False"}
