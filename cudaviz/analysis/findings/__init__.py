"""What is wrong in a trace, and what to do about it.

A rule is a module of this package with a function `find(tables) -> Iterable[Finding]`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from typing import get_args

import pandas as pd

from cudaviz.analysis.finding import Finding, Severity
from cudaviz.trace.tables import Tables

_SEVERITIES = list(get_args(Severity))
_DTYPES = {
    "kind": "category",
    "severity": pd.CategoricalDtype(_SEVERITIES),
    "file": "category",
    "message": "string",
    "fix": "string",
}


@cache
def _rules() -> list[Callable[[Tables], Iterable[Finding]]]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [module.find for module in modules if hasattr(module, "find")]


def findings(tables: Tables) -> pd.DataFrame:
    """Every rule's findings, worst first."""
    return as_frame(finding for rule in _rules() for finding in rule(tables))


def as_frame(found: Iterable[Finding]) -> pd.DataFrame:
    rows = list(found)
    frame = pd.DataFrame(
        {
            field.name: pd.Series([getattr(row, field.name) for row in rows], dtype=object).astype(
                _DTYPES.get(field.name, "Int64")  # type: ignore[call-overload]
            )
            for field in fields(Finding)
        }
    )
    return frame.sort_values(
        ["severity", "duration_ns", "bytes"], ascending=[True, False, False], ignore_index=True
    )
