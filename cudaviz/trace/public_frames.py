"""Written by labextension/generate.py from cudaviz/trace/schema.py. Do not edit."""

import pandas as pd


class PublicFrames:
    """The frames of `Trace`, for type checkers and editors."""

    allocator: pd.DataFrame
    baseline: pd.DataFrame
    operands: pd.DataFrame
    ooms: pd.DataFrame
    launches: pd.DataFrame
    functions: pd.DataFrame
    kernel_samples: pd.DataFrame
    refused_launches: pd.DataFrame
    copies: pd.DataFrame
    graph_launches: pd.DataFrame
    syncs: pd.DataFrame
    event_records: pd.DataFrame
    compiles: pd.DataFrame
    driver_calls: pd.DataFrame
    samples: pd.DataFrame
    assertions: pd.DataFrame
    faults: pd.DataFrame
    failed_forks: pd.DataFrame
    checks: pd.DataFrame
    streams: pd.DataFrame
    contexts: pd.DataFrame
    context_events: pd.DataFrame
    ranges: pd.DataFrame
    threads: pd.DataFrame
    processes: pd.DataFrame
    pools: pd.DataFrame
    holders: pd.DataFrame
    ledger: pd.DataFrame
