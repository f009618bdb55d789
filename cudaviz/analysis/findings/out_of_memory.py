"""The six `oom_` kinds. A failed request has exactly one of them, so they are one rule."""

from collections.abc import Iterator

from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.oom_causes import FailedRequest, failed_requests
from cudaviz.analysis.oom_verdict import describe
from cudaviz.trace.tables import Tables


def find(tables: Tables) -> Iterator[Finding]:
    by_cause: dict[tuple[str, str | None, int | None], list[FailedRequest]] = {}
    for failure in failed_requests(tables):
        cause = (failure.kind, failure.facts["file"], failure.facts["line"])
        by_cause.setdefault(cause, []).append(failure)
    for (kind, file, line), failed in by_cause.items():
        latest = failed[-1]
        message, fix = describe(latest, tables)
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
        )
