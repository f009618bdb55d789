"""The guard in support/internal_errors.py fails a test, whichever process had the error."""

import shutil
from xml.etree import ElementTree

import pytest
from support.paths import CHECKOUT
from support.processes import python

TESTS = '''
import subprocess, sys
import pytest

PLANT = """
from cudaviz._util.internal_errors import suppressed
with suppressed("trying the guard"):
    1 / 0
"""

def test_here():
    exec(PLANT)

def test_repeated():
    exec(PLANT)

@pytest.fixture
def failing_at_the_end():
    yield
    exec(PLANT)

def test_teardown(failing_at_the_end):
    pass

def test_subprocess():
    done = subprocess.run([sys.executable, "-c", PLANT], capture_output=True, text=True)
    assert "This is a bug in cudaviz" in done.stderr

def test_own_path():
    from support.processes import python
    python("-c", PLANT, env={"PYTHONPATH": "elsewhere"})

def test_kernel():
    import nbclient, nbformat
    nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PLANT)]))

def test_dask_worker():
    from distributed import Client
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        client.submit(exec, PLANT, {}).result()

def test_left(internal_errors):
    exec(PLANT)

def test_taken(internal_errors):
    exec(PLANT)
    (report,) = internal_errors()
    assert "ZeroDivisionError" in report

def test_clean():
    pass
'''
FORKED = """
from test_planted import PLANT

def test_forked():
    exec(PLANT)

def test_forked_and_taken(internal_errors):
    exec(PLANT)
    assert len(internal_errors()) == 1
"""
PASSING = {"taken", "clean", "forked_and_taken"}
FAILING = {"here", "repeated", "teardown", "subprocess", "own_path", "kernel", "dask_worker"}
FAILING |= {"left", "forked"}


@pytest.mark.slow
def test_an_internal_error_fails_the_test_during_which_it_happened(folder):
    (folder / "test_planted.py").write_text(TESTS)
    (folder / "forking").mkdir()
    (folder / "forking" / "test_forked.py").write_text(FORKED)
    shutil.copy(CHECKOUT / "tests" / "gpu" / "conftest.py", folder / "forking")
    settings = ("-c", CHECKOUT / "pyproject.toml", "--rootdir=.", "--junitxml=out.xml")
    done = python("-m", "pytest", *settings, ".")
    assert done.returncode == 1, done
    problems = {
        case.get("name").removeprefix("test_"): "".join(each.text for each in case)
        for case in ElementTree.parse("out.xml").iter("testcase")
    }
    assert {name for name, text in problems.items() if not text} == PASSING, done.stdout
    caught = {name for name, text in problems.items() if "failed while trying the guard" in text}
    assert caught == FAILING
    assert not any("AssertionError" in text for text in problems.values()), done.stdout
