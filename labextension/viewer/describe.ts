/** An event in words, for its tooltip and for the details under the lanes. */

import { Lifetimes } from "./data/blocks.ts";
import { type FailureFrame, isFailure } from "./data/failures.ts";
import type { Frame } from "./data/frame.ts";
import { assertionSite, streamName } from "./data/lanes.ts";
import type { Model } from "./data/model.ts";
import { originOf } from "./data/places.ts";
import type { Assertion, Check, Fault, Oom, Origin } from "./data/rows.ts";
import type { Item, Span, Trace } from "./data/trace.ts";
import {
  address,
  bytes,
  count,
  duration,
  integer,
  kindTitle,
  moment,
  percent,
  words,
} from "./units.ts";

export type Fact = [label: string, value: string | undefined];

export interface Description {
  title: string;
  /** Python's sentences about a failed check. */
  message?: string;
  fix?: string;
  /** The first few go into the tooltip. */
  facts: Fact[];
  origin: Origin;
  span: Span;
}

const WAITS: Partial<Record<string, string>> = {
  device: "wait for the device",
  stream: "wait for a stream",
  event: "wait for an event",
  stream_wait_event: "stream told to wait for an event",
};

/** These name what the user called, which may be several kernels or a copy. */
const CHECKS_OF_OPERATIONS = ["nan", "wrapped_index", "host_race"];

export function titleOf(trace: Trace, { frame: name, row }: Item): string {
  if (isFailure(name)) return failureTitle(name, trace.rows[name][row]);
  const frame = trace.frame(name);
  const kind = frame.text("kind", row) ?? "unknown";
  switch (name) {
    case "launches":
      return trace.kernelName(frame.text("kernel", row)) ?? "unknown kernel";
    case "copies":
      return kind === "memset" ? kind : `copy ${kind === "unknown" ? "" : words(kind)}`.trim();
    case "syncs":
      return WAITS[kind] ?? "wait";
    case "compiles":
      return `${frame.value("cached", row) ? "load" : "compile"} ${trace.kernelName(frame.text("name", row)) ?? "a kernel"}`;
    case "driver_calls":
      return words(kind);
    case "samples": {
      const place = trace.places.of(originOf(frame, row));
      return place?.source ?? place?.label ?? "the host's code";
    }
    case "graph_launches":
      return "graph launch";
    case "context_events":
      return `context ${words(kind)}`;
    default:
      return frame.text("name", row) ?? "range";
  }
}

export function describe(model: Model, item: Item): Description {
  const { trace } = model;
  if (item.frame === "blocks") return describeBlock(trace, item.row);
  const title = titleOf(trace, item);
  if (isFailure(item.frame)) {
    const failure: Check = trace.rows[item.frame][item.row];
    const { message, fix } = failure;
    const span = model.lanes.culprits.wholeSpanOf(failure);
    return { title, message, fix, facts: failureFacts(trace, failure), origin: failure, span };
  }
  const frame = trace.frame(item.frame);
  const value = (name: string) => frame.value(name, item.row);
  const start = value("start_ns") ?? value("launch_ns") ?? value("time_ns") ?? 0;
  const end = value("end_ns") ?? (item.frame === "ranges" ? trace.extent[1] : start);
  const facts = eventFacts(trace, frame, item);
  return { title, facts, origin: originOf(frame, item.row), span: [start, end] };
}

function describeBlock(trace: Trace, row: number): Description {
  const block = new Lifetimes(trace, "blocks").block(row);
  const when = (time: number) => moment(time, Math.max(time / 1000, 1), trace.timed);
  const facts: Fact[] = [
    ["Size", bytes(block.bytes)],
    ["Made at", trace.places.byId(block.place)?.label],
    ["Allocated", shown(block.allocated, when)],
    ["Freed", shown(block.freed, when) ?? "not in this trace"],
    ["Pool", block.pool],
    ["Address", shown(block.addr, address)],
  ];
  const span: Span = [block.allocated ?? trace.extent[0], block.freed ?? trace.extent[1]];
  return { title: block.contents ?? "block", facts, origin: { stack_id: block.stack }, span };
}

function shown<T>(value: T | undefined, format: (value: T) => string): string | undefined {
  return value === undefined ? undefined : format(value);
}

