/** Which events a search by kernel or line matches. */

import { entry } from "./arrays.ts";
import type { Place } from "./places.ts";
import type { Trace } from "./trace.ts";
import type { Matcher } from "./track.ts";

const NAMED_BY: Partial<Record<string, string>> = {
  launches: "kernel",
  copies: "kind",
  syncs: "kind",
  compiles: "name",
  driver_calls: "kind",
  samples: "kind",
  ranges: "name",
  graph_launches: "name",
};

export class Search {
  readonly #trace: Trace;
  readonly #query: string;
  /** Set by a query such as `train.py:40` or `line 40`, which must not find line 400. */
  readonly #line?: number;
  readonly #file: string;
  /** A file's whole name finds no other: `data/utils.py` is not `metadata/utils.py`. */
  readonly #isWholeName: boolean;
  readonly #tests = new Map<string, (row: number) => boolean>();

  constructor(trace: Trace, query: string) {
    this.#trace = trace;
    this.#query = query.trim().toLowerCase();
    const numbered = /^(.*?)(?:\s*line\s+|:)(\d+)$/.exec(this.#query);
    this.#line = numbered ? Number(numbered[2]) : undefined;
    this.#file = numbered?.[1] ?? this.#query;
    this.#isWholeName = trace.places.names().some((name) => name.toLowerCase() === this.#file);
  }

  matchesText(text: string | undefined): boolean {
    return text?.toLowerCase().includes(this.#query) ?? false;
  }

  /** By its short name or its full one. */
  matchesKernel(kernel: string | undefined): boolean {
    return this.matchesText(kernel) || this.matchesText(this.#trace.kernelName(kernel));
  }

  matchesPlace(place: Place | undefined): boolean {
    if (!place) return false;
    const name = place.name.toLowerCase();
    const isInFile = this.#isWholeName ? name === this.#file : name.includes(this.#file);
    const isAtLine = this.#line === undefined || place.line === this.#line;
    return (isInFile && isAtLine) || this.matchesText(place.source);
  }

  readonly matcher: Matcher = (name) => {
    const column = NAMED_BY[name];
    return column ? entry(this.#tests, name, () => this.#test(name, column)) : undefined;
  };

  /** How many kernel launches match. */
  launches(): number {
    const matches = this.matcher("launches");
    let count = 0;
    for (let row = this.#trace.frame("launches").length; row--; ) if (matches?.(row)) count++;
    return count;
  }

  #test(name: string, column: string): (row: number) => boolean {
    const { places } = this.#trace;
    const frame = this.#trace.frame(name);
    const [codes, lines] = [frame.small(column), places.column(frame)];
    const byLabel = Uint8Array.from([undefined, ...frame.labels(column)], (label) =>
      Number(this.matchesKernel(label) || this.matchesText(label?.replaceAll("_", " "))),
    );
    const byLine = Uint8Array.from({ length: places.count + 1 }, (_, slot) =>
      Number(this.matchesPlace(places.byId(slot - 1))),
    );
    return (row) => (byLabel[codes[row] + 1] | byLine[lines[row] + 1]) === 1;
  }
}
