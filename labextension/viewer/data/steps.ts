/** A running total of bytes, and its reduction to a high and a low for each pixel. */

import { countWhile, withRoom } from "./arrays.ts";
import { membership, type Space } from "./spaces.ts";
import type { Span, Trace } from "./trace.ts";

const SIGNS = {
  block: { alloc: 1, free_completed: -1 },
  segment: { segment_alloc: 1, segment_map: 1, segment_free: -1, segment_unmap: -1 },
} satisfies Record<string, Record<string, number>>;

/** The highest and the lowest step of every so many are kept, so that zooming out stays quick. */
const CHUNK = 64;

export interface Envelope {
  /** The step at which each pixel is highest. */
  peaks: Int32Array;
  highs: Float64Array;
  lows: Float64Array;
}

/** Pointing this close to a spike counts, as it may be a single pixel wide. */
const SPIKE_PIXELS = 3;

/** The pixel of a spike beside `x`, or else `x`. A spike falls away on both sides. */
export function spikeNear({ highs }: Envelope, x: number): number {
  const at = (pixel: number) => highs[Math.min(Math.max(pixel, 0), highs.length - 1)];
  let best = x;
  for (let near = x - SPIKE_PIXELS; near <= x + SPIKE_PIXELS; near++) {
    const isSpike = highs[near] > Math.max(at(near - 2), at(near + 2));
    if (isSpike && highs[near] > highs[best]) best = near;
  }
  return best;
}

/** Step 0 is the start. Step n is the state after the nth change. */
export class Steps {
  changes = 0;
  peak = 0;
  totals = new Float64Array(1);
  /** The allocator row that made each step. */
  rows = Int32Array.of(-1);
  readonly #trace: Trace;
  readonly #space: Space;
  readonly #level: keyof typeof SIGNS;
  readonly #highest: number[] = [];
  readonly #lowest: number[] = [];
  readonly #scanned = { baseline: 0, allocator: 0 };

  constructor(trace: Trace, space: Space, level: keyof typeof SIGNS) {
    this.#trace = trace;
    this.#space = space;
    this.#level = level;
  }

  get highest(): number {
    return this.totals[this.peak];
  }

  get latest(): number {
    return this.totals[this.changes];
  }

  update(): this {
    this.#addBaseline();
    const allocator = this.#trace.frame("allocator");
    const from = this.#scanned.allocator;
    this.#scanned.allocator = allocator.length;
    const known: Partial<Record<string, number>> = SIGNS[this.#level];
    const signs = Int8Array.from(["", ...allocator.labels("action")], (name) => known[name] ?? 0);
    const [actions, sizes] = [allocator.small("action"), allocator.wide("bytes")];
    const belongs = membership(this.#trace, this.#space, "allocator");
    // Pages that are never written cost nothing, so this makes room for every row at once.
    const room = this.changes + 1 + allocator.length - from;
    const [totals, rows] = [withRoom(this.totals, room), withRoom(this.rows, room)];
    let { changes, peak } = this;
    for (let row = from; row < allocator.length; row++) {
      const sign = signs[actions[row] + 1];
      if (sign === 0 || !belongs(row)) continue;
      totals[changes + 1] = totals[changes] + sign * (sizes[row] || 0);
      rows[++changes] = row;
      if (totals[changes] > totals[peak]) peak = changes;
    }
    Object.assign(this, { totals, rows, changes, peak });
    this.#summarise();
    return this;
  }

  timeOf(step: number): number {
    const times = this.#trace.frame("allocator").wide("time_ns");
    return step ? times[this.rows[step]] : this.#trace.extent[0];
  }

  /** The step that holds at a moment. */
  at(time: number): number {
    const times = this.#trace.frame("allocator").wide("time_ns");
    return countWhile(this.changes, (index) => times[this.rows[index + 1]] <= time);
  }

  /** How many allocator rows have happened at a step. */
  rowsAt(step: number): number {
    return this.rows[step] + 1;
  }

  get rowsAtPeak(): number {
    return this.rowsAt(this.peak);
  }

  /** The step that holds once so many allocator rows have happened. */
  after(rows: number): number {
    return countWhile(this.changes, (index) => this.rows[index + 1] < rows);
  }

  reduce([from, to]: Span, width: number): Envelope {
    const { totals } = this;
    const [peaks, highs, lows] = [
      new Int32Array(width),
      new Float64Array(width),
      new Float64Array(width),
    ];
    let step = this.at(from);
    for (let x = 0; x < width; x++) {
      const last = this.at(from + ((x + 1) * (to - from)) / width);
      let peak = step;
      let high = totals[step];
      let low = high;
      while (step < last) {
        const whole = step % CHUNK === 0 && step + CHUNK <= last;
        const top = whole ? this.#highest[step / CHUNK] : step + 1;
        const bottom = whole ? this.#lowest[step / CHUNK] : top;
        if (totals[top] > high) {
          high = totals[top];
          peak = top;
        }
        if (totals[bottom] < low) low = totals[bottom];
        step += whole ? CHUNK : 1;
      }
      peaks[x] = peak;
      highs[x] = high;
      lows[x] = low;
    }
    return { peaks, highs, lows };
  }

  #summarise(): void {
    const { totals, changes } = this;
    for (let before = this.#highest.length * CHUNK; before + CHUNK <= changes; before += CHUNK) {
      let top = before + 1;
      let bottom = top;
      for (let step = top + 1; step <= before + CHUNK; step++) {
        if (totals[step] > totals[top]) top = step;
        else if (totals[step] < totals[bottom]) bottom = step;
      }
      this.#highest.push(top);
      this.#lowest.push(bottom);
    }
  }

  #addBaseline(): void {
    const baseline = this.#trace.frame("baseline");
    const belongs = membership(this.#trace, this.#space, "baseline");
    const level = baseline.labels("level").indexOf(this.#level);
    const [levels, sizes] = [baseline.small("level"), baseline.wide("bytes")];
    let added = 0;
    for (let row = this.#scanned.baseline; row < baseline.length; row++) {
      if (levels[row] === level && belongs(row)) added += sizes[row] || 0;
    }
    this.#scanned.baseline = baseline.length;
    if (added) for (let step = 0; step <= this.changes; step++) this.totals[step] += added;
  }
}
