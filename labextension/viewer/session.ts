/** What one viewer is showing: its zoom, selection and search. */

import { entry } from "./data/arrays.ts";
import { type Memory, Model } from "./data/model.ts";
import { carried, type Picks } from "./data/picks.ts";
import type { Place } from "./data/places.ts";
import type { Receiver } from "./data/receiver.ts";
import type { Finding } from "./data/rows.ts";
import { Search } from "./data/search.ts";
import type { Item, Span, Trace } from "./data/trace.ts";
import { evidenceOf, opening } from "./evidence.ts";
import { PALETTES, type Palette, type Theme } from "./theme.ts";
import type { Part } from "./ui/sight.ts";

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
  /** Null leaves the choice to `Session.opening`. */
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
  /** What to scroll to once it is drawn. */
  sought: Part[] = [];
  /** What to show until the user chooses. */
  opening: ReturnType<typeof opening> = { tabs: [] };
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
      this.#model = entry(models, trace, () => new Model(trace));
      this.#search = undefined;
      this.#open();
    }
    if (replaced || !live || performance.now() - this.#revisedAt > TABLE_MS) {
      this.revision++;
      this.#revisedAt = performance.now();
    }
    return true;
  }

  #open(): void {
    const earlier = this.opening;
    this.opening = opening(this.model);
    const { moment, space } = this.state;
    if (earlier.moment === undefined && moment === null && space === null)
      this.state = { ...this.state, moment: this.opening.moment ?? null };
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

  get memory(): Memory | undefined {
    const { model, trace } = this;
    const chosen = model.memory(this.state.space ?? this.opening.memory?.space.key);
    if (chosen) return chosen;
    const gpus = model.gpus();
    const refused = gpus.find(({ refusals }) => refusals.length);
    if (gpus[0]?.used.highest) return refused ?? gpus[0];
    // An empty chart must not hide memory of another kind, nor the host's all that is on the GPU.
    const elsewhere = trace.hasUnfollowed ? model.gpus("other")[0] : undefined;
    const host = model.memory("host");
    return elsewhere ?? refused ?? (host?.used.highest ? host : model.fullest);
  }

  showMemory(memory: Memory | undefined): void {
    if (memory && memory !== this.memory) this.set({ space: memory.space.key, moment: null });
  }

  /** Opens a finding, and turns the charts to its evidence. */
  showFinding(finding: Finding): void {
    const { span, memory, moment } = evidenceOf(this.model, finding);
    this.set({ finding, item: null });
    this.showMemory(memory);
    if (moment !== undefined) this.set({ moment, stacking: "line" });
    if (!span) return;
    this.reveal(span);
    // The tables follow the selection, so one that lies elsewhere would hide the evidence.
    const { selection } = this.state;
    if (selection && (selection[1] < span[0] || selection[0] > span[1])) this.select(null);
  }

  /** A test for the lines that tables put first: those searched for, or the open finding's. */
  get stressed(): ((place: Place | undefined) => boolean) | undefined {
    const [{ search }, { finding }] = [this, this.state];
    if (search) return (place) => search.matchesPlace(place);
    if (finding?.file === undefined) return undefined;
    return (place) => place?.file === finding.file && place?.line === finding.line;
  }

  /** Shows an event's details. */
  pick(item: Item): void {
    this.set({ item });
    this.seek("details");
  }

  seek(...parts: Part[]): void {
    this.sought = parts;
    this.#changed();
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
