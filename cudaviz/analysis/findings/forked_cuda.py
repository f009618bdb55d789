"""forked_cuda: a process that was forked after CUDA had started tried to use the GPU."""

from collections.abc import Iterator

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.fork_verdict import forked_cuda


def find(analysis: Analysis) -> Iterator[Finding]:
    return forked_cuda(analysis)
