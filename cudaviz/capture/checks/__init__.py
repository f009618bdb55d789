"""Opt-in checks for mistakes that CUDA lets pass in silence. docs/checks.md describes them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudaviz.capture.checks.interception import Checks
    from cudaviz.capture.engine import Engine


def install(engine: "Engine") -> "Checks":
    """Start checking CuPy's calls, without touching CUDA."""
    # Imported late, as the modules that only reason about calls must load without CuPy.
    from cudaviz.capture.checks.interception import Checks

    return Checks(engine)
