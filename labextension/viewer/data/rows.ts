/** The short frames, which travel as JSON. Unknown values are left out. */

import { ROW_FRAMES, type RowOf } from "./schema.generated.ts";

export interface Info {
  source: string;
  title: string | null;
  start_ns?: number;
  end_ns?: number;
  /** Earlier events were dropped. */
  kept_from_ns?: number;
  lacks: Partial<Record<string, string>>;
  caveats: { kind: string; sentence: string }[];
  dropped_events: number;
  devices: { name?: string; total_bytes?: number }[];
  versions: Record<string, string>;
}

/** Python's summary. The browser cannot add a live batch to the figures that are listed here. */
export type Summary = KeyFigures &
  Record<
    "busy_share" | "duration_ns" | "peak_unfollowed_bytes" | "final_unfollowed_bytes",
    number | null
  >;

export type KeyFigures = Record<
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
export type Origin = Pick<Assertion, "stack_id" | "file" | "line">;

export type Assertion = RowOf["assertions"];
export type Fault = RowOf["faults"];
export type Check = RowOf["checks"];
export type Oom = RowOf["ooms"];
export type LedgerPart = RowOf["ledger"];
export type Failure = Omit<Fault, "error" | "certain">;
export type Named = RowOf["threads"];

/** A process and its number for a device, which is -1 if unknown. */
export type Owner = readonly [process: number, device: number];

export interface Gpu {
  name: string;
  owners: Owner[];
  /** Only where the trace has several GPUs. */
  figures:
    | (Record<
        "peak_used_bytes" | "peak_reserved_bytes" | "peak_unfollowed_bytes" | "busy_share",
        number | null
      > & { failure: string | null })
    | null;
}

export interface Finding extends Origin {
  owners?: Owner[];
  device?: number;
  kind: string;
  severity: "error" | "warning" | "info";
  message: string;
  fix: string;
  bytes?: number;
  duration_ns?: number;
  occurrences?: number;
  saves_ns?: number;
  saves_bytes?: number;
  /** False for a remark whose fix is to do nothing. */
  actionable?: boolean;
  start_ns?: number;
  end_ns?: number;
}

export type Rows = { [Name in keyof RowOf]: RowOf[Name][] } & { findings: Finding[] };

export function noRows(): Rows {
  return Object.fromEntries([...ROW_FRAMES, "findings"].map((name) => [name, []])) as never;
}
