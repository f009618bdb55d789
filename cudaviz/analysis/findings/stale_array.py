"""An array that is live at a refused request, or else at the peak, after its last use."""

from collections.abc import Iterable

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.stale import at_peak, at_refusal


def find(analysis: Analysis) -> Iterable[Finding]:
    if not analysis.uses.are_recorded:
        return []
    found = [each for last in analysis.failed_requests[-1:] for each in at_refusal(analysis, last)]
    return found or at_peak(analysis)
