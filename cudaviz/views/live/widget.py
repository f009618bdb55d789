"""The viewer as a notebook widget."""

import io
import secrets
import weakref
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
from cudaviz.views.live.publisher import Publisher
from cudaviz.views.viewer.assets import bundle

Span = tuple[int, int] | None

# In a reopened notebook the widget is only an error message, so the picture takes its place.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .cudaviz-still):not(:has(.cudaviz-view))"
    "{display:none}</style>"
)
_UNFINISHED = (
    "The recording was still running, so this is only its beginning. "
    "After a page reload, the viewer returns when the running cell ends."
)


class _Library(anywidget.AnyWidget):  # type: ignore[misc]
    """Never displayed: it carries the viewer's JavaScript once, for every view."""

    _esm = "export default {}"
    source = traitlets.Unicode().tag(sync=True)
    _shared: "_Library | None" = None

    @classmethod
    def shared(cls) -> "_Library":
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(source=bundle("library.js"))
        return cls._shared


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
    _still_id = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, snapshot: Callable[[], Tables], wrap: Callable[[Tables], Any], replay: bool = False
    ) -> None:
        self._esm = bundle("widget.js")
        self._snapshot = snapshot
        self._wrap = wrap
        self._still: dict[str, str] = {}
        self._displayed = False
        self._publisher = Publisher(self.send, replay=replay, on_analysis=self._take_analysis)
        super().__init__(
            _library=_Library.shared(), _still_id=f"cudaviz-still-{secrets.token_hex(6)}"
        )
        self.on_msg(self._answer)

    @classmethod
    def of(cls, analysis: Analysis, wrap: Callable[[Tables], Any]) -> "TraceView":
        """A view of a finished trace."""
        view = cls(lambda: analysis.tables, wrap)
        view._publisher.show(analysis)
        return view

    @classmethod
    def live(cls, feed: Feed, wrap: Callable[[Tables], Any], replay: bool = False) -> "TraceView":
        """A view that grows with a recording, also while a cell is busy."""
        view = cls(feed.snapshot, wrap, replay)
        view._publisher.follow(feed)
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
        display(shown, metadata=metadata, raw=True)
        display(self._still, raw=True, display_id=self._still_id)
        self._displayed = True

    @property
    def _origin_ns(self) -> int:
        return self._publisher.origin_ns or 0

    def _take_analysis(self, analysis: Analysis, final: bool) -> None:
        if final:
            self._snapshot = _compressed(analysis.tables)
        html, text = static_html(analysis), static_text(analysis)
        if not final:
            html, text = f"<p>{_UNFINISHED}</p>{html}", f"{_UNFINISHED}\n{text}"
        picture = f'<div class="cudaviz-still {self._still_id}">{html}</div>'
        self._still = {"text/html": _HIDE_DEAD_WIDGET + picture, "text/plain": text}
        if self._displayed:
            update_display(self._still, raw=True, display_id=self._still_id)

    def _answer(self, _: object, message: Any, buffers: object) -> None:
        if message == {"type": "resync"}:
            self._publisher.resend()
