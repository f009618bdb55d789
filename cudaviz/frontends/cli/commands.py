"""The commands that read traces. Each has its name in the parser, and returns its exit status."""

import re
from argparse import Namespace
from pathlib import Path

from cudaviz import _trace
from cudaviz._util.files import writable
from cudaviz._util.units import format_count
from cudaviz.analysis import budgets
from cudaviz.trace import caveats
from cudaviz.trace.scrub import for_sharing
from cudaviz.views.text import summary as text
from cudaviz.views.text.layout import printable_path, progress

BUDGET_NOT_KEPT = 1


def summary(options: Namespace) -> int:
    limits = budgets.parse_limits({name: getattr(options, name) for name in budgets.BUDGETS})
    analysis = _trace.analysis_of(_load(options.trace, options))
    with progress("Analysing"):
        verdicts = budgets.check(analysis, limits)
        if options.json:
            output = text.summary_json(analysis, verdicts)
        else:
            output = f"{printable_path(options.trace)}\n{text.summary_text(analysis)}"
            output += f"\n\n{text.verdicts_text(analysis, verdicts)}" if verdicts else ""
    print(output)
    return 0 if all(verdict.status == "kept" for verdict in verdicts) else BUDGET_NOT_KEPT


def report(options: Namespace) -> int:
    stem = re.sub(r"(\.\w+)?(\.gz)?$", "", Path(options.trace).name)
    output = writable(options.output or f"{stem}.html", "page", [options.trace])
    _write_report(_load(options.trace, options), output, options.source)
    return 0


def diff(options: Namespace) -> int:
    paths = [options.before, options.after]
    output = options.output and writable(options.output, "page", paths)
    before, after = (_load(path, options) for path in paths)
    with progress("Comparing"):
        if not options.source:
            before, after = map(_for_sharing, (before, after))
        changes = _trace.diff(before, after)
        if output:
            changes.to_html(output)
    print(changes.to_json() if options.json else changes)
    if output and not options.json:
        print(f"\nWrote {printable_path(output)}.")
    return 0


def merge(options: Namespace) -> int:
    output = writable(options.output, "trace", options.traces)
    count = len(options.traces)
    traces = [
        _load(path, options, f" ({number} of {count})")
        for number, path in enumerate(options.traces, 1)
    ]
    with progress(f"Writing {output}"):
        merged = _trace.merge(traces)
        merged.save(output)
    processes = format_count(len(merged.processes), "process", "processes")
    print(f"Wrote {printable_path(output)}, with {processes}.")
    if notes := text.notes_text(caveats.sentences(merged.info)):
        print(notes)
    return 0


def demo(options: Namespace) -> int:
    _write_report(_trace.demo(), writable(options.output, "page"))
    return 0


def doctor(options: Namespace) -> int:
    from cudaviz.inspection.doctor import diagnosis

    print(diagnosis())
    return 0


def _load(path: str, options: Namespace, position: str = "") -> _trace.Trace:
    with progress(f"Reading {path}{position}"):
        return _trace.load(path, max_bytes=options.max_bytes, max_depth=options.max_depth)


def _for_sharing(trace: _trace.Trace) -> _trace.Trace:
    return _trace.Trace(for_sharing(_trace.analysis_of(trace).tables))


def _write_report(trace: _trace.Trace, output: Path, source: bool = True) -> None:
    with progress(f"Writing {output}"):
        trace.to_html(output, source=source)
    # With -o /dev/stdout, this line would become part of the page.
    if output.is_file() and not output.is_relative_to("/dev"):
        print(f"Wrote {printable_path(output)}. Open it in a browser.")
