/** Assertions, faults, failed checks and refused allocations, placed on the time axis. */

import type { Check, Failure } from "./rows.ts";
import type { Item, Span, Trace } from "./trace.ts";

export const FAILURE_FRAMES = ["assertions", "faults", "checks", "ooms"] as const;
export type FailureFrame = (typeof FAILURE_FRAMES)[number];

export function isFailure(frame: string): frame is FailureFrame {
  return (FAILURE_FRAMES as readonly string[]).includes(frame);
}

function generationOf(failure: Failure & { caller?: number }): number | undefined {
  return failure.caller ?? failure.generation;
}

/** The two launches or copies that nothing ordered, as far as the trace has them. */
export interface Race {
  first?: Item;
  second?: Item;
}

/** Finds the launches that failures name. They are few, so only theirs are remembered. */
export class Culprits {
  readonly #trace: Trace;
  readonly #rows = new Map<number, number[]>();
  readonly #races = new Map<Check, { version: number; sides: Race }>();
  #scanned = 0;

  constructor(trace: Trace) {
    this.#trace = trace;
  }

  update(): void {
    for (const frame of FAILURE_FRAMES) {
      for (const failure of this.#trace.rows[frame]) {
        const generation = generationOf(failure);
        if (generation === undefined || this.#rows.has(generation)) continue;
        this.#rows.set(generation, []);
        this.#scanned = 0;
      }
    }
    if (!this.#rows.size) return;
    const launches = this.#trace.frame("launches");
    const generations = launches.wide("generation");
    for (let row = this.#scanned; row < launches.length; row++) {
      const rows = this.#rows.get(generations[row]);
      if (rows && !rows.includes(row)) rows.push(row);
    }
    this.#scanned = launches.length;
  }

  launchOf(failure: Failure): Item | undefined {
    const launches = this.#trace.frame("launches");
    const row = this.#rows
      .get(generationOf(failure) ?? -1)
      ?.find(
        (row) => (failure.process ?? -1) === launches.small("process")[row] || !failure.process,
      );
    return row === undefined ? undefined : { frame: "launches", row };
  }

  raceOf(check: Check): Race | undefined {
    if (check.kind !== "stream_race") return undefined;
    const { version } = this.#trace;
    const known = this.#races.get(check);
    if (known?.version === version || (known?.sides.first && known.sides.second))
      return known.sides;
    this.update();
    const noticed = check.time_ns ?? Number.NaN;
    const second =
      this.launchOf(check) ??
      this.#nearestCall(check, check.stack_id, noticed, (stream) => stream === check.stream);
    const queued =
      (second && this.#trace.frame(second.frame).value("launch_ns", second.row)) ?? noticed;
    const isRival = (stream: number, time: number) => stream !== check.stream && time <= queued;
    const sides = {
      first: this.#nearestCall(check, check.related_stack_id, queued, isRival),
      second,
    };
    this.#races.set(check, { version, sides });
    return sides;
  }

  /** When the guilty launch ran, or else when the failure was noticed. */
  spanOf(failure: Failure): Span {
    const guilty = this.raceOf(failure)?.second ?? this.launchOf(failure);
    const noticed = failure.time_ns ?? this.#trace.extent[1];
    return this.ran(guilty) ?? [noticed, noticed];
  }

  /** With the other side of a race. */
  wholeSpanOf(failure: Failure): Span {
    const own = this.spanOf(failure);
    const other = this.ran(this.raceOf(failure)?.first) ?? own;
    return [Math.min(own[0], other[0]), Math.max(own[1], other[1])];
  }

  ran(work: Item | undefined): Span | undefined {
    if (!work) return undefined;
    const frame = this.#trace.frame(work.frame);
    const [start, end] = [frame.value("start_ns", work.row), frame.value("end_ns", work.row)];
    return start === undefined ? undefined : [start, end ?? start];
  }

  /** Of the launches and copies from a stack, the one that was queued closest to a time. */
  #nearestCall(
    { process }: Check,
    stack: number | undefined,
    time: number,
    fits: (stream: number, queued: number) => boolean,
  ): Item | undefined {
    let [nearest, least]: [Item | undefined, number] = [undefined, Number.POSITIVE_INFINITY];
    for (const name of ["launches", "copies"] as const) {
      const frame = this.#trace.frame(name);
      const [stacks, processes] = [frame.small("stack_id"), frame.small("process")];
      const [streams, queued] = [frame.wide("stream"), frame.wide("launch_ns")];
      for (let row = 0; row < frame.length; row++) {
        if (stacks[row] !== stack || (process && processes[row] !== process)) continue;
        const distance = Math.abs(queued[row] - time);
        if (distance < least && fits(streams[row], queued[row]))
          [nearest, least] = [{ frame: name, row }, distance];
      }
    }
    return nearest;
  }
}
