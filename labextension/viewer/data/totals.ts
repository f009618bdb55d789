/** Sums by kernel and by line. They equal `by_kernel` and `by_line` of `trace.between(...)`. */

import { Lifetimes } from "./blocks.ts";
import type { Frame } from "./frame.ts";
import type { Model } from "./model.ts";
import { timeByStack } from "./time.ts";
import type { Item, Span, Trace } from "./trace.ts";

export interface KernelTotal {
  kernel: string;
  launches: number;
  /** Of those whose times are known. */
  timed: number;
  gpuNs: number;
  maxNs: number;
  longest: Item;
}

export interface LineTotal {
  place: number;
  launches: number;
  gpuNs: number;
  copyBytes: number;
  hostNs: number;
  waitNs: number;
  compileNs: number;
  allocatedBytes: number;
}

/** A test for rows that touch a span. Work that never ran counts where it was launched. */
export function touching(frame: Frame, span: Span | null, start = "start_ns", end = "end_ns") {
  if (!span) return () => true;
  const [from, to] = span;
  const [starts, ends] = [frame.wide(start), frame.wide(end)];
  const launched = frame.has("launch_ns") ? frame.wide("launch_ns") : starts;
  return (row: number) => {
    const begins = Number.isNaN(starts[row]) ? launched[row] : starts[row];
    return begins <= to && (ends[row] >= from || begins >= from);
  };
}

export function byKernel(trace: Trace, span: Span | null): KernelTotal[] {
  const launches = trace.frame("launches");
  const [starts, ends] = [launches.wide("start_ns"), launches.wide("end_ns")];
  const kernels = launches.small("kernel");
  const totals = ["unknown kernel", ...launches.labels("kernel")].map((kernel) => {
    const longest = { frame: "launches", row: 0 };
    return { kernel, launches: 0, timed: 0, gpuNs: 0, maxNs: 0, longest };
  });
  const inSpan = touching(launches, span);
  for (let row = 0; row < launches.length; row++) {
    if (!inSpan(row)) continue;
    const total = totals[kernels[row] + 1];
    if (total.launches++ === 0) total.longest.row = row;
    const duration = ends[row] - starts[row];
    if (Number.isNaN(duration)) continue;
    total.timed++;
    total.gpuNs += duration;
    if (duration > total.maxNs) {
      total.maxNs = duration;
      total.longest.row = row;
    }
  }
  return totals.filter((total) => total.launches);
}

/** The `peak_bytes` of each place. Nothing while Python has yet to pair the blocks at the peak. */
export function bytesAtPeak(model: Model): Map<number, number> | undefined {
  const { trace } = model;
  const memory = model.fullest;
  const rows = memory?.used.rowsAtPeak ?? 0;
  if (!memory || rows > trace.interpreted("allocator") || trace.info.dropped_events)
    return undefined;
  const sizes = new Map<number, number>();
  for (const [place, bytes] of new Lifetimes(trace, "blocks").bytesByPlace(rows, memory.space)) {
    sizes.set(Math.max(place, -1), (sizes.get(Math.max(place, -1)) ?? 0) + bytes);
  }
  return sizes;
}

export function byLine(trace: Trace, span: Span | null): LineTotal[] {
  const totals: LineTotal[] = [];
  const totalOf = (place: number) => {
    totals[place + 1] ??= {
      place,
      launches: 0,
      gpuNs: 0,
      copyBytes: 0,
      hostNs: 0,
      waitNs: 0,
      compileNs: 0,
      allocatedBytes: 0,
    };
    return totals[place + 1];
  };
  const sum = (name: string, add: (total: LineTotal, duration: number, row: number) => void) => {
    const frame = trace.frame(name);
    const [starts, ends] = [frame.wide("start_ns"), frame.wide("end_ns")];
    const [places, inSpan] = [trace.places.column(frame), touching(frame, span)];
    for (let row = 0; row < frame.length; row++) {
      if (inSpan(row)) add(totalOf(places[row]), ends[row] - starts[row] || 0, row);
    }
  };

  sum("launches", (total, duration) => {
    total.launches++;
    total.gpuNs += duration;
  });
  const copies = trace.frame("copies");
  sum("copies", (total, duration, row) => {
    total.gpuNs += duration;
    if (copies.text("kind", row) !== "memset") total.copyBytes += copies.value("bytes", row) ?? 0;
  });
  sum("compiles", (total, duration) => {
    total.compileNs += duration;
  });
  const syncs = trace.frame("syncs");
  sum("syncs", (total, duration, row) => {
    if (syncs.text("kind", row) !== "stream_wait_event") total.waitNs += duration;
  });

  for (const { place, ns } of timeByStack(trace, "host_ns", span)) totalOf(place).hostNs += ns;

  // Python decides which copies held up the host.
  const waits = trace.frame("waits");
  const [copyPlaces, copyInSpan] = [trace.places.column(copies), touching(copies, span)];
  for (let wait = 0; wait < waits.length; wait++) {
    const row = waits.small("row")[wait];
    if (waits.text("frame", wait) !== "copies" || !copyInSpan(row)) continue;
    totalOf(copyPlaces[row]).waitNs +=
      copies.wide("return_ns")[row] - copies.wide("launch_ns")[row];
  }

  const allocator = trace.frame("allocator");
  const alloc = allocator.labels("action").indexOf("alloc");
  const [actions, sizes] = [allocator.small("action"), allocator.wide("bytes")];
  const [places, inSpan] = [
    trace.places.column(allocator),
    touching(allocator, span, "time_ns", "time_ns"),
  ];
  for (let row = 0; row < allocator.length; row++) {
    if (actions[row] === alloc && inSpan(row))
      totalOf(places[row]).allocatedBytes += sizes[row] || 0;
  }
  return totals.filter(Boolean);
}
