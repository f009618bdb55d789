/** What the views work out from one trace, kept so that each batch costs only its own rows. */

import { entry } from "./arrays.ts";
import { Bands } from "./bands.ts";
import { Lanes } from "./lanes.ts";
import { type Space, Spaces } from "./spaces.ts";
import { Steps } from "./steps.ts";
import type { Trace } from "./trace.ts";

export class Memory {
  readonly space: Space;
  readonly used: Steps;
  readonly reserved: Steps;
  readonly #trace: Trace;
  #bands?: Bands;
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
    return space && entry(this.#memories, space.key, () => new Memory(this.trace, space)).update();
  }
}
