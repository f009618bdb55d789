/** Where the viewer shows what a finding is about, and what it opens on. */

import type { Memory, Model } from "./data/model.ts";
import type { Finding } from "./data/rows.ts";
import { kindOf } from "./data/spaces.ts";
import type { Item, Span, Trace } from "./data/trace.ts";

/** These show a finding's evidence at the moment when that evidence ends. */
const MEMORY_TABS: Partial<Record<string, string[]>> = {
  leak: ["blocks"],
  temporaries: ["blocks"],
  stale_array: ["blocks"],
  oom_fragmentation: ["addresses", "blocks"],
  split_segment: ["addresses", "blocks"],
  stream_cache: ["addresses", "blocks"],
};
const KERNEL_TABS: Partial<Record<string, string[]>> = {
  small_grid: ["kernels"],
  slow_kernel: ["kernel lines", "kernels"],
};
const LINE_TABS = ["source", "lines"];

export interface Evidence {
  span?: Span;
  memory?: Memory;
  /** The best first. A trace may not have them all. */
  tabs: string[];
  /** As in `Picks`, for evidence that is the state of the memory. */
  moment?: number;
}

export function evidenceOf(model: Model, finding: Finding): Evidence {
  const [span, ofLine] = [spanOf(model, finding), lineTabs(model.trace, finding)];
  const [gpu, tabs] = [model.gpuOf(finding.owners ?? []), memoryTabs(finding)];
  if (!tabs) return { span, memory: gpu, tabs: [...(KERNEL_TABS[finding.kind] ?? []), ...ofLine] };
  const moment = model.trace.allocatorRowsUntil(span?.[1] ?? Number.POSITIVE_INFINITY);
  const memory = gpu ?? memoryAllocatedIn(model, finding, moment);
  // A request can be refused while no array is live.
  const hasBlocks = memory?.used.totals[memory.used.after(moment)];
  const filled = tabs.filter((tab) => hasBlocks || tab !== "blocks");
  return { span, memory, tabs: [...filled, ...ofLine], moment: filled.length ? moment : undefined };
}

function lineTabs({ places }: Trace, finding: Finding): string[] {
  const place = places.of(finding);
  if (!place) return [];
  // The source leaves out the remarks that need no fix.
  return place.source && finding.actionable !== false ? LINE_TABS : ["lines"];
}

function memoryTabs(finding: Finding): string[] | undefined {
  return MEMORY_TABS[finding.kind] ?? (isRefusal(finding) ? ["blocks"] : undefined);
}

function isRefusal({ kind }: Finding): boolean {
  return kind.startsWith("oom_");
}

/** A finding that names no GPU may be about the host's memory, or pinned memory. */
function memoryAllocatedIn(model: Model, finding: Finding, rows: number): Memory | undefined {
  const allocator = model.trace.frame("allocator");
  const stacks = allocator.small("stack_id");
  let row = rows - 1;
  while (row >= 0 && stacks[row] !== (finding.stack_id ?? -1)) row--;
  const own = row < 0 ? undefined : model.memory(kindOf(model.trace, allocator.text("pool", row)));
  return own ?? model.fullest;
}

/** The failed assertion or check with which a finding begins. */
export function failureOf({ rows }: Trace, { kind, start_ns }: Finding): Item | undefined {
  if (start_ns === undefined) return undefined;
  const row =
    kind === "assertion"
      ? rows.assertions.findIndex(({ time_ns }) => time_ns === start_ns)
      : rows.checks.findIndex((check) => check.time_ns === start_ns && check.kind === kind);
  return row < 0 ? undefined : { frame: kind === "assertion" ? "assertions" : "checks", row };
}

/** The span that a finding is about. A failure is noticed some time after its launch ran. */
export function spanOf({ trace, lanes }: Model, finding: Finding): Span | undefined {
  const { start_ns: start, end_ns: end = start } = finding;
  if (start === undefined || end === undefined || !trace.timed) return undefined;
  const first = failureOf(trace, finding);
  if (!first) return [start, end];
  const failures = first.frame === "checks" ? trace.rows.checks : trace.rows.assertions;
  const [began, ended] = lanes.culprits.wholeSpanOf(failures[first.row]);
  return [Math.min(began, start), end > start ? Math.max(end, ended) : ended];
}

/** What answers the trace's first question: its worst finding, or else where time or memory went. */
export function opening(model: Model): Omit<Evidence, "span"> {
  const { trace } = model;
  const worst = trace.rows.findings.find(({ severity }) => severity !== "info");
  const evidence = worst && evidenceOf(model, worst);
  return {
    tabs: [...(evidence?.tabs ?? []), ...tabsWithoutFinding(trace)],
    memory: worst && memoryTabs(worst) ? evidence?.memory : undefined,
    // Any other finding is best seen at the peak.
    moment: worst && isRefusal(worst) ? evidence?.moment : undefined,
  };
}

function tabsWithoutFinding({ headline }: Trace): string[] {
  if (!headline) return ["blocks", ...LINE_TABS];
  const { between_cells: _, kernel = 0, ...others } = headline.parts;
  const isInKernels = kernel > Object.values(others).reduce((sum, ns) => sum + ns, 0);
  return isInKernels ? ["kernel lines", "kernels"] : [...LINE_TABS, "kernels"];
}
