/** Python's account of time, summed by stack for a selection. */

import { entry } from "./arrays.ts";
import type { Span, Trace } from "./trace.ts";

/** The account of the run, or the time of all the host's threads. */
export type Measure = "duration_ns" | "host_ns";

export interface StackTime {
  /** -1 if unknown. */
  stack: number;
  place: number;
  part: string;
  ns: number;
}

export function timeByStack(trace: Trace, measure: Measure, span: Span | null): StackTime[] {
  const totals = new Map<string, Map<number, StackTime>>();
  const add = (name: "time" | "samples", from: number) => {
    const frame = trace.frame<string>(name);
    if (from === frame.length) return;
    const [starts, ends] = [frame.wide("start_ns"), frame.wide("end_ns")];
    const [stacks, places] = [frame.small("stack_id"), trace.places.column(frame)];
    const amounts = name === "time" ? frame.wide(measure) : undefined;
    const parts = ["host", ...frame.labels("part")];
    const ofParts = parts.map((part) => entry(totals, part, () => new Map()));
    const codes = frame.has("part") ? frame.small("part") : undefined;
    for (let row = from; row < frame.length; row++) {
      const length = ends[row] - starts[row];
      const inside = span ? Math.min(ends[row], span[1]) - Math.max(starts[row], span[0]) : length;
      const amount = amounts ? amounts[row] : length;
      if (!(inside > 0 && amount > 0)) continue;
      const [stack, part] = [stacks[row], codes ? codes[row] + 1 : 0];
      let total = ofParts[part].get(stack);
      if (!total) {
        total = { stack, place: places[row], part: parts[part], ns: 0 };
        ofParts[part].set(stack, total);
      }
      // A row of a long trace stands for many, spread over its span.
      total.ns += amount * (inside / length);
    }
  };
  add("time", 0);
  if (measure === "host_ns") add("samples", trace.interpreted("samples"));
  return [...totals.values()].flatMap((ofPart) => [...ofPart.values()]);
}
