"""Recording every worker of a Dask cluster. docs/clusters.md describes it."""

from cudaviz.frontends.dask_plugin import ClusterRecording, record

__all__ = ["ClusterRecording", "record"]
