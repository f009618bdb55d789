"""One tracker for a process, and one sink for a recording. It imports no source."""
