"""The viewer as a notebook widget."""

import io
import secrets
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display, update_display

from cudaviz.analysis.analysis import Analysis
from cudaviz.formats import container
from cudaviz.live.feed import Feed
from cudaviz.trace.info import TIMES
from cudaviz.trace.memory import live_before
from cudaviz.trace.tables import Tables
from cudaviz.trace.window import between
from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.live.publisher import Analyse, Publisher
from cudaviz.views.viewer.assets import bundle

Span = tuple[int, int] | None

# In a reopened notebook the widget is only an error message, so the picture takes its place.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .cudaviz-still):not(:has(.cudaviz-view))"
    "{display:none}</style>"
)
_UNFINISHED = (
    "The recording was still running when this picture was made, so later events are missing. "
    "If its cell runs on, the viewer returns when that ends."
)


class _Library(anywidget.AnyWidget):  # type: ignore[misc]
    """Never displayed: it carries the viewer's JavaScript once, for every view."""

    _esm = "export default {}"
    source = traitlets.Unicode().tag(sync=True)
    _shared: "_Library | None" = None

    @classmethod
    def shared(cls) -> "_Library":
        # marimo closes a widget when the cell that made it runs again, so there none is shared.
        if cls._shared is None or cls._shared.comm is None or _is_in_marimo():
            cls._shared = cls(source=bundle("library.js"))
        return cls._shared


def _is_in_marimo() -> bool:
    return "marimo" in sys.modules and bool(sys.modules["marimo"].running_in_notebook())


def _compressed(tables: Tables) -> Callable[[], Tables]:
    """Keeps a trace compressed, as a widget lives on after its cell is cleared or run again."""
    in_use, content = weakref.ref(tables), b"".join(container.sealed_chunks(tables))
    return lambda: in_use() or container.read(io.BytesIO(content), "this view")


def _numbered(tables: Tables, first: int, last: int) -> Tables:
    """The allocator's events `first` to `last`, counted from 1, of a trace with no times."""
    allocator = tables.stored("allocator")
    before = min(max(first - 1, 0), allocator.num_rows)
    events = allocator.slice(before, max(last - before, 0))
    return tables.replace(allocator=events, baseline=live_before(tables, before))


def _has_events(tables: Tables) -> bool:
    return any(tables.stored(name).num_rows for name in ("allocator", "launches", "copies"))


def _span_to_json(span: Span, view: "TraceView") -> list[int] | None:
    return None if span is None else [at_ns - view._origin_ns for at_ns in span]


def _span_from_json(span: list[float] | None, view: "TraceView") -> Span:
    return (
        None if span is None else (view._origin_ns + int(span[0]), view._origin_ns + int(span[1]))
    )


class TraceView(anywidget.AnyWidget):  # type: ignore[misc]
    """The interactive viewer. `selection` is the dragged range, `selected` its Trace."""

    selection = traitlets.Tuple(
        traitlets.CInt(),
        traitlets.CInt(),
        default_value=None,
        allow_none=True,
        help="(start_ns, end_ns) since the epoch, or None. Event numbers if there are no times.",
    ).tag(sync=True, to_json=_span_to_json, from_json=_span_from_json)
    _library = traitlets.Instance(_Library).tag(sync=True, **ipywidgets.widget_serialization)
    # A page runs the same code only once, however many libraries bring it.
    _library_checksum = traitlets.Int().tag(sync=True)
    # The picture is also state, which a reloaded page gets back, and a host without IPython too.
    _still = traitlets.Dict().tag(sync=True)
    _still_id = traitlets.Unicode().tag(sync=True)
    _is_still_displayed = traitlets.Bool().tag(sync=True)

    def __init__(
        self, snapshot: Callable[[], Tables], wrap: Callable[[Tables], Any], replay: bool = False
    ) -> None:
        self._esm = bundle("widget.js")
        self._snapshot = snapshot
        self._wrap = wrap
        self._publisher = Publisher(self.send, replay=replay, on_analysis=self._take_analysis)
        library = _Library.shared()
        super().__init__(
            _library=library,
            _library_checksum=zlib.crc32(library.source.encode()),
            _still_id=f"cudaviz-still-{secrets.token_hex(6)}",
        )
        self.on_msg(self._answer)

    @classmethod
    def of(cls, analysis: Analysis, wrap: Callable[[Tables], Any]) -> "TraceView":
        """A view of a finished trace."""
        view = cls(lambda: analysis.tables, wrap)
        view._publisher.show(analysis)
        return view

    @classmethod
    def live(
        cls,
        feed: Feed,
        wrap: Callable[[Tables], Any],
        replay: bool = False,
        analyse_last: Analyse = Analysis,
    ) -> "TraceView":
        """A view that grows with a recording, also while a cell is busy."""
        view = cls(feed.snapshot, wrap, replay)
        view._publisher.follow(feed, analyse_last)
        return view

    @property
    def selected(self) -> Any:
        """The Trace of the selected range, or of everything while nothing is selected."""
        tables = self._snapshot()
        if self.selection is None:
            return self._wrap(tables)
        cut = _numbered if TIMES in tables.info.lacks else between
        return self._wrap(cut(tables, *self.selection))

    @traitlets.validate("selection")
    def _in_order(self, proposal: dict[str, Span]) -> Span:
        span = proposal["value"]
        return span and (min(span), max(span))

    def refresh(self) -> None:
        """Bring a live view's findings and memory by line up to date."""
        self._publisher.refresh()

    def finish(self) -> None:
        """Stop following the recording, and show it as it stands."""
        self._publisher.finish()

    def close(self) -> None:
        self._publisher.close()
        super().close()

    def __repr__(self) -> str:
        return "<cudaviz viewer>"

    def _ipython_display_(self) -> None:
        shown, metadata = self._repr_mimebundle_()
        self._is_still_displayed = True
        display(shown, metadata=metadata, raw=True)
        display(self._still, raw=True, display_id=self._still_id)

    @property
    def _origin_ns(self) -> int:
        return self._publisher.origin_ns or 0

    def _take_analysis(self, analysis: Analysis, final: bool) -> None:
        if final:
            self._snapshot = _compressed(analysis.tables)
        html = text = ""
        # At a cell's start, "nothing recorded. No findings." would read as a verdict on it.
        if final or self._still or _has_events(analysis):
            html, text = static_html(analysis), static_text(analysis)
        if not final:
            html = f'<p class="cudaviz-unfinished">{_UNFINISHED}</p>{html}'
            text = f"{_UNFINISHED}\n{text}"
        picture = f'<div class="cudaviz-still {self._still_id}">{html}</div>'
        self._still = {"text/html": _HIDE_DEAD_WIDGET + picture, "text/plain": text}
        if self._is_still_displayed:
            update_display(self._still, raw=True, display_id=self._still_id)

    def _answer(self, _: object, message: Any, buffers: object) -> None:
        if message == {"type": "resync"}:
            self._publisher.resend()
