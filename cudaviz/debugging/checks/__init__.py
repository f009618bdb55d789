"""Opt-in checks for mistakes that CUDA lets pass in silence. docs/checks.md describes them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudaviz.capture.core.tracker import Tracker
    from cudaviz.debugging.checks.interception import Checks


def install(engine: "Tracker") -> "Checks":
    """Start checking CuPy's calls, without touching CUDA."""
    # Imported late, as the modules that only reason about calls must load without CuPy.
    from cudaviz.debugging.checks.interception import Checks

    return Checks(engine)
