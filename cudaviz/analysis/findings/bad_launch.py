"""bad_launch: the driver refused a launch."""

from collections.abc import Iterator

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernels.refused_launches import refused_launches


def find(analysis: Analysis) -> Iterator[Finding]:
    return refused_launches(analysis)
