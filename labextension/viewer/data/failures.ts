/** Assertions, faults, failed checks and refused allocations, placed on the time axis. */

import type { Failure } from "./rows.ts";
import type { Item, Span, Trace } from "./trace.ts";

export const FAILURE_FRAMES = ["assertions", "faults", "checks", "ooms"] as const;
export type FailureFrame = (typeof FAILURE_FRAMES)[number];

export function isFailure(frame: string): frame is FailureFrame {
  return (FAILURE_FRAMES as readonly string[]).includes(frame);
}

function generationOf(failure: Failure & { caller?: number }): number | undefined {
  return failure.caller ?? failure.generation;
}

/** Finds the launches that failures name. They are few, so only theirs are remembered. */
export class Culprits {
  readonly #trace: Trace;
  readonly #rows = new Map<number, number[]>();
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

  /** When the guilty launch ran, or else when the failure was noticed. */
  spanOf(failure: Failure): Span {
    const launches = this.#trace.frame("launches");
    const row = this.launchOf(failure)?.row ?? -1;
    const [start, end] = [launches.value("start_ns", row), launches.value("end_ns", row)];
    const noticed = failure.time_ns ?? this.#trace.extent[1];
    return [start ?? noticed, end ?? start ?? noticed];
  }
}
