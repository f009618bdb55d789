"""The commands, their options and their help."""

import argparse
import re
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

from cudaviz._util.units import parse_bytes
from cudaviz._version import __version__
from cudaviz.errors import ArgumentError

_TRACE_HELP = "a .cudaviz file, a PyTorch memory snapshot or a PyTorch profiler trace"
_EXAMPLES = """
    cudaviz run train.py --epochs 3          record a script, and print the findings
    cudaviz report train.cudaviz             write train.html, which opens offline
    cudaviz diff before.cudaviz after.cudaviz
    cudaviz demo                             see a report without a GPU

    `cudaviz COMMAND --help` has more. Exit status: 0 for success, 1 for a budget that was not
    kept, 2 for bad input; `run` passes on its program's.
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, examples: str, **options: Any) -> None:
        epilog = "examples:\n" + textwrap.indent(textwrap.dedent(examples).strip(), "  ")
        as_written = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=epilog, formatter_class=as_written, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message.removesuffix('.')}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not arguments:
        parser.error(f"name a command: {', '.join(commands)}")
    name, *words = arguments
    if name.endswith(".py"):
        parser.error(f"name a command, as in `cudaviz run {name}`")
    if name not in commands:
        parser.parse_args([name])  # For the help, the version, or argparse's own error.
        parser.error(f"unknown command {name}")
    command = commands[name]
    if name == "summary":
        _add_budgets(command)
    # As for Python, -mpytest is -m pytest, unless it is among the program's arguments.
    at = next((at for at, word in enumerate(words) if re.match("-m.", word)), None)
    if name == "run" and at is not None and not command.parse_known_args(words[:at])[0].program:
        words[at : at + 1] = "-m", words[at][2:]
    options, unknown = command.parse_known_args(words, argparse.Namespace(command=name, program=[]))
    if options.program[:1] == ["--"]:
        del options.program[0]
    if "" in words[: len(words) - len(options.program) + 1]:
        parser.error("an argument is empty, as when a variable of the shell is not set")
    if unknown:
        command.error(f"unknown argument {unknown[0]}")
    if name == "run" and not options.program:
        command.error("name a script, or a module after -m")
    return options


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    description = "See where GPU memory went, why the GPU waits and which launch failed."
    parser = _Parser(_EXAMPLES, prog="cudaviz", description=description)
    parser.add_argument("--version", action="version", version=f"cudaviz {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", title="commands")

    def add(name: str, purpose: str, *examples: str) -> _Parser:
        sentence, lines = f"{purpose[0].upper()}{purpose[1:]}.", "\n".join(examples)
        return commands.add_parser(name, help=purpose, description=sentence, examples=lines)

    run = add(
        "run",
        "record a Python program as it is",
        "cudaviz run train.py --epochs 3",
        "cudaviz run --checks -o solver.cudaviz -m solver.main",
        "cudaviz run --children torchrun --nproc-per-node 4 train.py",
        "torchrun --nproc-per-node 4 -m cudaviz run -o 'rank{rank}.cudaviz' train.py",
    )
    _add_run_options(run)

    summary = add(
        "summary",
        "print a trace's figures and findings, and check budgets",
        "cudaviz summary train.cudaviz",
        "cudaviz summary --json snapshot.pickle",
        "cudaviz summary train.cudaviz --max-memory 2GiB --max-syncs 10 --no-leaks",
    )
    summary.add_argument("trace", metavar="TRACE", help=_TRACE_HELP)
    summary.add_argument("--json", action="store_true", help="print JSON, for machines")

    report = add(
        "report",
        "write a trace's viewer as one HTML file",
        "cudaviz report train.cudaviz",
        "cudaviz report profile.json.gz -o profile.html --no-source",
    )
    report.add_argument("trace", metavar="TRACE", help=_TRACE_HELP)
    _add_output(report, "the report (default: the trace's name with .html)")

    diff = add(
        "diff",
        "say what changed between two traces",
        "cudaviz diff before.cudaviz after.cudaviz",
        "cudaviz diff before.cudaviz after.cudaviz -o change.html",
    )
    diff.add_argument("before", metavar="BEFORE", help=_TRACE_HELP)
    diff.add_argument("after", metavar="AFTER", help="another")
    _add_output(diff, "also write the comparison as an HTML page")
    diff.add_argument("--json", action="store_true", help="print JSON, for machines")

    no_source = "leave out source text, folders and hosts, for sharing"
    for page in (report, diff):
        page.add_argument("--no-source", dest="source", action="store_false", help=no_source)

    example = "cudaviz merge rank*.cudaviz -o job.cudaviz"
    merge = add("merge", "join the traces of several processes", example)
    merge.add_argument("traces", metavar="TRACE", nargs="+", help=_TRACE_HELP)
    _add_output(merge, "the joint trace (default: %(default)s)", "merged.cudaviz")

    example = "cudaviz demo -o demo.html"
    demo = add("demo", "write the report of a recording made on a real GPU", example)
    _add_output(demo, "the report (default: %(default)s)", "cudaviz-demo.html")

    add("doctor", "say what was found for recording, and what is missing", "cudaviz doctor")

    for reader in (summary, report, diff, merge):
        limit = reader.add_argument_group("limits on what is read").add_argument
        size = _checked(parse_bytes)
        limit("--max-bytes", type=size, metavar="SIZE", help="a file's unpacked size")
        limit("--max-depth", type=int, metavar="N", help="how deeply a file may nest")
    return parser, commands.choices


def _checked(parse_value: Callable[[str], int]) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            parse_value(text)
        except ArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check


def _add_output(command: _Parser, description: str, default: str | None = None) -> None:
    command.add_argument("-o", "--output", metavar="FILE", help=description, default=default)


def _add_run_options(command: _Parser) -> None:
    command.usage = "cudaviz run [options] (SCRIPT | -m MODULE) [its arguments ...]"
    add = command.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    _add_output(command, "the trace; {pid} and {rank} are filled in (default: NAME.cudaviz)")
    add("--checks", action="store_true", help="check kernel arguments, bounds, indices and races")
    add("--nans", action="store_true", help="name the line that first makes a NaN or an infinity")
    add("--kernel-lines", action="store_true", help="sample the lines inside your own kernels")
    add("--children", action="store_true", help="also record child processes, in the same trace")
    add(
        "--assertions",
        choices=("recover", "trap", "off"),
        default="recover",
        help="what a failed assert in a kernel does (default: recover)",
    )
    add(
        "--host",
        action=argparse.BooleanOptionalAction,
        help="record NumPy arrays (default: only where there is no GPU)",
    )
    size = _checked(parse_bytes)
    add("--max-bytes", type=size, metavar="SIZE", help="the most memory that recording may take")
    add("-q", "--quiet", action="store_true", help="print no summary at the end")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _add_budgets(command: _Parser) -> None:
    """These load pandas, which the help and the other commands need not wait for."""
    from cudaviz.analysis.budgets import BUDGETS

    budgets = command.add_argument_group("budgets (exit 1 if one is exceeded or not measured)")
    for name, budget in BUDGETS.items():
        kind: dict[str, Any] = {"action": "store_true"}
        if budget.unit is not None:
            kind = {"type": _checked(budget.unit.parse), "metavar": budget.unit.name}
        budgets.add_argument(f"--{name.replace('_', '-')}", help=budget.description, **kind)
