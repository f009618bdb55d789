/** Each cell or file with what its lines cost. A line's own figures equal those of `by_line`. */

import { entry } from "./arrays.ts";
import { Lifetimes } from "./blocks.ts";
import type { Frame } from "./frame.ts";
import type { Memory } from "./model.ts";
import { timeByStack } from "./time.ts";
import { touching } from "./totals.ts";
import type { Span, Trace } from "./trace.ts";

export const FIGURES = ["host_ns", "gpu_ns", "peak_bytes"] as const;
export type Figure = (typeof FIGURES)[number];
export type Figures = Record<Figure, number>;

export interface LineCost {
  own: Figures;
  /** With that of the user's functions that it calls. */
  all: Figures;
}

export interface Costs {
  /** By file, and then by line. */
  files: Map<string, Map<number, LineCost>>;
  totals: Figures;
  /** What is at no line of the user's. */
  unplaced: Figures;
  /** When `peak_bytes` were held. */
  peakAt?: number;
}

const nothing = (): Figures => ({ host_ns: 0, gpu_ns: 0, peak_bytes: 0 });

export function costsOfLines(trace: Trace, span: Span | null, memory?: Memory): Costs {
  const costs: Costs = { files: new Map(), totals: nothing(), unplaced: nothing() };
  const { places } = trace;
  const lines = new Map<number, LineCost>();
  const lineOf = (id: number) =>
    entry(lines, id, () => {
      const { file = "", line = 0 } = places.byId(id) ?? {};
      const cost = { own: nothing(), all: nothing() };
      entry(costs.files, file, () => new Map()).set(line, cost);
      return cost;
    });
  const add = (figure: Figure, amount: number, stack: number, place?: number) => {
    const callers = places.callers(stack);
    const own = place ?? callers[0] ?? -1;
    costs.totals[figure] += amount;
    if (own < 0) costs.unplaced[figure] += amount;
    else lineOf(own).own[figure] += amount;
    // A line that is in its stack twice, as in a recursion, counts once.
    for (const id of new Set([own, ...callers])) if (id >= 0) lineOf(id).all[figure] += amount;
  };

  for (const { stack, place, ns } of timeByStack(trace, "host_ns", span)) {
    add("host_ns", ns, stack, place);
  }
  for (const name of ["launches", "copies"]) {
    const [ofStacks, ofPlaces] = gpuTime(trace, trace.frame(name), span);
    ofStacks.forEach((ns, stack) => {
      add("gpu_ns", ns, stack);
    });
    ofPlaces.forEach((ns, slot) => {
      add("gpu_ns", ns, -1, slot - 1);
    });
  }
  if (memory?.used.highest) {
    const step = peakWithin(trace, memory, span);
    costs.peakAt = Math.max(memory.used.timeOf(step), span?.[0] ?? Number.NEGATIVE_INFINITY);
    const blocks = new Lifetimes(trace, "blocks");
    for (const block of blocks.liveAfter(memory.used.rowsAt(step), memory.space)) {
      add("peak_bytes", block.bytes, block.stack ?? -1, block.place);
    }
  }
  return costs;
}

/** By stack, and for work that has none, by its place's id plus one. */
function gpuTime(trace: Trace, work: Frame, span: Span | null): [number[], number[]] {
  const [starts, ends] = [work.wide("start_ns"), work.wide("end_ns")];
  const [stacks, inSpan] = [work.small("stack_id"), touching(work, span)];
  const places = work.has("file") ? trace.places.column(work) : undefined;
  const [ofStacks, ofPlaces]: number[][] = [[], []];
  for (let row = 0; row < work.length; row++) {
    if (!inSpan(row)) continue;
    const sums = stacks[row] < 0 ? ofPlaces : ofStacks;
    const key = stacks[row] < 0 ? (places?.[row] ?? -1) + 1 : stacks[row];
    sums[key] = (sums[key] ?? 0) + (ends[row] - starts[row] || 0);
  }
  return [ofStacks, ofPlaces];
}

/** Among the steps whose blocks Python has paired. */
function peakWithin(trace: Trace, { used }: Memory, span: Span | null): number {
  const paired = used.after(trace.interpreted("allocator"));
  if (!span && used.peak <= paired) return used.peak;
  const last = Math.min(span ? used.at(span[1]) : paired, paired);
  let peak = Math.min(span ? used.at(span[0] - 1) : 0, last);
  for (let step = peak; step <= last; step++)
    if (used.totals[step] > used.totals[peak]) peak = step;
  return peak;
}

export interface Text {
  /** By line number. It has holes if only the lines that ran are known. */
  lines: (string | undefined)[];
  isWhole: boolean;
}

export function textOf(trace: Trace, file: string): Text {
  const { texts, sources, files } = trace.rows;
  const recorded: Text["lines"] = [];
  for (const row of sources) if (row.file === file) recorded[row.line ?? 0] = row.text;
  const text = texts.findLast((row) => row.file === file)?.text;
  if (text === undefined) return { lines: recorded, isWhole: false };
  const lines = [undefined, ...text.trimEnd().split("\n")];
  // A file may have been edited and loaded again. A cell's magics run as other text.
  const isSame = recorded.every((line = "", number) => lines[number]?.startsWith(line));
  const isWhole = isSame || files.some((row) => row.file === file);
  return { lines: isWhole ? lines : recorded, isWhole };
}

/** Up to this many lines are shown whole. */
const SHORT = 30;
const CONTEXT = 2;
/** A fold takes a line itself. */
const FEWEST_FOLDED = 4;

export interface Stretch {
  first: number;
  last: number;
  kind: "shown" | "folded" | "unknown";
}

/** A long text opens around the lines that matter, with the blocks that they are in. */
export function stretchesOf({ lines, isWhole }: Text, notable: number[]): Stretch[] {
  const shown = new Set(notable);
  for (const number of isWhole ? notable : []) {
    for (let near = -CONTEXT; near <= CONTEXT; near++) shown.add(number + near);
    for (let above = number, depth = indent(lines[number]); above > 0 && depth > 0; above--) {
      if (indent(lines[above]) >= depth) continue;
      depth = indent(lines[above]);
      shown.add(above);
    }
  }
  const stretches: Stretch[] = [];
  for (let number = 1; number < lines.length; number++) {
    const isShown = !isWhole || lines.length <= SHORT || shown.has(number);
    const kind = lines[number] === undefined ? "unknown" : isShown ? "shown" : "folded";
    const open = stretches.at(-1);
    if (open?.kind === kind) open.last = number;
    else stretches.push({ first: number, last: number, kind });
  }
  for (const each of stretches) {
    if (each.kind === "folded" && each.last - each.first + 1 < FEWEST_FOLDED) each.kind = "shown";
  }
  return stretches;
}

/** Blank lines, comments and closing brackets begin no block. */
function indent(line = ""): number {
  return /^\s*($|[#)\]}])/.test(line) ? Number.POSITIVE_INFINITY : line.search(/\S/);
}
