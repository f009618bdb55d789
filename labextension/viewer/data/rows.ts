/** The short frames, which travel as JSON. Unknown values are left out. */

export interface Info {
  source: string;
  title: string | null;
  start_ns?: number;
  end_ns?: number;
  /** Earlier events were dropped. */
  kept_from_ns?: number;
  complete: boolean;
  lacks: Partial<Record<string, string>>;
  notes: string[];
  lost_events: number;
  dropped_events: number;
  devices: { name?: string; total_bytes?: number }[];
  versions: Record<string, string>;
}

export type Summary = Record<
  | "launches"
  | "kernel_ns"
  | "copies"
  | "copy_bytes"
  | "busy_ns"
  | "peak_used_bytes"
  | "final_used_bytes"
  | "peak_reserved_bytes"
  | "peak_host_bytes"
  | "final_host_bytes",
  number | null
>;

/** Where in the user's code something happened. */
export interface Origin {
  stack_id?: number;
  file?: string;
  line?: number;
}

export interface Failure extends Origin {
  time_ns?: number;
  process?: number;
  device?: number;
  stream?: number;
  kernel?: string;
  generation?: number;
}

export interface Assertion extends Failure {
  assertion_msg?: string;
  filename?: string;
  function_name?: string;
  line_number?: number;
  caller?: number;
  block_id?: number[];
  thread_id?: number[];
  failed_threads?: number;
  trapped?: boolean;
  source?: string;
  source_line?: number;
  grid?: number[];
  grid_map?: number[];
  grid_map_columns?: number;
}

export interface Fault extends Failure {
  error?: string;
  certain?: boolean;
}

export interface Check extends Failure {
  kind?: string;
  severity?: string;
  message?: string;
  fix?: string;
}

export interface Oom extends Failure {
  bytes?: number;
  used_bytes?: number;
  reserved_bytes?: number;
  limit_bytes?: number;
  device_free_bytes?: number;
}

export interface Finding extends Origin {
  kind: string;
  severity: "error" | "warning" | "info";
  message: string;
  fix: string;
  bytes?: number;
  duration_ns?: number;
  occurrences?: number;
  start_ns?: number;
  end_ns?: number;
}

export interface Named {
  id: number;
  name?: string;
  process?: number;
}

export interface Holder extends Origin {
  kind?: string;
  path?: string;
  bytes?: number;
  fix?: string;
  detail?: string;
}

export interface LedgerPart {
  part: string;
  bytes?: number;
  device?: number;
  inferred?: boolean;
  detail?: string;
}

export interface Rows {
  findings: Finding[];
  assertions: Assertion[];
  faults: Fault[];
  checks: Check[];
  ooms: Oom[];
  streams: (Named & { kind?: string; priority?: number })[];
  contexts: (Named & { primary?: boolean })[];
  threads: Named[];
  processes: (Named & { host?: string; complete?: boolean; clock_error_ns?: number })[];
  sources: { file: string; line: number; text?: string }[];
  files: { file: string; label?: string; cell_id?: string }[];
  holders: Holder[];
  ledger: LedgerPart[];
}

export function noRows(): Rows {
  return {
    findings: [],
    assertions: [],
    faults: [],
    checks: [],
    ooms: [],
    streams: [],
    contexts: [],
    threads: [],
    processes: [],
    sources: [],
    files: [],
    holders: [],
    ledger: [],
  };
}
