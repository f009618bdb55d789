"""What is wrong in a trace, and what to do about it.

A rule is a module of this package with a function `find(analysis) -> Iterable[Finding]`.
"""

import importlib
import pkgutil
from collections import Counter
from dataclasses import fields
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from cudaviz._util import internal_errors
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding, Severity
from cudaviz.analysis.once import once
from cudaviz.analysis.ranking import ranked

# One cost gets one finding. A rule on the left runs after those on the right, and is also given
# the `events` that their warnings and errors explain.
_GIVES_WAY_TO = {
    "waiting_for_kernel": ("hidden_sync", "pageable_copy"),
    "host_bound": ("hidden_sync", "pageable_copy", "waiting_for_kernel"),
    "split_segment": ("out_of_memory",),
}
# Each process has a peak of its own.
_OF_ONE_PROCESS = ("temporaries", "stale_array", "unfused", "precision_promotion")
_DTYPES = {
    "kind": "category",
    "severity": pd.CategoricalDtype(list(get_args(Severity))),
    "file": "category",
    "message": "string",
    "fix": "string",
    "actionable": "boolean",
}


class _Outcome(NamedTuple):
    findings: pd.DataFrame
    failed_rules: list[str]


def findings(analysis: Analysis) -> pd.DataFrame:
    """Every rule's findings, worst first. Never change them in place."""
    return once(analysis, _outcome).findings


def failed_rules(analysis: Analysis) -> list[str]:
    """The rules that raised, and whose findings are therefore missing."""
    return once(analysis, _outcome).failed_rules


def _outcome(analysis: Analysis) -> _Outcome:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    found: dict[str, list[Finding]] = {}
    errors = Counter[str]()
    for name in (*(name for name in names if name not in _GIVES_WAY_TO), *_GIVES_WAY_TO):
        with internal_errors.suppressed(f"running the rule {name}", errors):
            found[name] = _run(name, analysis, found)
    if errors:
        notes = (f"{note} Its findings are missing." for note in internal_errors.notes(errors))
        analysis.info = analysis.info.replace(notes=(*analysis.info.notes, *notes))
    frame = _as_frame(ranked([row for name in names for row in found.get(name, ())], analysis))
    return _Outcome(frame, [name for name in names if name not in found])


def _run(name: str, analysis: Analysis, earlier: dict[str, list[Finding]]) -> list[Finding]:
    rule = importlib.import_module(f"{__name__}.{name}")
    if name in _GIVES_WAY_TO:
        others = (finding for other in _GIVES_WAY_TO[name] for finding in earlier.get(other, ()))
        explained = [finding.events for finding in others if finding.severity != "info"]
        found = list(rule.find(analysis, np.concatenate([NO_EVENTS, *explained])))
    elif name in _OF_ONE_PROCESS:
        found = [row for each in analysis.of_each_process() for row in rule.find(each)]
    else:
        found = list(rule.find(analysis)) if hasattr(rule, "find") else []
    if found:
        # A value that fits no column must fail here, where it costs only this rule.
        _as_frame(found)
    return found


def _as_frame(found: list[Finding]) -> pd.DataFrame:
    columns = (field.name for field in fields(Finding) if field.compare)
    return pd.DataFrame(
        {
            name: pd.Series([getattr(row, name) for row in found], dtype=object).astype(
                _DTYPES.get(name, "Int64")  # type: ignore[call-overload]
            )
            for name in columns
        }
    )
