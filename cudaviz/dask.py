"""Recording every worker of a Dask cluster. docs/clusters.md describes it."""

import importlib.util

from cudaviz.errors import RecordingError


class _MissingDask(RecordingError, ImportError):
    pass


if importlib.util.find_spec("distributed") is None:
    raise _MissingDask("cudaviz.dask needs Dask's scheduler. Run: pip install 'cudaviz[dask]'")

from cudaviz.frontends.dask_plugin.client import ClusterRecording, record  # noqa: E402

__all__ = ["ClusterRecording", "record"]
