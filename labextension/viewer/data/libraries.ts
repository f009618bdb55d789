/** A space's memory, split into the arrays and the cache of each library, and what is not followed. */

import { countWhile } from "./arrays.ts";
import type { Space } from "./spaces.ts";
import { Steps } from "./steps.ts";
import type { Trace } from "./trace.ts";

export interface LibraryShare {
  used: number;
  cached: number;
}

interface Library {
  library: string;
  used: Steps;
  reserved: Steps;
}

export class Libraries {
  readonly #trace: Trace;
  readonly #space: Space;
  readonly #all = new Map<string, Library>();
  /** The rows of the frame `unfollowed` that are of this space's GPU. */
  readonly #unfollowed: [first: number, end: number];

  constructor(trace: Trace, space: Space) {
    this.#trace = trace;
    this.#space = space;
    const frame = trace.frame("unfollowed");
    const gpus = frame.wide("gpu");
    const own = trace.gpus.findIndex(
      ({ name }) => space.kind === "device" && name === space.gpu?.name,
    );
    const until = (gpu: number) => countWhile(frame.length, (row) => gpus[row] < gpu);
    this.#unfollowed = [until(own), until(own + 1)];
  }

  /** Those that hold or have held anything here, in the order of their names. */
  get shown(): Library[] {
    return [...this.#all.values()]
      .filter(({ used, reserved }) => used.highest || reserved.highest)
      .sort((a, b) => (a.library < b.library ? -1 : 1));
  }

  get hasUnfollowed(): boolean {
    return this.#unfollowed[0] < this.#unfollowed[1];
  }

  update(): this {
    const trace = this.#trace;
    for (const library of this.#space.libraries) {
      if (this.#all.has(library)) continue;
      const steps = (level: "block" | "segment") =>
        new Steps(trace, { ...this.#space, library }, level);
      this.#all.set(library, { library, used: steps("block"), reserved: steps("segment") });
    }
    for (const { used, reserved } of this.#all.values()) {
      used.update();
      reserved.update();
    }
    return this;
  }

  name({ library, used }: Library): string {
    const allocator = this.#trace.frame("allocator");
    const isTotals = used.changes > 0 && allocator.value("addr", used.rows[1]) === undefined;
    const name = this.#trace.libraryNames[library] ?? (library || "unknown library");
    return isTotals ? `${name} (totals only)` : name;
  }

  /** Once so many allocator rows have happened. A pixel's highest cache may be at other rows. */
  sharesAfter(rows: number, reservedRows = rows): LibraryShare[] {
    return this.shown.map((library) => {
      const used = library.used.totals[library.used.after(rows)];
      const reserved = library.reserved.totals[library.reserved.after(reservedRows)];
      return { used, cached: Math.max(reserved - used, 0) };
    });
  }

  /** The most that is not followed, from when `first` allocator rows have happened until `last`. */
  unfollowed(first: number, last = first): number {
    const frame = this.#trace.frame("unfollowed");
    const [[start, end], rows, sizes] = [this.#unfollowed, frame.wide("rows"), frame.wide("bytes")];
    let row = start + countWhile(end - start, (index) => rows[start + index] <= first);
    let most = row > start ? sizes[row - 1] : 0;
    for (; row < end && rows[row] <= last; row++) most = Math.max(most, sizes[row]);
    return most;
  }
}
