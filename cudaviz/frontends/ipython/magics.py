"""`%load_ext cudaviz`, `%cudaviz` and `%%cudaviz`."""

import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from cudaviz._recording import Recording, record, stop_after
from cudaviz._trace import Trace, analysis_of
from cudaviz._util.files import writable
from cudaviz._util.units import format_list
from cudaviz.capture.core import stepping
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.settings import MODES, flag_of
from cudaviz.errors import CudavizError, DeviceAssertionError, RecordingError
from cudaviz.frontends import lab
from cudaviz.frontends.ipython.cell_files import CellFiles
from cudaviz.frontends.ipython.cell_runner import awaited_if_needed, run_body
from cudaviz.frontends.notebook import NO_RECORDING, NotebookRecorder
from cudaviz.views.text.summary import summary_text

_LEFT_OVERHEAD = (
    "CUPTI cannot be unloaded safely while another thread or profiler may use it, or time and "
    "again, so each CUDA call stays a few µs slower until Python restarts."
)
_FLAGS = " ".join(f"[{flag_of(mode)}]" for mode in MODES)
_MODE_IS_ON = {
    "checks": "Checks are on.",
    "nans": "Results are scanned for NaNs.",
    "kernel_lines": "The lines of your kernels are sampled.",
    "children": "Child processes that start from now on are recorded too.",
}
_COMMANDS = {
    "show": "the viewer, for everything recorded so far",
    "trace": "the same events as a Trace: `trace = %%cudaviz trace`",
    "holders": "what keeps each array alive, and how to free it",
    "ledger": "where every byte of the GPU's memory is",
    "release": "free what only IPython and CuPy's caches hold",
    "report": "write the viewer as one offline HTML FILE [--no-source]",
    "save": "write a .cudaviz FILE",
    "on": f"start recording, or change its modes {_FLAGS}",
    "off": "stop recording",
    "clear": "forget the events so far",
    "doctor": "what was found, what is missing, and how to mend it",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}.\n{self.format_help().rstrip()}")


_EPILOG = f"%%cudaviz {_FLAGS} runs a cell under a live view."
_PARSER = _Parser("%cudaviz", epilog=_EPILOG)
_add_command = _PARSER.add_subparsers(metavar="COMMAND", title="commands").add_parser
_PARSERS = {name: _add_command(name, help=it, allow_abbrev=False) for name, it in _COMMANDS.items()}
_NO_SOURCE_HELP = "leave out source text, folders and hosts, for sharing"
_FILE_HELP = "such as run.{}. Quote a name that has spaces"
_PARSERS["save"].add_argument("path", metavar="FILE", help=_FILE_HELP.format("cudaviz"))
_PARSERS["report"].add_argument("path", metavar="FILE", help=_FILE_HELP.format("html"))
_PARSERS["report"].add_argument("--no-source", action="store_true", help=_NO_SOURCE_HELP)
for _mode, _help in MODES.items():
    _PARSERS["on"].add_argument(flag_of(_mode), action="store_true", help=_help)


