"""Runs the body of `%%cudaviz` as the cell itself would have run."""

import ast
import inspect
import io
import tokenize
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, TypeAlias

from IPython.core.error import UsageError

from cudaviz.frontends.ipython.cell_files import Body, magic_call

# Starts what the body runs inside of.
Around: TypeAlias = Callable[[], AbstractContextManager[object]]
_CALL = "get_ipython().run_cell_magic('cudaviz', "


def awaited_if_needed(shell: Any, transform: Callable[[str], str], raw_cell: str) -> str:
    """Wraps `transform_cell`. IPython runs a cell in its event loop only if it sees an `await`."""
    python = transform(raw_cell)
    if isinstance(python, Body) or not python.lstrip().startswith(_CALL):
        return python
    body = raw_cell.lstrip().partition("\n")[2]
    try:
        awaits = shell.should_run_async(body, transformed_cell=transform(body))
    except Exception:
        # The magic meets the same error, and shows it at its line.
        return python
    return python.replace(_CALL, f"await {_CALL}", 1) if awaits else python


def run_body(shell: Any, body: str, cell_number: int, around: Around) -> Any:
    """Returns the value of a last expression, or a coroutine for it if the body awaits."""
    __tracebackhide__ = True
    # A cell that cannot run gets its error, and no empty view.
    try:
        codes = _compiled(shell, body, cell_number)
    except SyntaxError as error:
        # For this kind IPython shows every frame, also those of the compiler.
        raise error.with_traceback(None) from None
    if not any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        return _run(shell, codes, around)
    if (call := magic_call()) is None or not call.flags & inspect.CO_COROUTINE:
        raise UsageError(
            "%%cudaviz can run a top-level `await` only as the first line of a cell. Move it "
            "there, or run the cell without it, which records it too, and then `%cudaviz show`."
        )
    return _run_async(shell, codes, around)


def _run(shell: Any, codes: list[CodeType], around: Around) -> Any:
    __tracebackhide__ = "__ipython_bottom__"
    with around():
        for code in codes:
            value = eval(code, shell.user_global_ns, shell.user_ns)
        return value


async def _run_async(shell: Any, codes: list[CodeType], around: Around) -> Any:
    __tracebackhide__ = "__ipython_bottom__"
    with around():
        for code in codes:
            value = eval(code, shell.user_global_ns, shell.user_ns)
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value


def _compiled(shell: Any, body: str, cell_number: int) -> list[CodeType]:
    """The statements, and then a last expression if IPython would show it."""
    __tracebackhide__ = True
    source = shell.transform_cell(body)
    if not isinstance(source, Body):
        # Called as a function, so that no cell has this text. Lines count as if one had.
        source = "\n" + source
    name = shell.compile.cache(source, cell_number, raw_code=f"%%cudaviz\n{body}")
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=name))

    parts: list[tuple[ast.AST, str]] = [(tree, "exec")]
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not _ends_in_semicolon(source):
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * shell.autoawait):
        return [shell.compile(part, name, mode) for part, mode in parts]


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [
        each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT
    ]
    return words[-1:] == [";"]
