"""Tests that need a real GPU. Each runs in a process of its own, with a fresh CUDA context."""

import faulthandler
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import pytest

CASE_TIMEOUT_S = int(os.environ.get("CASE_TIMEOUT_S", 90))


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: measures the whole card, so must run alone")
    config.addinivalue_line("filterwarnings", "error::cudaviz.CudavizWarning")
    config.addinivalue_line("filterwarnings", "ignore:.*fork.*:DeprecationWarning")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Fork for each test. The parent never initialises CUDA, so test modules must not either."""
    if Path(__file__).parent not in pyfuncitem.path.parents:
        return None
    import cudaviz._recording  # noqa: F401  (once here, not again in every child)

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    timeout_s = getattr(pyfuncitem.obj, "timeout_s", CASE_TIMEOUT_S)
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=_run_case, args=(pyfuncitem.obj, arguments, sender, timeout_s))
    child.start()
    sender.close()
    try:
        failure = receiver.recv() if receiver.poll(timeout_s) else "timed out"
    except EOFError:
        child.join()
        failure = f"the process died with status {child.exitcode}"
    child.kill()
    child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def _run_case(test, arguments, sender, timeout_s):
    faulthandler.dump_traceback_later(timeout_s - 2, file=sys.__stderr__)
    failure = None
    try:
        test(**arguments)
    except BaseException:
        failure = traceback.format_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(failure)


@pytest.fixture
def keep():
    """`keep(trace, name)` saves a trace in the folder KEEP_TRACES, if set, to make fixtures of."""

    def save(trace, name):
        if folder := os.environ.get("KEEP_TRACES"):
            trace.save(Path(folder, f"{name}.cudaviz"))
        return trace

    return save
