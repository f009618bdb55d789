"""`Stream` and `Context`."""

from cudaviz.capture import _native
from cudaviz.capture.core.source import Source
from cudaviz.cuda_api.contexts import named_contexts
from cudaviz.cuda_api.streams import named_streams


class NameSource(Source):
    """The names that streams and contexts were given before the recording."""

    def attach(self) -> None:
        for handle, name in named_streams().items():
            _native.name_stream(handle, name)
        for handle, name in named_contexts().items():
            _native.name_context(handle, name)
