/** Used memory, split into a band for each of the lines that hold the most. */

import { holding, type Ids, withRoom } from "./arrays.ts";
import { Lifetimes, OLDER } from "./blocks.ts";
import type { Space } from "./spaces.ts";
import type { Steps } from "./steps.ts";
import type { Trace } from "./trace.ts";

export const MOST_BANDS = 7;
/** The bands' sizes are kept at every so many steps, and summed up from there. */
const STRIDE = 128;

export class Bands {
  /** The line of each band, from the bottom. One more band above them holds all the rest. */
  readonly places: number[];
  /** Where each band stands by size: 0 for the line that holds the most. */
  readonly ranks: number[];
  /** Later steps came in live batches, whose frees are not paired yet. */
  readonly lastStep: number;
  readonly hasRest: boolean;
  readonly #used: Steps;
  readonly #bandOfStep: Uint8Array;
  readonly #checkpoints: Float64Array;

  constructor(trace: Trace, space: Space, used: Steps) {
    this.#used = used;
    const paired = trace.interpreted("allocator");
    this.lastStep = used.after(paired);
    const { placeOfRow, atStart } = attribute(trace, space, paired);
    const ranked = rank(used, this.lastStep, placeOfRow, atStart);
    this.hasRest = ranked.length > MOST_BANDS;
    // What lasts goes to the bottom, so that short lives do not shake everything above them.
    const kept = ranked.slice(0, MOST_BANDS).sort((a, b) => a.changes - b.changes);
    this.places = kept.map(({ slot }) => slot + OLDER);
    this.ranks = kept.map((line) => ranked.indexOf(line));

    const count = kept.length + 1;
    const bandOfSlot = new Uint8Array(atStart.length).fill(kept.length);
    for (const [band, { slot }] of kept.entries()) bandOfSlot[slot] = band;
    const sizes = new Float64Array(count);
    for (const [slot, size] of atStart.entries()) sizes[bandOfSlot[slot]] += size;
    const bandOfStep = new Uint8Array(this.lastStep + 1);
    this.#checkpoints = new Float64Array((Math.floor(this.lastStep / STRIDE) + 1) * count);
    this.#checkpoints.set(sizes);
    const { rows, totals } = used;
    for (let step = 1; step < bandOfStep.length; step++) {
      const band = bandOfSlot[placeOfRow[rows[step]]];
      bandOfStep[step] = band;
      sizes[band] += totals[step] - totals[step - 1];
      if (step % STRIDE === 0) this.#checkpoints.set(sizes, (step / STRIDE) * count);
    }
    this.#bandOfStep = bandOfStep;
  }

  /** The bytes in each band, or undefined where that is not known yet. */
  at(step: number): Float64Array | undefined {
    if (step > this.lastStep) return undefined;
    const count = this.places.length + 1;
    const checkpoint = Math.floor(step / STRIDE);
    const sizes = this.#checkpoints.slice(checkpoint * count, (checkpoint + 1) * count);
    const { totals } = this.#used;
    for (let later = checkpoint * STRIDE + 1; later <= step; later++) {
      sizes[this.#bandOfStep[later]] += totals[later] - totals[later - 1];
    }
    return sizes;
  }
}

/** The allocating line of every allocation and free, as a slot: its id less OLDER. */
function attribute(trace: Trace, space: Space, paired: number) {
  const blocks = new Lifetimes(trace, "blocks");
  const [belongs, placeOf] = [blocks.membership(space), blocks.places()];
  const placeOfRow = withRoom(holding(new Int8Array(), trace.places.count - OLDER), paired);
  const atStart = new Float64Array(trace.places.count - OLDER);
  const { allocated, freed } = blocks;
  for (let piece = blocks.length - 1; piece >= 0; piece--) {
    // One fall of a counter can end several pieces, which must then be in one band.
    const slot = (freed[piece] < paired && placeOfRow[freed[piece]]) || placeOf(piece) - OLDER;
    if (allocated[piece] >= 0) placeOfRow[allocated[piece]] = slot;
    else if (belongs(piece)) atStart[slot] += blocks.sizes()[piece];
    if (freed[piece] < paired) placeOfRow[freed[piece]] = slot;
  }
  return { placeOfRow, atStart };
}

/** The lines that ever hold anything, by the most that each holds at once. */
function rank(used: Steps, lastStep: number, placeOfRow: Ids, atStart: Float64Array) {
  const [sizes, peaks] = [atStart.slice(), atStart.slice()];
  const changes = new Int32Array(sizes.length);
  const { rows, totals } = used;
  for (let step = 1; step <= lastStep; step++) {
    const slot = placeOfRow[rows[step]];
    sizes[slot] += totals[step] - totals[step - 1];
    changes[slot]++;
    if (sizes[slot] > peaks[slot]) peaks[slot] = sizes[slot];
  }
  return Array.from(peaks, (peak, slot) => ({ slot, peak, changes: changes[slot] }))
    .filter(({ peak }) => peak > 0)
    .sort((a, b) => b.peak - a.peak);
}
