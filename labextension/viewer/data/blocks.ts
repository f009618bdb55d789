/** Blocks and segments from allocation to free, as Python paired them. */

import type { Ids } from "./arrays.ts";
import type { Frame } from "./frame.ts";
import { membership, type Space } from "./spaces.ts";
import type { Trace } from "./trace.ts";

/** Stands in for the line of what was allocated, unseen, before the recording. */
export const OLDER = -2;

export interface Block {
  /** Among the lifetimes. */
  row: number;
  bytes: number;
  contents?: string;
  /** Its last use among events that the trace no longer has. */
  earlierUse?: { time?: number; stack?: number };
  addr?: number;
  /** An id of `Places`, or OLDER. */
  place: number;
  stack?: number;
  allocated?: number;
  freed?: number;
  pool?: string;
  stream?: number;
  process: number;
  device: number;
}

/** As "(512, 64) float32" or "workspace". */
export function contents(shape?: string, dtype?: string, workspace?: unknown): string | undefined {
  return dtype ? `${shape} ${dtype}` : workspace ? "workspace" : undefined;
}

export class Lifetimes {
  readonly length: number;
  /** Allocator rows: negative if before the first, one past the last if never freed. */
  readonly allocated: Ids;
  readonly freed: Ids;
  readonly #trace: Trace;
  readonly #pieces: Frame;
  readonly #sources: Ids;
  readonly #older: number;

  constructor(trace: Trace, name: "blocks" | "segments") {
    this.#trace = trace;
    this.#pieces = trace.frame(name);
    this.#sources = this.#pieces.small("source");
    this.#older = trace.interpreted("baseline");
    this.length = this.#pieces.length;
    this.allocated = this.#pieces.small("allocated");
    this.freed = this.#pieces.small("freed");
  }

  sizes(): Float64Array {
    return this.#pieces.wide("bytes");
  }

  membership(space: Space): (piece: number) => boolean {
    const inBaseline = membership(this.#trace, space, "baseline");
    const inAllocator = membership(this.#trace, space, "allocator");
    const [sources, older] = [this.#sources, this.#older];
    return (piece) =>
      sources[piece] < older ? inBaseline(sources[piece]) : inAllocator(sources[piece] - older);
  }

  /** The line that allocated each piece. */
  places(): (piece: number) => number {
    const ofBaseline = this.#trace.places.column(this.#trace.frame("baseline"));
    const ofAllocator = this.#trace.places.column(this.#trace.frame("allocator"));
    const [sources, older, allocated] = [this.#sources, this.#older, this.allocated];
    return (piece) => {
      if (allocated[piece] >= 0) return ofAllocator[allocated[piece]];
      const place = sources[piece] < older ? ofBaseline[sources[piece]] : -1;
      return place < 0 ? OLDER : place;
    };
  }

  /** What is live once so many allocator rows have happened, largest first. */
  liveAfter(rows: number, space: Space): Block[] {
    const [belongs, placeOf] = [this.membership(space), this.places()];
    const live: Block[] = [];
    for (let piece = 0; piece < this.length; piece++) {
      if (this.allocated[piece] < rows && this.freed[piece] >= rows && belongs(piece)) {
        live.push(this.#describe(piece, placeOf(piece)));
      }
    }
    return live.sort((a, b) => b.bytes - a.bytes);
  }

  /** The bytes of each line that are live once so many allocator rows have happened. */
  bytesByPlace(rows: number, space: Space): Map<number, number> {
    const [belongs, placeOf, sizes] = [this.membership(space), this.places(), this.sizes()];
    const totals = new Map<number, number>();
    for (let piece = 0; piece < this.length; piece++) {
      if (this.allocated[piece] < rows && this.freed[piece] >= rows && belongs(piece)) {
        totals.set(placeOf(piece), (totals.get(placeOf(piece)) ?? 0) + sizes[piece]);
      }
    }
    return totals;
  }

  stackOf(piece: number): number | undefined {
    const { frame, row, seen } = this.#rowOf(piece);
    const stack = frame.small("stack_id")[row];
    return seen && stack >= 0 ? stack : undefined;
  }

  addressOf(piece: number): number | undefined {
    const { frame, row } = this.#rowOf(piece);
    const addr = frame.value("addr", row);
    return addr === undefined ? undefined : addr + this.#pieces.wide("offset")[piece];
  }

  block(piece: number): Block {
    return this.#describe(piece, this.places()(piece));
  }

  /** The row of `baseline` or `allocator` that tells of a piece. */
  #rowOf(piece: number) {
    const source = this.#sources[piece];
    const older = source < this.#older;
    const frame = older ? this.#trace.frame("baseline") : this.#trace.frame("allocator");
    // Of some blocks only the free was seen, whose time and stack are not the allocation's.
    const seen = older || this.allocated[piece] >= 0;
    return { frame, row: older ? source : source - this.#older, older, seen };
  }

  #describe(piece: number, place: number): Block {
    const { frame, row, older, seen } = this.#rowOf(piece);
    const allocator = this.#trace.frame("allocator");
    const freed = this.freed[piece];
    const baseline = this.#trace.frame("baseline");
    const time = older ? baseline.value("last_used_ns", row) : undefined;
    return {
      row: piece,
      contents: contents(
        frame.text("shape", row),
        frame.text("dtype", row),
        frame.value("workspace", row),
      ),
      earlierUse:
        time === undefined ? undefined : { time, stack: baseline.value("last_used_stack_id", row) },
      bytes: this.sizes()[piece],
      addr: this.addressOf(piece),
      place,
      stack: this.stackOf(piece),
      allocated: seen ? frame.value("time_ns", row) : undefined,
      freed:
        freed < this.#trace.interpreted("allocator")
          ? allocator.value("time_ns", freed)
          : undefined,
      pool: frame.text("pool", row),
      stream: frame.value("stream", row),
      process: frame.small("process")[row],
      device: frame.small("device")[row],
    };
  }
}
