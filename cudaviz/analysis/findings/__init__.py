"""What is wrong in a trace, and what to do about it.

A rule is a module of this package with a function `find(analysis) -> Iterable[Finding]`.
"""

import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from cudaviz._util import internal_errors
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding, Severity
from cudaviz.analysis.once import once
from cudaviz.analysis.ranking import ranked
from cudaviz.trace.gpus import Gpus, common_device
from cudaviz.trace.memory import Owner
from cudaviz.trace.pools import DEVICE

# One cost gets one finding. A rule on the left runs after those on the right, and is also given
# the `events` that their warnings and errors explain.
_GIVES_WAY_TO = {
    "waiting_for_kernel": ("hidden_sync", "pageable_copy"),
    "host_bound": ("hidden_sync", "pageable_copy", "waiting_for_kernel"),
    "split_segment": ("out_of_memory",),
}
# Each process has a peak of its own on each of its GPUs.
_OF_ONE_PEAK = ("temporaries", "stale_array", "unfused", "precision_promotion")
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
    owners: list[tuple[Owner, ...]]


def findings(analysis: Analysis) -> pd.DataFrame:
    """Every rule's findings, worst first. Never change them in place."""
    return once(analysis, _outcome).findings


def failed_rules(analysis: Analysis) -> list[str]:
    """The rules that raised, and whose findings are therefore missing."""
    return once(analysis, _outcome).failed_rules


def owners_of_findings(analysis: Analysis) -> list[tuple[Owner, ...]]:
    """For each row of `findings`, the processes and devices that it is about."""
    return once(analysis, _outcome).owners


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
    rows = ranked([row for name in names for row in found.get(name, ())], analysis)
    failed = [name for name in names if name not in found]
    return _Outcome(_as_frame(rows), failed, [row.owners for row in rows])


def _run(name: str, analysis: Analysis, earlier: dict[str, list[Finding]]) -> list[Finding]:
    rule = importlib.import_module(f"{__name__}.{name}")
    if name in _GIVES_WAY_TO:
        others = (finding for other in _GIVES_WAY_TO[name] for finding in earlier.get(other, ()))
        explained = [finding.events for finding in others if finding.severity != "info"]
        found = list(rule.find(analysis, np.concatenate([NO_EVENTS, *explained])))
    elif name in _OF_ONE_PEAK:
        found = [
            replace(row, owners=tuple(each.gpus.owners) * (each.peak.memory == DEVICE))
            for each in _with_a_peak(analysis)
            for row in rule.find(each)
        ]
    else:
        found = list(rule.find(analysis)) if hasattr(rule, "find") else []
    found = [_on_its_gpu(row, analysis.gpus) for row in found]
    if found:
        # A value that fits no column must fail here, where it costs only this rule.
        _as_frame(found)
    return found


def _with_a_peak(analysis: Analysis) -> Iterator[Analysis]:
    for process in analysis.of_each_process():
        if process.gpus.are_several and process.peak.memory == DEVICE:
            yield from (gpu for gpu in process.of_each_gpu() if gpu.peak.memory == DEVICE)
        else:
            yield process


def _on_its_gpu(finding: Finding, gpus: Gpus) -> Finding:
    if not finding.owners:
        return finding
    device, message = common_device(finding.owners), finding.message
    if device is None and not gpus.are_several:
        device = common_device(gpus.owners)
    if (name := gpus.named(finding.owners)) and f" on {name} " not in message:
        message = f"On {name}: {message}"
    return replace(finding, device=device, message=message)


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
