"""A trace as ordinary plotly figures, whose size does not grow with the trace's."""

from plotly.graph_objects import Figure

from cudaviz.analysis.analysis import Analysis
from cudaviz.errors import ArgumentError
from cudaviz.views.figures.failures import assertions_figure
from cudaviz.views.figures.memory import memory_figure
from cudaviz.views.figures.stacking import STACKINGS
from cudaviz.views.figures.streams import streams_figure
from cudaviz.views.viewer.messages import in_event_order

_VIEWS = {"memory": memory_figure, "streams": streams_figure, "assertions": assertions_figure}


def figure(analysis: Analysis, view: str, by: str | None = None, device: object = None) -> Figure:
    """The figure of one view. All three of a trace have the same time axis."""
    if not isinstance(view, str) or view not in _VIEWS:
        raise ArgumentError(f'There is no view {view!r}. Use "memory", "streams" or "assertions".')
    if by is not None and (view != "memory" or by not in list(STACKINGS)):
        raise ArgumentError(
            f'by is {by!r}. The view "memory" can be stacked by "library" or "line".'
        )
    analysis = in_event_order(analysis)
    if device is not None:
        analysis = analysis.of_device(device)
    return memory_figure(analysis, by) if view == "memory" else _VIEWS[view](analysis)
