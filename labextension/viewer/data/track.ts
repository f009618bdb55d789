/** Spans of one kind in order of their starts, and their reduction to one winner a pixel. */

import { countWhile, entry, withRoom } from "./arrays.ts";
import type { Item, Span } from "./trace.ts";

/** `call` is the moment at which the host asked for some work. */
export type Role = "work" | "call" | "wait" | "range" | "failure" | "sample";

/** Which rows of a frame a search matches, or undefined if the frame has none to match. */
export type Matcher = (frame: string) => Test | undefined;

const RANK: Record<Role, number> = { sample: -2, call: 2, work: 2, range: 2, wait: 2, failure: 16 };
const MATCH_RANK = 4;
const FAILURE_PIXELS = 5;
const CHUNK = 32;
/** A call is only a moment, so it counts as this long, and all calls as under half of a pixel. */
const CALL_NS = 5000;
const CALLS_SHARE = 0.49;
/** Overlapping spans cover a pixel many times over, which must not lift them a whole rank. */
const MOST_COVER = 1.99;

type Test = (row: number) => boolean;

/** Stands in for CHUNK spans in a row, wherever they all lie within one pixel. */
class Chunks {
  /** The longest span of each, or the longest that matches. */
  readonly winners: number[] = [];
  readonly busy: number[] = [];
  readonly ends: number[] = [];
  readonly matches?: Test;

  constructor(matches?: Test) {
    this.matches = matches;
  }

  /** Catches up with the first `length` rows. */
  update(rows: Int32Array, length: number, starts: Float64Array, ends: Float64Array): this {
    for (let first = this.winners.length * CHUNK; first + CHUNK <= length; first += CHUNK) {
      let [winner, longest, matched, busy, reach] = [0, -1, false, 0, Number.NEGATIVE_INFINITY];
      for (let i = first; i < first + CHUNK; i++) {
        const row = rows[i];
        const took = ends[row] > starts[row] ? ends[row] - starts[row] : 0;
        const match = this.matches?.(row) ?? false;
        if (match === matched ? took > longest : match) {
          winner = row;
          longest = took;
          matched = match;
        }
        busy += took;
        reach = Math.max(reach, starts[row] + took);
      }
      this.winners.push(winner);
      this.busy.push(busy);
      this.ends.push(reach);
    }
    return this;
  }

  /** The rows from `index` on have moved. */
  forget(index: number): void {
    const kept = Math.min(this.winners.length, Math.floor(index / CHUNK));
    for (const column of [this.winners, this.busy, this.ends]) column.length = kept;
  }
}

export class Track {
  readonly frame: string;
  readonly role: Role;
  readonly #times: () => [starts: Float64Array, ends: Float64Array];
  #rows = new Int32Array();
  #length = 0;
  #sorted = 0;
  #longest = 0;
  #chunks = new Chunks();

  constructor(frame: string, role: Role, times: () => [Float64Array, Float64Array]) {
    this.frame = frame;
    this.role = role;
    this.#times = times;
  }

