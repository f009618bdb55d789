/** What one viewer is showing: its zoom, selection and search. */

import { owns } from "./data/gpus.ts";
import { type Memory, Model } from "./data/model.ts";
import { carried, type Picks } from "./data/picks.ts";
import type { Place } from "./data/places.ts";
import type { Receiver } from "./data/receiver.ts";
import type { Owner } from "./data/rows.ts";
import { Search } from "./data/search.ts";
import type { Span, Trace } from "./data/trace.ts";
import { PALETTES, type Palette, type Theme } from "./theme.ts";

export interface Options {
  /** For a side panel: figures, findings and time views only. */
  compact?: boolean;
  /** Called when the user drags out a range or clears it. Times count from the trace's origin. */
  onSelection?(span: Span | null): void;
  /** Makes lines of code into links. `can` says which of them the host is able to open. */
  jump?: { can(place: Place): boolean; to(place: Place): void };
}

export interface State extends Picks {
  theme: Theme;
  /** Null shows everything, or the newest events of a long live recording. */
  zoom: Span | null;
  selection: Span | null;
  space: string | null;
  stacking: "line" | "library";
  query: string;
  tab: string | null;
}

const FOLLOW_NS = 60e9;
const MARGIN = 0.015;
/** Tables scan every row, so a live view sums them again only this often. */
const TABLE_MS = 1000;
const models = new WeakMap<Trace, Model>();

export class Session {
  readonly receiver: Receiver;
  readonly options: Options;
  state: State;
  /** Changes when the tables should be summed again. */
  revision = 0;
  #revisedAt = 0;
  #model?: Model;
  #search?: { key: string; search: Search };
  readonly #changed: () => void;

  constructor(receiver: Receiver, options: Options, theme: Theme, changed: () => void) {
    this.receiver = receiver;
    this.options = options;
    this.#changed = changed;
    this.state = {
      theme,
      zoom: null,
      selection: null,
      item: null,
      finding: null,
      moment: null,
      space: null,
      stacking: "line",
      query: "",
      tab: null,
    };
  }

  /** Takes up what the receiver holds now. Returns false while that is nothing. */
  catchUp(): boolean {
    const { trace, live } = this.receiver;
    if (!trace) return false;
    const replaced = trace !== this.#model?.trace;
    if (replaced) {
      if (this.#model) this.state = { ...this.state, ...carried(this.state, this.trace, trace) };
      this.#model = models.get(trace) ?? new Model(trace);
      models.set(trace, this.#model);
      this.#search = undefined;
    }
    if (replaced || !live || performance.now() - this.#revisedAt > TABLE_MS) {
      this.revision++;
      this.#revisedAt = performance.now();
    }
    return true;
  }

  get model(): Model {
    if (!this.#model) throw new Error("No trace has arrived yet.");
    return this.#model;
  }

  get trace(): Trace {
    return this.model.trace;
  }

  get palette(): Palette {
    return PALETTES[this.state.theme];
  }

  get memory() {
    const { model, trace } = this;
    const chosen = model.memory(this.state.space ?? undefined);
    if (chosen) return chosen;
    // An empty chart, or one of the host's memory, must not hide all that is on the GPU.
    const gpus = model.gpus();
    const isAllElsewhere = trace.hasUnfollowed && !gpus[0]?.used.highest;
    const elsewhere = isAllElsewhere ? model.gpus("other")[0] : undefined;
    return elsewhere ?? gpus.find(({ refusals }) => refusals.length) ?? model.fullest;
  }

  /** Shows the memory of the GPU that any of these use, if the trace has several. */
  showGpu(owners: Owner[]): void {
    const isTheirs = ({ space }: Memory) => owners.some((one) => owns(space.owners ?? [], one));
    if (this.memory && isTheirs(this.memory)) return;
    const gpu = [...this.model.gpus(), ...this.model.gpus("other")].find(isTheirs);
    if (gpu) this.set({ space: gpu.space.key, moment: null });
  }

  get search(): Search | undefined {
    const { query } = this.state;
    if (!query.trim()) return undefined;
    const key = `${this.trace.version} ${query}`;
    if (this.#search?.key !== key) this.#search = { key, search: new Search(this.trace, query) };
    return this.#search.search;
  }

  /** The span that the time views show. */
  get span(): Span {
    if (this.state.zoom) return this.state.zoom;
    const [first, last] = this.trace.extent;
    return widened([this.receiver.live ? Math.max(first, last - FOLLOW_NS) : first, last], MARGIN);
  }

  set(changes: Partial<State>): void {
    this.state = { ...this.state, ...changes };
    this.#changed();
  }

  select(selection: Span | null): void {
    const whole: Span | null = selection && [Math.floor(selection[0]), Math.ceil(selection[1])];
    this.set({ selection: whole });
    this.options.onSelection?.(whole);
  }

  zoomTo([from, to]: Span): void {
    const [first, last] = widened(this.trace.extent, MARGIN);
    const length = Math.min(Math.max(to - from, this.trace.timed ? 100 : 4), last - first);
    const start = Math.min(Math.max((from + to - length) / 2, first), last - length);
    const everything = length >= last - first && !this.receiver.live;
    this.set({ zoom: everything ? null : [start, start + length] });
  }

  /** `about` is the share of the width that stays where it is. */
  zoomBy(factor: number, about = 0.5): void {
    const [from, to] = this.span;
    const fixed = from + about * (to - from);
    this.zoomTo([fixed - (fixed - from) * factor, fixed + (to - fixed) * factor]);
  }

  panBy(share: number): void {
    const [from, to] = this.span;
    this.zoomTo([from + share * (to - from), to + share * (to - from)]);
  }

  /** Zooms to a span with some of its surroundings. */
  reveal([from, to]: Span): void {
    const [first, last] = this.trace.extent;
    const around = to > from ? (to - from) / 4 : (last - first) / 8;
    this.zoomTo([from - around, to + around]);
  }
}

function widened([from, to]: Span, share: number): Span {
  return [from - (to - from) * share, to + (to - from) * share];
}