function eventFacts(trace: Trace, frame: Frame, { frame: name, row }: Item): Fact[] {
  const value = (column: string) => frame.value(column, row);
  const between = (first: string, second: string) => {
    const length = (value(second) ?? Number.NaN) - (value(first) ?? Number.NaN);
    return Number.isNaN(length) ? undefined : Math.max(length, 0);
  };
  const took = between("start_ns", "end_ns");
  const size = value("bytes");
  const onGpu = frame.has("launch_ns");
  const unfinished = name === "ranges" ? "still open" : onGpu ? "unknown" : undefined;
  const process = frame.small("process")[row];
  const [source, target] = [value("source_device"), value("target_device")];
  return [
    [onGpu ? "GPU time" : "Duration", shown(took, duration) ?? unfinished],
    [
      "On a CPU",
      took ? shown(value("cpu_ns"), (ns) => percent(Math.min(ns / took, 1))) : undefined,
    ],
    ["Size", shown(size, bytes)],
    ["In the queue", shown(between("launch_ns", "start_ns"), duration)],
    ["Stream", shown(value("stream"), (id) => streamName(trace, id, process))],
    ["Host in the call", shown(between("launch_ns", "return_ns"), duration)],
    ["Rate", size && took ? `${bytes((size / took) * 1e9)}/s` : undefined],
    ["Host memory", value("pageable") ? "pageable" : undefined],
    [
      "Devices",
      source !== target && source !== undefined ? `${source} to ${target ?? "host"}` : undefined,
    ],
    ["Nodes", shown(value("nodes"), integer)],
    ["Context", name === "context_events" ? shown(value("context"), String) : undefined],
    ["Peer", shown(value("peer"), String)],
  ];
}

/** Facts from columns that are worth decoding only once the user asks. */
export function furtherFacts(trace: Trace, { frame: name, row }: Item): Fact[] {
  if (isFailure(name) || name === "blocks") return [];
  const frame = trace.frame(name);
  const value = (column: string) => frame.value(column, row);
  const shape = (prefix: string) =>
    shown(value(`${prefix}_x`), () =>
      [..."xyz"].map((axis) => integer(value(`${prefix}_${axis}`) ?? 1)).join(" × "),
    );
  const process = frame.small("process")[row];
  return [
    ["Grid", shape("grid")],
    ["Block", shape("block")],
    ["Registers", shown(value("registers"), integer)],
    ["Shared memory", shown(value("shared_bytes") || undefined, bytes)],
    ["Generation", shown(value("generation"), String)],
    ["Graph", shown(value("graph") || undefined, String)],
    [
      "Thread",
      shown(value("thread"), (id) => trace.named("threads", id, process)?.name ?? `${id}`),
    ],
  ];
}

/** The full name of an event's kernel, where the views show a shorter one. */
export function fullName(trace: Trace, { frame, row }: Item): string | undefined {
  let kernel: string | undefined;
  if (frame === "launches") kernel = trace.frame(frame).text("kernel", row);
  else if (isFailure(frame) && frame !== "ooms") kernel = trace.rows[frame][row].kernel;
  return trace.kernelName(kernel) === kernel ? undefined : kernel;
}

/** Other events that explain this one. */
export function related(model: Model, item: Item): [label: string, item: Item][] {
  const { trace } = model;
  if (isFailure(item.frame)) {
    const [{ culprits }, failure] = [model.lanes, trace.rows[item.frame][item.row]];
    const race = culprits.raceOf(failure);
    const named = race
      ? { "Queued first": race.first, "Queued second": race.second }
      : { Launch: culprits.launchOf(failure) };
    return Object.entries(named).flatMap(([label, work]) => (work ? [[label, work]] : []));
  }
  const waits = trace.frame("waits");
  const rows = waits.small("row");
  for (let wait = 0; wait < waits.length; wait++) {
    if (rows[wait] !== item.row || waits.text("frame", wait) !== item.frame) continue;
    const [frame, row] = [waits.text("waited_frame", wait), waits.small("waited_row")[wait]];
    const itself = frame === item.frame && row === item.row;
    return frame && !itself ? [["Waited for", { frame, row }]] : [];
  }
  return [];
}

function failureTitle(frame: FailureFrame, failure: Assertion & Fault & Check): string {
  switch (frame) {
    case "assertions":
      return `assert(${failure.assertion_msg ?? "…"}) failed`;
    case "faults":
      return `${failure.certain ? "cause" : "suspect"} of ${failure.error ?? "a fatal fault"}`;
    case "checks":
      return kindTitle(failure.kind ?? "check");
    case "ooms":
      return "out of memory";
  }
}

export function failureFacts(trace: Trace, failure: Assertion & Oom & Check): Fact[] {
  const isOfOperation = CHECKS_OF_OPERATIONS.includes(failure.kind ?? "");
  const index = (xyz: number[]) => `(${xyz.join(", ")})`;
  return [
    [isOfOperation ? "Operation" : "Kernel", trace.kernelName(failure.kernel)],
    ["Site", shown(failure.line_number, () => assertionSite(failure))],
    ["Failed", shown(failure.failed_threads, (threads) => count(threads, "thread"))],
    ["First block", shown(failure.block_id, index)],
    ["First thread", shown(failure.thread_id, index)],
    ["Size", shown(failure.bytes, bytes)],
    ["Used", shown(failure.used_bytes, bytes)],
    ["Reserved", shown(failure.reserved_bytes, bytes)],
    ["Pool limit", shown(failure.limit_bytes || undefined, bytes)],
    ["Free on the GPU", shown(failure.device_free_bytes, bytes)],
  ];
}
