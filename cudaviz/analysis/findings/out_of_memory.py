"""The six `oom_` kinds. A failed request has exactly one of them, so they are one rule."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.oom_verdict import describe
from cudaviz.trace.gpus import owner_of


def find(analysis: Analysis) -> Iterator[Finding]:
    by_cause: dict[tuple[Any, ...], list[int]] = {}
    for position, failure in enumerate(analysis.failed_requests):
        library = analysis.libraries.of_pool(failure.facts).library
        gpu = analysis.gpus.of(owner_of(failure.facts))
        cause = (failure.kind, failure.facts["file"], failure.facts["line"], library, gpu)
        by_cause.setdefault(cause, []).append(position)
    for (kind, file, line, *_), positions in by_cause.items():
        failed = [analysis.failed_requests[position] for position in positions]
        latest = failed[-1]
        message, fix = describe(latest, analysis)
        yield Finding(
            kind=kind,
            severity="error",
            file=file,
            line=line,
            bytes=latest.request,
            occurrences=sum(failure.occurrences for failure in failed),
            message=message,
            fix=fix,
            start_ns=latest.facts["time_ns"],
            end_ns=latest.facts["time_ns"],
            stack_id=latest.facts["stack_id"],
            owners=(owner_of(latest.facts),),
            events=np.array(positions),
        )
