"""A pytest plugin: a test fails if cudaviz suppressed an error of its own, in any process."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from support.startup import sitecustomize


def watched(env):
    """`env`, so that a Python started with it reports here."""
    ours, others = str(Path(sitecustomize.__file__).parent), env.get("PYTHONPATH", "")
    folders = dict.fromkeys(filter(None, [ours, *others.split(os.pathsep)]))
    return {**env, "PYTHONPATH": os.pathsep.join(folders)}


def take():
    """The reports since the last call."""
    log = Path(os.environ[sitecustomize.LOG_VARIABLE])
    if not log.exists():
        return []
    return [json.loads(line) for line in log.replace(f"{log}.taken").read_text().splitlines()]


@pytest.fixture
def internal_errors():
    """For a test that plants an error: `internal_errors()` takes the reports so far, as text.

    Any that it leaves still fail the test.
    """
    return take


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="cudaviz-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ[sitecustomize.LOG_VARIABLE] = os.path.join(folder.name, "errors")
    os.environ.update(watched(os.environ))


def fail_on_reports():
    try:
        return (yield)
    finally:
        if reports := take():
            advice = "If it was planted, take it with the `internal_errors` fixture."
            heading = f"cudaviz suppressed an error of its own. {advice}"
            pytest.fail("\n".join([heading, *dict.fromkeys(reports)]), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from fail_on_reports())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    return (yield from fail_on_reports())
