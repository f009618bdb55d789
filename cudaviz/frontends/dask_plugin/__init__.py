"""Recording on a Dask cluster: workers put batches in a queue on the scheduler, for the client."""
