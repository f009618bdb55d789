/** Everything that the viewer was sent: a whole trace, and the batches since. */

import { countWhile, entry } from "./arrays.ts";
import type { Packet } from "./column-codec.ts";
import { Frame } from "./frame.ts";
import type { KernelFigures, Listing } from "./kernels.ts";
import { Places } from "./places.ts";
import { type Gpu, type Info, type Named, noRows, type Rows, type Summary } from "./rows.ts";
import { type ColumnOf, TIMES } from "./schema.generated.ts";

export type Span = readonly [start: number, end: number];

/** The columns of a frame are checked where its name is written out. */
type Columns<Name> = string extends Name ? string : ColumnOf[Name & keyof ColumnOf];

/** One row of one frame. */
export interface Item {
  frame: string;
  row: number;
}

export class Trace {
  info: Info;
  readonly summary?: Summary;
  readonly rows: Rows = noRows();
  readonly places: Places;
  /** Rises with every packet. */
  version = 0;
  #first = Number.POSITIVE_INFINITY;
  #last = Number.NEGATIVE_INFINITY;
  readonly #whole?: Packet;
  readonly #frames = new Map<string, Frame>();
  readonly #shortNames = new Map<string, string>();
  readonly #figures: Map<string, KernelFigures>;

  constructor(packet: Packet) {
    this.info = packet.info;
    this.summary = packet.summary;
    this.#whole = packet.summary && packet;
    this.#figures = new Map(packet.kernel_figures?.map((figures) => [figures.kernel, figures]));
    this.places = new Places(this.frame("stacks"), this.rows);
    this.append(packet);
  }

  append(packet: Packet): void {
    // Python tells of unfollowed memory only with a whole trace, and batches must not unsay it.
    const earlier = packet.summary ? [] : (this.#whole?.info.caveats ?? []);
    const kept = earlier.filter(({ kind }) => kind === "unfollowed");
    this.info = { ...packet.info, caveats: [...kept, ...packet.info.caveats] };
    for (const [kernel, name] of Object.entries(packet.short_names ?? {}))
      this.#shortNames.set(kernel, name);
    for (const [name, rows] of Object.entries(packet.rows)) {
      const all: object[] = this.rows[name as keyof Rows];
      for (const row of rows) {
        all.push(row);
        for (const column of TIMES[name] ?? []) this.#cover(Reflect.get(row, column));
      }
    }
    for (const [name, encoded] of Object.entries(packet.frames)) {
      const frame = this.frame(name);
      const from = frame.length;
      frame.append(packet, encoded);
      if (name === "allocator") keepInOrder(frame.wide("time_ns"), from, frame.length);
      for (const column of TIMES[name] ?? [])
        this.#coverAll(frame.wide(column), from, frame.length);
    }
    this.version++;
  }

  frame<Name extends string>(name: Name): Frame<Columns<Name>> {
    return entry(this.#frames, name, () => new Frame());
  }

  /** How many of a frame's rows Python has interpreted. Later ones came in live batches. */
  interpreted(name: keyof ColumnOf): number {
    return this.#whole?.frames[name]?.length ?? 0;
  }

  /** False once a live batch has come that Python has not interpreted. */
  get whole(): boolean {
    return this.#whole !== undefined && this.version === 1;
  }

  /** What the rules examined. It is out of date once a live batch has come. */
  get verdict(): { sentence?: string; allClear?: boolean } {
    if (!this.whole) return {};
    return { sentence: this.#whole?.no_findings, allClear: this.#whole?.all_clear };
  }

  /** Of the time up to the latest whole trace. */
  get headline(): Packet["headline"] {
    return this.#whole?.headline;
  }

  /** Of the latest whole trace. */
  get peak(): Packet["peak"] {
    return this.#whole?.peak;
  }

  /** Whether allocators that are not followed hold more than libraries' usual workspaces. */
  get hasUnfollowed(): boolean {
    return Boolean(this.#whole?.info.lacks.unfollowed_memory);
  }

  /** Those of the latest whole trace. */
  get gpus(): Gpu[] {
    return this.#whole?.gpus ?? [];
  }

  get libraryNames(): Partial<Record<string, string>> {
    return this.#whole?.library_names ?? {};
  }

  /** What Python calls a kernel, given its full name. */
  kernelName<Name extends string | undefined>(kernel: Name): Name | string {
    return this.#shortNames.get(kernel ?? "") ?? kernel;
  }

  /** Over all launches of a kernel in the latest whole trace. */
  figuresOf(kernel: string | undefined): KernelFigures | undefined {
    return this.#figures.get(kernel ?? "");
  }

  /** Those of the latest whole trace. */
  get listings(): Listing[] {
    return this.#whole?.listings ?? [];
  }

  /** Whose arrays the host's are. */
  get hostLibraries(): string {
    return this.#whole?.host_libraries ?? "host arrays";
  }

  /** False if the axis counts allocator events because the source has no times. */
  get timed(): boolean {
    return !this.info.lacks.times;
  }

  get empty(): boolean {
    return this.#first > this.#last && !this.frame("baseline").length;
  }

  /** As in Python's summary: from the start to the end, or while it runs to the latest event. */
  get duration(): number | null {
    if (this.whole || !this.timed) return this.summary?.duration_ns ?? null;
    const { start_ns, end_ns = this.#last } = this.info;
    return start_ns === undefined || end_ns < start_ns ? null : end_ns - start_ns;
  }

  /** From the first event to the last. */
  get extent(): Span {
    if (this.#first > this.#last) return [0, Math.max(this.info.end_ns ?? 0, 1)];
    const first = Math.max(this.#first, Math.min(this.info.kept_from_ns ?? -Infinity, this.#last));
    return [first, Math.max(this.#last, first + 1)];
  }

  /** How many allocator rows happened at or before a moment. */
  allocatorRowsUntil(time: number): number {
    const allocator = this.frame("allocator");
    const times = allocator.wide("time_ns");
    return countWhile(allocator.length, (row) => times[row] <= time);
  }

  /** The latest word on a stream, context, thread or process. */
  named<K extends "streams" | "contexts" | "threads" | "processes">(
    frame: K,
    id: number | undefined,
    process = -1,
  ): Rows[K][number] | undefined {
    const rows: Named[] = this.rows[frame];
    const sameProcess = (row: Named) => process < 0 || (row.process ?? process) === process;
    return rows.findLast((row) => row.id === id && sameProcess(row));
  }

  #cover(first = Number.NaN, last = first): void {
    if (first < this.#first) this.#first = first;
    if (last > this.#last) this.#last = last;
  }

  #coverAll(times: Float64Array, from: number, to: number): void {
    let first = Number.POSITIVE_INFINITY;
    let last = Number.NEGATIVE_INFINITY;
    for (let row = from; row < to; row++) {
      const time = times[row];
      if (time < first) first = time;
      if (time > last) last = time;
    }
    this.#cover(first, last);
  }
}

/** The order of allocator rows carries meaning, even where their clocks disagree. */
function keepInOrder(times: Float64Array, from: number, to: number): void {
  if (Number.isNaN(times[0])) times[0] = 0;
  for (let row = Math.max(from, 1); row < to; row++) {
    if (!(times[row] >= times[row - 1])) times[row] = times[row - 1];
  }
}
