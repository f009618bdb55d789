"""`Stream` and `Context`."""
