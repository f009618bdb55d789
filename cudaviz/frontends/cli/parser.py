"""The commands, their options and their help."""

import argparse
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

import cudaviz
from cudaviz._util.units import parse_bytes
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
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message.removesuffix('.')}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="cudaviz",
        description="See where GPU memory went, why the GPU waits and which launch failed.",
        **_help_with(_EXAMPLES),
    )
    parser.add_argument("--version", action="version", version=f"cudaviz {cudaviz.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, (description, examples, add_options) in _COMMANDS.items():
        sentence = f"{description[0].upper()}{description[1:]}."
        command = commands.add_parser(
            name, help=description, description=sentence, **_help_with(examples)
        )
        # The budgets come from a module that loads pandas, which other commands need not wait for.
        if name in arguments:
            add_options(command)
    if arguments and arguments[0].endswith(".py"):
        parser.error(f"name a command, as in `cudaviz run {arguments[0]}`")
    arguments, program = _split_at_program(arguments, commands.choices["run"])
    if "" in (*arguments, *program[:1]):
        parser.error("an argument is empty, as when a variable of the shell is not set")
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        commands.choices.get(options.command, parser).error(f"unknown argument {unknown[0]}")
    if options.command is None:
        parser.error(f"name a command: {', '.join(_COMMANDS)}")
    if options.command == "run":
        if not program:
            commands.choices["run"].error("name a script, or a module after -m")
        options.program = program
    return options


def _split_at_program(arguments: list[str], run: _Parser) -> tuple[list[str], list[str]]:
    """argparse would drop a `--` of the program's, or take its options for ours."""
    if arguments[:1] != ["run"]:
        return arguments, []
    with_value = {name for act in run._actions if act.nargs != 0 for name in act.option_strings}
    at = 1
    while at < len(arguments) and arguments[at].startswith("-"):
        word = arguments[at]
        if word == "--":
            return arguments[:at], arguments[at + 1 :]
        if word.startswith("-m"):
            return [*arguments[:at], "-m"], [*filter(None, [word[2:]]), *arguments[at + 1 :]]
        at += 2 if word in with_value else 1
    return arguments[:at], arguments[at:]


def _help_with(examples: str) -> dict[str, Any]:
    return {
        "epilog": "examples:\n" + textwrap.indent(textwrap.dedent(examples).strip(), "  "),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _checked(parse_value: Callable[[str], int]) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            parse_value(text)
        except ArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check


def _add_output(command: _Parser, description: str, **more: Any) -> None:
    command.add_argument("-o", "--output", metavar="FILE", help=description, **more)


def _add_read_limits(command: _Parser) -> None:
    limits = command.add_argument_group("limits on what is read")
    size = _checked(parse_bytes)
    limits.add_argument("--max-bytes", type=size, metavar="SIZE", help="a file's unpacked size")
    limits.add_argument("--max-depth", type=int, metavar="N", help="how deeply a file may nest")


def _add_no_source(command: _Parser) -> None:
    description = "leave out source text and folder names, for sharing"
    command.add_argument("--no-source", dest="source", action="store_false", help=description)


def _run(command: _Parser) -> None:
    command.usage = "cudaviz run [options] (SCRIPT | -m MODULE) [its arguments ...]"
    add = command.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    _add_output(command, "the trace; {pid} and {rank} are filled in (default: NAME.cudaviz)")
    add("--checks", action="store_true", help="check kernel arguments, bounds and stream races")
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


def _summary(command: _Parser) -> None:
    from cudaviz.analysis.budgets import BUDGETS

    command.add_argument("trace", metavar="TRACE", help=_TRACE_HELP)
    command.add_argument("--json", action="store_true", help="print JSON, for machines")
    budgets = command.add_argument_group("budgets (exit 1 if one is exceeded or not measured)")
    for name, budget in BUDGETS.items():
        kind: dict[str, Any] = {"action": "store_true"}
        if budget.unit is not None:
            kind = {"type": _checked(budget.unit.parse), "metavar": budget.unit.name}
        budgets.add_argument(f"--{name.replace('_', '-')}", help=budget.description, **kind)
    _add_read_limits(command)


def _report(command: _Parser) -> None:
    command.add_argument("trace", metavar="TRACE", help=_TRACE_HELP)
    _add_output(command, "the report (default: the trace's name with .html)")
    _add_no_source(command)
    _add_read_limits(command)


def _diff(command: _Parser) -> None:
    command.add_argument("before", metavar="BEFORE", help=_TRACE_HELP)
    command.add_argument("after", metavar="AFTER", help="another")
    _add_output(command, "also write the comparison as an HTML page")
    command.add_argument("--json", action="store_true", help="print JSON, for machines")
    _add_read_limits(command)


def _merge(command: _Parser) -> None:
    command.add_argument("traces", metavar="TRACE", nargs="+", help=_TRACE_HELP)
    _add_output(command, "the joint trace (default: %(default)s)", default="merged.cudaviz")
    _add_read_limits(command)


def _demo(command: _Parser) -> None:
    _add_output(command, "the report (default: %(default)s)", default="cudaviz-demo.html")


_COMMANDS: dict[str, tuple[str, str, Callable[[_Parser], None]]] = {
    "run": (
        "record a Python program as it is",
        """
        cudaviz run train.py --epochs 3
        cudaviz run --checks -o solver.cudaviz -m solver.main
        torchrun --nproc-per-node 4 -m cudaviz run -o 'rank{rank}.cudaviz' train.py
        """,
        _run,
    ),
    "summary": (
        "print a trace's figures and findings, and check budgets",
        """
        cudaviz summary train.cudaviz
        cudaviz summary --json snapshot.pickle
        cudaviz summary train.cudaviz --max-memory 2GiB --max-syncs 10 --no-leaks
        """,
        _summary,
    ),
    "report": (
        "write a trace's viewer as one HTML file",
        """
        cudaviz report train.cudaviz
        cudaviz report profile.json.gz -o profile.html --no-source
        """,
        _report,
    ),
    "diff": (
        "say what changed between two traces",
        """
        cudaviz diff before.cudaviz after.cudaviz
        cudaviz diff before.cudaviz after.cudaviz -o change.html
        """,
        _diff,
    ),
    "merge": (
        "join the traces of several processes",
        "cudaviz merge rank*.cudaviz -o job.cudaviz",
        _merge,
    ),
    "demo": (
        "write the report of a recording made on a real GPU",
        "cudaviz demo -o demo.html",
        _demo,
    ),
    "doctor": (
        "say what was found for recording, and what is missing",
        "cudaviz doctor",
        lambda command: None,
    ),
}
