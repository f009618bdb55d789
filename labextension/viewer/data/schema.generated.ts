// Written by labextension/generate.py from cudaviz/trace/schema.py. Do not edit.

/** A row of each frame that travels as JSON. Unknown values are left out. */
export interface RowOf {
  ooms: {
    time_ns?: number;
    bytes?: number;
    pool?: string;
    stream?: number;
    used_bytes?: number;
    reserved_bytes?: number;
    limit_bytes?: number;
    device_free_bytes?: number;
    device_total_bytes?: number;
    driver_bytes?: number;
    process_bytes?: number;
    other_process_bytes?: number;
    process?: number;
    thread?: number;
    device?: number;
    stack_id?: number;
    file?: string;
    line?: number;
  };
  assertions: {
    assertion_msg?: string;
    filename?: string;
    function_name?: string;
    line_number?: number;
    caller?: number;
    block_id?: number[];
    thread_id?: number[];
    failed_threads?: number;
    time_ns?: number;
    kernel?: string;
    stream?: number;
    trapped?: boolean;
    source?: string;
    source_line?: number;
    grid?: number[];
    grid_map?: number[];
    grid_map_columns?: number;
    process?: number;
    thread?: number;
    device?: number;
    stack_id?: number;
    file?: string;
    line?: number;
  };
  faults: {
    time_ns?: number;
    error?: string;
    generation?: number;
    kernel?: string;
    stream?: number;
    certain?: boolean;
    process?: number;
    thread?: number;
    device?: number;
    stack_id?: number;
    file?: string;
    line?: number;
  };
  checks: {
    time_ns?: number;
    kind?: string;
    severity?: "error" | "warning" | "info";
    generation?: number;
    kernel?: string;
    stream?: number;
    argument?: number;
    parameter?: string;
    bytes?: number;
    message?: string;
    fix?: string;
    cause?: string;
    occurrences?: number;
    allocation_stack_id?: number;
    related_stack_id?: number;
    process?: number;
    thread?: number;
    device?: number;
    stack_id?: number;
    file?: string;
    line?: number;
    elements?: number;
    index?: number[];
  };
  streams: {
    id?: number;
    handle?: number;
    name?: string;
    device?: number;
    priority?: number;
    creation_flags?: number;
    created_ns?: number;
    destroyed_ns?: number;
    process?: number;
    context?: number;
    kind?: string;
  };
  contexts: {
    id?: number;
    handle?: number;
    name?: string;
    device?: number;
    priority?: number;
    creation_flags?: number;
    created_ns?: number;
    destroyed_ns?: number;
    process?: number;
    primary?: boolean;
  };
  threads: {
    id?: number;
    process?: number;
    name?: string;
  };
  processes: {
    id?: number;
    name?: string;
    host?: string;
    pid?: number;
    clock_offset_ns?: number;
    clock_error_ns?: number;
    complete?: boolean;
    gpus?: number[];
  };
  pools: {
    name?: string;
    library?: string;
    memory?: string;
    draws_on?: string;
    holds_arrays?: boolean;
    splits_segments?: boolean;
    process?: number;
  };
  sources: {
    file?: string;
    line?: number;
    text?: string;
  };
  texts: {
    file?: string;
    text?: string;
  };
  files: {
    file?: string;
    label?: string;
    cell_id?: string;
  };
  holders: {
    kind?: string;
    path?: string;
    bytes?: number;
    file?: string;
    line?: number;
    fix?: string;
    addr?: number;
    pool?: string;
    device?: number;
    detail?: string;
    shape?: number[];
    dtype?: string;
    workspace?: boolean;
  };
  ledger: {
    part?: string;
    bytes?: number;
    device?: number;
    inferred?: boolean;
    detail?: string;
    fix?: string;
  };
}

export const ROW_FRAMES = ["ooms", "assertions", "faults", "checks", "streams", "contexts", "threads", "processes", "pools", "sources", "texts", "files", "holders", "ledger"] as const;

/** The columns of each frame that travels as columns. */
export interface ColumnOf {
  allocator: "time_ns" | "action" | "addr" | "bytes" | "stream" | "pool" | "process" | "device" | "stack_id" | "file" | "line" | "shape" | "dtype" | "workspace";
  baseline: "time_ns" | "level" | "addr" | "bytes" | "stream" | "pool" | "process" | "device" | "stack_id" | "file" | "line" | "shape" | "dtype" | "workspace" | "last_used_ns" | "last_used_stack_id";
  launches: "generation" | "kernel" | "launch_ns" | "start_ns" | "end_ns" | "stream" | "context" | "grid_x" | "grid_y" | "grid_z" | "block_x" | "block_y" | "block_z" | "graph" | "shared_bytes" | "registers" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  copies: "kind" | "bytes" | "pageable" | "launch_ns" | "return_ns" | "start_ns" | "end_ns" | "stream" | "context" | "graph" | "source_device" | "target_device" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  graph_launches: "launch_ns" | "return_ns" | "stream" | "context" | "process" | "thread" | "device" | "stack_id" | "file" | "line" | "start_ns" | "end_ns" | "nodes";
  syncs: "kind" | "start_ns" | "end_ns" | "stream" | "context" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  compiles: "name" | "start_ns" | "end_ns" | "cached" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  driver_calls: "kind" | "start_ns" | "end_ns" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  samples: "start_ns" | "end_ns" | "cpu_ns" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  context_events: "time_ns" | "kind" | "context" | "peer" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  ranges: "name" | "start_ns" | "end_ns" | "kind" | "id" | "cell_id" | "process" | "thread" | "device" | "stack_id" | "file" | "line";
  stacks: "id" | "parent" | "file" | "line" | "function" | "site";
  blocks: "source" | "allocated" | "freed" | "bytes" | "offset";
  segments: "source" | "allocated" | "freed" | "bytes" | "offset";
  waits: "start_ns" | "end_ns" | "frame" | "row" | "waited_frame" | "waited_row";
  time: "start_ns" | "end_ns" | "part" | "stack_id" | "duration_ns" | "host_ns";
  uses: "time_ns" | "kind" | "row" | "block" | "argument" | "stack_id";
  unfollowed: "gpu" | "rows" | "bytes";
}

/** A smaller block may have had uses that are not recorded. */
export const SMALLEST_OPERAND = 65536;

export const SOURCE_NAMES: Partial<Record<string, string>> = {
  cupy: "GPU recording",
  numpy: "NumPy recording",
  snapshot: "PyTorch memory snapshot",
  kineto: "PyTorch profiler trace",
  merged: "Merged recordings",
};

/** The columns that place a frame's rows in time, earliest first. */
export const TIMES: Partial<Record<string, string[]>> = {
  allocator: ["time_ns"],
  ooms: ["time_ns"],
  launches: ["launch_ns", "start_ns", "end_ns"],
  copies: ["launch_ns", "start_ns", "end_ns"],
  graph_launches: ["launch_ns", "return_ns"],
  syncs: ["start_ns", "end_ns"],
  compiles: ["start_ns", "end_ns"],
  driver_calls: ["start_ns", "end_ns"],
  samples: ["start_ns", "end_ns"],
  assertions: ["time_ns"],
  faults: ["time_ns"],
  checks: ["time_ns"],
  context_events: ["time_ns"],
  ranges: ["start_ns", "end_ns"],
};