@magics_class
class CudavizMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._shell = shell
        self.notebook = NotebookRecorder(shell)
        self._undo = undo = ExitStack()
        undo.callback(CellFiles(shell).close)
        undo.callback(wrap_function(shell, "transform_cell", partial(awaited_if_needed, shell)))
        undo.callback(lab.connect(shell, self.notebook))

    @line_cell_magic
    def cudaviz(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        words = _words(line)
        if cell is not None:
            flags = list(map(flag_of, MODES))
            if not set(words) <= set(flags):
                known = format_list(flags)
                raise UsageError(f"%%cudaviz takes only {known}, not {line.strip()!r}.")
            watch = partial(self._watch, {mode: flag_of(mode) in words for mode in MODES})
            return run_body(self._shell, cell, self.notebook.cell_number, watch)
        command, *rest = words or ["help"]
        parser = _PARSERS.get(command, _PARSER)
        if command == "help" or {"--help", "-h"} & set(words):
            return parser.print_help()
        if parser is _PARSER:
            parser.error(f"there is no command {command!r}")
        options, unknown = parser.parse_known_args(rest)
        # argparse would take the usual name for standard output as a file's.
        if unknown := unknown or [word for word in rest if word == "-"]:
            refusal = "has no option" if unknown[0].startswith("-") else "takes no argument"
            parser.error(f"it {refusal} {unknown[0]}")
        try:
            with stepping.unseen():
                return getattr(self, f"_do_{command}")(**vars(options))
        except DeviceAssertionError:
            raise
        except CudavizError as error:
            raise UsageError(str(error)) from None

    cudaviz.__doc__ = _PARSER.format_help()

    def close(self) -> None:
        with self._undo:
            self.notebook.close()

    def _watch(self, modes: dict[str, Any]) -> ExitStack:
        """Starts a cell's recording and view, and returns what ends them."""
        __tracebackhide__ = True
        # A generator's `with` would write to the user's exception, which a frozen one refuses.
        hidden, shown = ExitStack(), ExitStack()
        with ExitStack() as at_end:
            at_end.callback(hidden.close)
            users_turn = hidden.enter_context(stepping.unseen())
            # Before the recording starts, as the widget's first import takes a while.
            follow = self._follower()
            if not self.notebook.is_on:
                at_end.callback(self.notebook.stop)
                self._start()
                self.notebook.open_cell_range()
            finish_view = ExitStack()
            at_end.enter_context(finish_view)
            modes["children"] |= self.notebook.modes["children"]
            recording = record(**modes)
            at_end.push(lambda _, error, __: _stop_cell(recording, error))
            finish_view.callback(follow(recording))
            at_end.callback(shown.close)
            ending = at_end.pop_all()
        shown.enter_context(users_turn)
        return ending

    def _start(self, **modes: bool) -> None:
        try:
            news = self.notebook.start(**modes)
        except RecordingError as error:
            raise UsageError(str(error)) from None
        if news:
            print(news)

    def _follower(self) -> Callable[[Recording], Callable[[], None]]:
        """What shows a live view of a recording, and returns what finishes it."""
        analyse = self.notebook.analysis_of_cell

        def print_summary(recording: Recording) -> None:
            print(summary_text(analyse(analysis_of(recording.trace).tables)))

        if not self._has_widgets:
            return lambda recording: partial(print_summary, recording)
        from cudaviz.views.live.widget import TraceView

        def follow(recording: Recording) -> Callable[[], None]:
            view = TraceView.live(recording.feed, wrap=Trace, analyse_last=analyse)
            display(view)
            return view.finish

        return follow

    @property
    def _has_widgets(self) -> bool:
        return type(self._shell).__name__ != "TerminalInteractiveShell"

    def _do_show(self) -> None:
        if self.notebook.recording is None:
            print(NO_RECORDING)
        elif self._has_widgets:
            display(self.notebook.trace().show())
        else:
            print(summary_text(analysis_of(self.notebook.trace())))

    def _do_trace(self) -> Trace:
        return self.notebook.trace()

    def _do_on(self, **modes: bool) -> None:
        self._start(**modes)
        print(self.notebook.description(), *(_MODE_IS_ON[mode] for mode in MODES if modes[mode]))

    def _do_off(self) -> None:
        recording = self.notebook.recording
        if recording is None or not recording.active:
            return print("cudaviz is not recording. `%cudaviz on` starts it.")
        self.notebook.stop()
        print(
            "cudaviz has stopped. `%cudaviz show` still shows the recording."
            + f" {_LEFT_OVERHEAD}" * recording.left_overhead
        )
        return None

    def _do_clear(self) -> None:
        self.notebook.clear()
        print(
            "cudaviz forgot its events"
            + (", and goes on recording." if self.notebook.is_on else ".")
        )

    def _do_holders(self) -> Any:
        from cudaviz.frontends.ipython.holder_table import HolderTable
        from cudaviz.inspection.holders import holders

        return HolderTable(holders())

    def _do_ledger(self) -> None:
        from cudaviz.inspection.ledger import ledger_text

        print(ledger_text())

    def _do_release(self) -> None:
        from cudaviz.inspection.release import release

        print(release(self._shell))

    def _do_report(self, path: str, no_source: bool = False) -> None:
        self.notebook.trace().to_html(writable(path, "page"), source=not no_source)
        print(f"cudaviz wrote {path}")

    def _do_save(self, path: str) -> None:
        self.notebook.trace().save(writable(path, "trace"))
        print(f"cudaviz wrote {path}")

    def _do_doctor(self) -> None:
        from cudaviz.inspection.doctor import diagnosis

        print(diagnosis())


def _stop_cell(recording: Recording, error: BaseException | None) -> None:
    """With the cell failing already, the end of the cell shows an assertion beside that error."""
    __tracebackhide__ = True
    if error is None:
        return recording.stop()
    if unseen := stop_after(recording, error):
        print(f"DeviceAssertionError: {unseen}", file=sys.stderr)
    return None


def _words(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{error} in {line.strip()!r}. Quote a name that has a quote.") from None
    # A comment starts at a word, so that `run#2.html` stays a name.
    return words[: next((at for at, word in enumerate(words) if word.startswith("#")), None)]


def load_ipython_extension(shell: Any) -> None:
    unload_ipython_extension(shell)
    magics = CudavizMagics(shell)
    shell.register_magics(magics)
    magics.notebook.start()
    print(magics.notebook.description())


def unload_ipython_extension(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(CudavizMagics.__name__, None)
    if magics is None:
        return
    for table in shell.magics_manager.magics.values():
        table.pop("cudaviz", None)
    if magics in shell.configurables:
        shell.configurables.remove(magics)
    magics.close()
