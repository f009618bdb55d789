"""Runs the body of a cell magic as the cell itself would have run."""

import ast
import inspect
import io
import tokenize
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

from cudaviz.capture.core import cells


def run_body(shell: Any, codes: list[CodeType]) -> Any:
    """Returns the value of a last expression."""
    __tracebackhide__ = "__ipython_bottom__"
    value = None
    for code in codes:
        value = eval(code, shell.user_global_ns, shell.user_ns)
    return value


def compile_body(shell: Any, body: str, cell_number: int) -> list[CodeType]:
    """The statements, and then a last expression if IPython would show it."""
    __tracebackhide__ = True
    # Line numbers count the magic's own line, as the editor does. IPython drops leading blanks.
    blank_lines = len(body[: len(body) - len(body.lstrip())].split("\n")) - 1
    source = "\n" * (1 + blank_lines) + shell.transform_cell(body)
    # Unlike the cell's own text, so that the two get different file names.
    name = shell.compile.cache(source, cell_number, raw_code=f"{source}#{cell_number}")
    cells.counts[name] = cell_number
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=name))

    parts: list[tuple[ast.AST, str]] = [(tree, "exec")]
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not _ends_in_semicolon(source):
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        codes = [shell.compile(part, name, mode) for part, mode in parts]
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise UsageError(
            "A cell magic cannot run a top-level `await`. Run the cell without %%cudaviz, which "
            "records it too, and then `%cudaviz show`."
        )
    return codes


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [
        each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT
    ]
    return words[-1:] == [";"]