  add(row: number): void {
    if (this.#length === this.#rows.length) this.#rows = withRoom(this.#rows, this.#length + 1);
    this.#rows[this.#length++] = row;
  }

  has(row: number): boolean {
    return this.#rows.subarray(0, this.#length).includes(row);
  }

  /** Enters this track's spans into the pixels of its kind. */
  reduce([from, to]: Span, pixels: Tally, index: number, matches?: Test) {
    const [starts, ends] = this.#settle();
    const rows = this.#rows;
    const { width, scores, busy, spans, winners, tracks } = pixels;
    const scale = width / (to - from);
    const earliest = from - this.#longest;
    const first = countWhile(this.#length, (i) => starts[rows[i]] < earliest);
    const last = countWhile(this.#length, (i) => starts[rows[i]] <= to);
    const least = this.role === "failure" ? FAILURE_PIXELS : 0;
    if (this.#chunks.matches !== matches) this.#chunks = new Chunks(matches);
    const chunks = this.#chunks.update(rows, this.#length, starts, ends);
    for (let i = first; i < last; i++) {
      let row = rows[i];
      if (i % CHUNK === 0 && i + CHUNK <= last && !least) {
        const chunk = i / CHUNK;
        const x = Math.floor((starts[row] - from) * scale);
        const reach = Math.floor((chunks.ends[chunk] - from) * scale);
        if (reach < 0 || (reach === x && x < width)) {
          i += CHUNK - 1;
          if (reach < 0) continue;
          row = chunks.winners[chunk];
          // The winner's own share is added below.
          spans[x] += CHUNK - 1;
          busy[x] += (chunks.busy[chunk] - (Math.max(ends[row] - starts[row], 0) || 0)) * scale;
        }
      }
      const left = (starts[row] - from) * scale;
      let right = (ends[row] - from) * scale;
      if (!(right >= left + least)) right = left + least;
      if (right < 0) continue;
      const rank = matches?.(row) ? MATCH_RANK : 0;
      const stop = right >= width ? width - 1 : right | 0;
      for (let x = left <= 0 ? 0 : Math.min(left | 0, stop); x <= stop; x++) {
        const share = Math.min(right, x + 1) - Math.max(left, x);
        busy[x] += share;
        spans[x]++;
        if (rank + share > scores[x]) {
          scores[x] = rank + share;
          winners[x] = row;
          tracks[x] = index;
        }
      }
    }
  }

  /** Rows come nearly in order, so only the disturbed tail is sorted. */
  #settle(): [Float64Array, Float64Array] {
    const [starts, ends] = this.#times();
    const rows = this.#rows;
    let earliestLate = Number.POSITIVE_INFINITY;
    let reached = this.#sorted ? starts[rows[this.#sorted - 1]] : Number.NEGATIVE_INFINITY;
    let longest = this.#longest;
    let ordered = this.#length;
    for (let i = this.#sorted; i < this.#length; i++) {
      const start = starts[rows[i]];
      if (ends[rows[i]] - start > longest) longest = ends[rows[i]] - start;
      if (start >= reached) reached = start;
      else {
        earliestLate = Math.min(earliestLate, start);
        ordered = Math.min(ordered, i);
      }
    }
    if (ordered < this.#length) {
      const from = countWhile(ordered, (i) => starts[rows[i]] <= earliestLate);
      this.#chunks.forget(from);
      // An array's sort, unlike a typed array's, is quick on what is nearly in order.
      const tail = Array.from(rows.subarray(from, this.#length));
      rows.set(
        tail.sort((a, b) => starts[a] - starts[b]),
        from,
      );
    }
    this.#longest = longest;
    this.#sorted = this.#length;
    return [starts, ends];
  }
}

/** For each pixel: the span that scores most, how many there are, and how much they cover. */
class Tally {
  readonly width: number;
  readonly scores: Float64Array;
  readonly busy: Float64Array;
  readonly spans: Int32Array;
  readonly winners: Int32Array;
  readonly tracks: Int32Array;

  constructor(width: number) {
    this.width = width;
    this.scores = new Float64Array(width).fill(Number.NEGATIVE_INFINITY);
    this.busy = new Float64Array(width);
    this.spans = new Int32Array(width);
    this.winners = new Int32Array(width);
    this.tracks = new Int32Array(width).fill(-1);
  }
}

/**
 * A lane's pixels. Each goes to the kind of span that covers most of it in all, so that one memset
 * does not outweigh a thousand shorter kernels, and then to the longest span of that kind.
 */
export class Pixels extends Tally {
  readonly #sources: Track[];

  constructor(sources: Track[], span: Span, width: number, matcher?: Matcher) {
    super(width);
    this.#sources = sources;
    const kinds = new Map<string, { role: Role; tally: Tally }>();
    for (const [index, track] of sources.entries()) {
      const { frame, role } = track;
      const { tally } = entry(kinds, `${frame} ${role}`, () => ({ role, tally: new Tally(width) }));
      track.reduce(span, tally, index, matcher?.(frame));
    }
    const ofCall = (CALL_NS * width) / (span[1] - span[0]);
    for (const { role, tally } of kinds.values()) this.#enter(role, tally, ofCall);
  }

  #enter(role: Role, { scores, busy, spans, winners, tracks }: Tally, ofCall: number): void {
    const [rank, isCall] = [RANK[role], role === "call"];
    for (let x = 0; x < this.width; x++) {
      if (tracks[x] < 0) continue;
      const share = isCall
        ? Math.min(spans[x] * ofCall, CALLS_SHARE)
        : Math.min(busy[x], MOST_COVER);
      const score = rank + (scores[x] >= MATCH_RANK ? MATCH_RANK : 0) + share;
      this.busy[x] += busy[x];
      if (score <= this.scores[x]) continue;
      this.scores[x] = score;
      this.winners[x] = winners[x];
      this.tracks[x] = tracks[x];
    }
  }

  /** The stretches of pixels that one span won. */
  runs(): Run[] {
    const runs: Run[] = [];
    for (let x = 0; x < this.width; x++) {
      const track = this.#sources[this.tracks[x]];
      if (!track) continue;
      const row = this.winners[x];
      const previous = runs.at(-1);
      if (previous?.right === x && previous.row === row && previous.track === track) {
        previous.right++;
      } else runs.push({ frame: track.frame, row, track, left: x, right: x + 1 });
    }
    return runs;
  }
}

export interface Run extends Item {
  track: Track;
  left: number;
  right: number;
}
