"""Holding a marked test to its budgets."""

import gc
import hashlib
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pytest

from cudaviz._recording import Recording, record
from cudaviz._trace import Trace, analysis_of
from cudaviz._util.files import reserved
from cudaviz.analysis import budgets
from cudaviz.capture.core.settings import MODES
from cudaviz.errors import ArgumentError, CudavizError
from cudaviz.inspection.holders import array_holders
from cudaviz.trace.pools import HOST
from cudaviz.views.text.summary import verdicts_text

# The marker passes these on to `cudaviz.record`. Its other keywords are budgets.
_SETTINGS = ("assertions", "host", "max_bytes", *MODES)
_LONGEST_FILE_NAME = 120
_MODULE_LOOKUP = re.compile(r'^__import__\("sys"\)\.modules\["([\w.]+)"\]')


class Enforcer:
    def __init__(self, started: float) -> None:
        self._started = started
        self._measured_on_numpy = 0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not item.get_closest_marker("cudaviz"):
            return (yield)
        limits, _ = _read_markers(item)
        with start_recording(item) as recording:
            yield
            held = _holders_of_leftovers(recording) if "no_leaks" in limits else None
        trace = recording.trace
        analysis = analysis_of(trace)
        verdicts = budgets.check_test(analysis, limits, held)
        if failed := [verdict for verdict in verdicts if verdict.status != "kept"]:
            report = _save_report(trace, item, self._started)
            pytest.fail(f"{verdicts_text(analysis, failed)}\n{report}", pytrace=False)
        if limits.keys() & {"max_memory", "no_leaks"} and budgets.array_memory(analysis) == HOST:
            self._measured_on_numpy += 1
        return item.add_report_section("call", "cudaviz", verdicts_text(analysis, verdicts))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._measured_on_numpy:
            terminalreporter.write_line(
                f"cudaviz found no GPU, so {self._measured_on_numpy} of the tests kept their "
                "memory budgets with NumPy's arrays."
            )


def start_recording(item: pytest.Item) -> Recording:
    limits, settings = _read_markers(item)
    if "max_host_memory" in limits:
        settings.setdefault("host", True)
    with _bad_marker_fails():
        # The test's own lines are the user's, also where it is installed.
        return record(user_code=[str(item.path)], **settings)


def _read_markers(item: pytest.Item) -> tuple[dict[str, int], dict[str, Any]]:
    """The closest marker sets each keyword. pytest lists a parameter's after the test's."""
    of_parameters = item.callspec.marks if hasattr(item, "callspec") else ()
    markers = [each for each in (*of_parameters, *item.iter_markers()) if each.name == "cudaviz"]
    given = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    settings = {name: given.pop(name) for name in _SETTINGS if name in given}
    with _bad_marker_fails():
        if any(marker.args for marker in markers):
            raise ArgumentError("Name each budget, as in max_memory='2 GiB'.")
        return budgets.parse_limits(given), settings


@contextmanager
def _bad_marker_fails() -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise pytest.fail.Exception(f"@pytest.mark.cudaviz: {error}", pytrace=False) from None


def _holders_of_leftovers(recording: Recording) -> pd.DataFrame | None:
    # An array that only a dead cycle holds is about to go, and is no leak.
    gc.collect()
    if budgets.leftovers(analysis_of(recording.trace)).empty:
        return None
    held = array_holders()
    # A path is made to be typed at a prompt. In a failure, the module's name says enough.
    return held.assign(path=held["path"].str.replace(_MODULE_LOOKUP, r"\1", regex=True))


def _save_report(trace: Trace, item: pytest.Item, started: float) -> str:
    folder = Path(item.config.getoption("cudaviz_reports")).expanduser()
    # Different ids may give one readable name, and the digest keeps their reports apart.
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", item.nodeid)[-_LONGEST_FILE_NAME:].strip("-.")
    digest = hashlib.sha256(item.nodeid.encode(errors="replace")).hexdigest()[:6]
    path = item.config.invocation_params.dir / folder / f"{name}-{digest}.html"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another worker or session may run the same test.
        path = reserved(path, started)
        trace.to_html(path)
    except (OSError, CudavizError) as error:
        return f"The report could not be saved: {error}"
    item.user_properties.append(("cudaviz_report", str(path)))
    return f"Report: {path}"
