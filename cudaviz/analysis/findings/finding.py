"""Where the manual has a rule import `Finding` from."""

from cudaviz.analysis.finding import Finding, Severity

__all__ = ["Finding", "Severity"]
