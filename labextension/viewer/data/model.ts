/** What the views work out from one trace, kept so that each batch costs only its own rows. */

import { entry } from "./arrays.ts";
import { Bands } from "./bands.ts";
import { ownerOf, owns } from "./gpus.ts";
import { Lanes } from "./lanes.ts";
import { Libraries } from "./libraries.ts";
import type { Oom, Owner } from "./rows.ts";
import { type Space, Spaces } from "./spaces.ts";
import { Steps } from "./steps.ts";
import type { Trace } from "./trace.ts";

export class Memory {
  readonly space: Space;
  readonly used: Steps;
  readonly reserved: Steps;
  readonly #trace: Trace;
  #bands?: Bands;
  #libraries?: { version: number; all: Libraries };
  #version = 0;

  constructor(trace: Trace, space: Space) {
    this.#trace = trace;
    this.space = space;
    this.used = new Steps(trace, space, "block");
    this.reserved = new Steps(trace, space, "segment");
  }

  get bands(): Bands {
    this.#bands ??= new Bands(this.#trace, this.space, this.used);
    return this.#bands;
  }

  get libraries(): Libraries {
    const { version } = this.#trace;
    if (this.#libraries?.version !== version) {
      const all = this.#libraries?.all ?? new Libraries(this.#trace, this.space);
      this.#libraries = { version, all: all.update() };
    }
    return this.#libraries.all;
  }

  /** Whether there is a point in stacking it by library. Splitting it up takes a scan for each. */
  get hasLibraries(): boolean {
    const { kind, libraries } = this.space;
    if (kind !== "device") return false;
    if (libraries.size < 2 && !this.#trace.frame("unfollowed").length) return false;
    return this.libraries.shown.length + Number(this.libraries.hasUnfollowed) > 1;
  }

  /** Also among the events that were dropped, where Python tells of them. */
  get peak(): number {
    return Math.max(this.used.highest, this.space.gpu?.figures?.peak_used_bytes ?? 0);
  }

  /** The requests that were refused in it. */
  get refusals(): Oom[] {
    const owners = this.space.owners && (this.space.gpu?.owners ?? this.space.owners);
    return this.#trace.rows.ooms.filter((oom) => !owners || owns(owners, ownerOf(oom)));
  }

  update(): this {
    if (this.#version === this.#trace.version) return this;
    this.#version = this.#trace.version;
    this.used.update();
    this.reserved.update();
    return this;
  }
}

export class Model {
  readonly trace: Trace;
  readonly lanes: Lanes;
  readonly spaces: Spaces;
  readonly #memories = new Map<string, Memory>();

  constructor(trace: Trace) {
    this.trace = trace;
    this.lanes = new Lanes(trace);
    this.spaces = new Spaces(trace);
  }

  /** The memory of one space, if the trace has it. */
  memory(key: string | undefined): Memory | undefined {
    const space = this.spaces.all().find((other) => other.key === key);
    if (!space) return undefined;
    // A live batch may bring another process that shares the GPU.
    const id = `${space.key} ${space.owners}`;
    return entry(this.#memories, id, () => new Memory(this.trace, space)).update();
  }

  /** Each GPU's memory of one kind, the fullest first. */
  gpus(kind = "device"): Memory[] {
    const spaces = this.spaces.all().filter((space) => space.kind === kind && space.gpu);
    const size = (memory: Memory) => (kind === "device" ? memory.peak : memory.reserved.highest);
    return spaces.flatMap(({ key }) => this.memory(key) ?? []).sort((a, b) => size(b) - size(a));
  }

  /** All the memory of the GPU that any of these use. */
  gpuOf(owners: readonly Owner[]): Memory | undefined {
    const theirs = [...this.gpus(), ...this.gpus("other")].filter(({ space }) =>
      owners.some((owner) => owns(space.gpu?.owners ?? [], owner)),
    );
    return theirs.find(({ used, reserved }) => used.highest || reserved.highest) ?? theirs[0];
  }

  /** The memory whose peak is the trace's. */
  get fullest(): Memory | undefined {
    return this.gpus()[0] ?? this.memory(this.spaces.all()[0]?.key);
  }
}
